/* Address vectors. */
#include "support/support.h"

enum { MAGIC_AT = 0, VERSION_AT = 1 };

/* Packed addresses of endpoints that do not exist. */
static char *invent(const struct node *like, size_t count)
{
    char *names = malloc(count * NAME_SIZE + 1) + 1; /* MPICH passes them unaligned */
    for (size_t i = 0; i < count; i++) {
        memcpy(names + i * NAME_SIZE, like->name, NAME_SIZE);
        memcpy(names + i * NAME_SIZE + ID_AT, &(uint64_t){i + 1}, 8);
    }
    return names;
}

static void check_entry(struct node *node, fi_addr_t address, const char *name)
{
    char found[2 * NAME_SIZE];
    size_t size = sizeof found;
    OK(fi_av_lookup(node->av, address, found, &size));
    EQ(size, NAME_SIZE);
    OK(memcmp(found, name, size));
}

CASE(tables_and_maps_number_addresses_densely)
{
    enum fi_av_type types[] = {FI_AV_TABLE, FI_AV_MAP};
    for (size_t t = 0; t < COUNT(types); t++) {
        PAIR(.av_type = types[t]);
        fi_addr_t addresses[300];
        char *names = invent(a, COUNT(addresses));
        EQ(fi_av_insert(a->av, names, 100, addresses, FI_MORE, NULL), 100);
        EQ(fi_av_insert(a->av, names, 0, addresses, 0, NULL), 0);
        EQ(fi_av_insert(a->av, names + 100 * NAME_SIZE, 200, addresses + 100, 0, NULL), 200);
        for (size_t i = 0; i < COUNT(addresses); i++) {
            EQ(addresses[i], i + 2);
            check_entry(a, addresses[i], names + i * NAME_SIZE);
        }
        transfer(a, B, b, A, 8, 1);
    }
}

CASE(a_table_needs_no_array_for_the_results)
{
    a = OPEN(), b = OPEN();
    EQ(fi_av_insert(a->av, b->name, 1, NULL, 0, NULL), 1);
    transfer(a, 0, b, ANY, 8, 1);
}

CASE(a_removed_address_is_refused_and_its_index_is_used_again)
{
    TRIO();
    transfer(a, B, b, A, 8, 1);
    OK(fi_av_remove(a->av, &(fi_addr_t){B}, 1, 0));
    COMPARE(fi_av_lookup(a->av, B, blank(NAME_SIZE), &(size_t){NAME_SIZE}), <, 0);
    COMPARE(fi_av_remove(a->av, &(fi_addr_t){B}, 1, 0), <, 0);
    EQ(fi_tinject(a->ep, "x", 1, B, 2), -FI_EINVAL);
    struct node *other = OPEN();
    EQ(meet(a, other->name), B);
    transfer(a, B, other, ANY, 8, 3);
    transfer(other, meet(other, a->name), a, B, 8, 4);
    transfer(a, C, c, A, 8, 5);
}

CASE(a_peer_can_be_removed_and_inserted_again_without_losing_order)
{
    PAIR();
    for (uint64_t i = 0; i < 20; i++) {
        POST(fi_tinject(a->ep, &i, sizeof i, B, 1));
        transfer(b, A, a, B, 8, 2);
        OK(fi_av_remove(a->av, &(fi_addr_t){B}, 1, 0));
        EQ(meet(a, b->name), B);
    }
    for (uint64_t i = 0, got; i < 20; i++) {
        DONE(receive(b, A, &got, sizeof got, 1));
        EQ(got, i);
    }
}

CASE(lookup_and_straddr_truncate_and_report_the_whole_length)
{
    PAIR();
    char *part = blank(NAME_SIZE), whole[256];
    size_t size = 10, needed = sizeof whole;
    OK(fi_av_lookup(a->av, B, part, &size));
    EQ(size, NAME_SIZE);
    OK(memcmp(part, b->name, 10));
    UNTOUCHED(part + 10, NAME_SIZE);

    CHECK(fi_av_straddr(a->av, b->name, whole, &needed) == whole);
    EQ(needed, strlen(whole) + 1);
    part = blank(NAME_SIZE), size = 6;
    CHECK(fi_av_straddr(a->av, b->name, part, &size) == part);
    EQ(size, needed);
    EQ(strlen(part), 5);
    OK(strncmp(part, whole, 5));
    UNTOUCHED(part + 6, NAME_SIZE);
    CHECK(strcmp(fi_av_straddr(a->av, a->name, blank(256), &(size_t){256}), whole));
}

CASE(bad_addresses_fail_one_by_one)
{
    a = OPEN();
    char *names = invent(a, 5);
    names[1 * NAME_SIZE + MAGIC_AT] ^= 0x55;
    memset(names + 2 * NAME_SIZE, 0, NAME_SIZE);
    names[3 * NAME_SIZE + VERSION_AT]++;
    fi_addr_t addresses[5];
    int errors[5] = {-1, 0, 0, 0, -1};
    EQ(fi_av_insert(a->av, names, 5, addresses, FI_SYNC_ERR, errors), 2);
    for (int i = 0; i < 5; i++) {
        EQ(addresses[i], i % 4 ? FI_ADDR_NOTAVAIL : (fi_addr_t)i / 4);
        EQ(errors[i] != 0, i % 4 != 0);
    }
}

CASE(an_address_of_another_version_is_refused_in_so_many_words)
{
    a = OPEN();
    char *name = invent(a, 1);
    name[VERSION_AT]++;
    fi_addr_t address;
    start_capture();
    EQ(fi_av_insert(a->av, name, 1, &address, 0, NULL), 0);
    const char *said = end_capture();
    MENTIONS(said, "version");
    EQ(address, FI_ADDR_NOTAVAIL);
}

HOST_CASE(a_send_to_an_endpoint_that_never_was_fails)
{
    PAIR();
    /* It names b's segment, as a stale address would once the kernel has reused the number. */
    fi_addr_t nobody = meet(a, invent(b, 1));
    EQ(OUTCOME(send_to(a, nobody, "x", 1, 1)).err, FI_EHOSTUNREACH);
    transfer(a, B, b, A, 8, 1);
}

HOST_CASE(damaged_addresses_are_refused_or_fail_or_reach_their_owner)
{
    SET("TRANSPORTS", "shm");
    PAIR();
    for (int bit = 0; bit < 8 * NAME_SIZE; bit++) {
        char name[NAME_SIZE];
        fi_addr_t address;
        memcpy(name, b->name, NAME_SIZE);
        name[bit / 8] ^= 1 << bit % 8;
        if (fi_av_insert(a->av, name, 1, &address, 0, NULL) != 1) continue;
        char *data = patterned(8, bit);
        if (!OUTCOME(send_to(a, address, data, 8, bit)).err) hear(b, ANY, 8, bit);
        OK(fi_av_remove(a->av, &address, 1, 0));
    }
}

CASE(a_message_may_arrive_before_its_sender_is_inserted)
{
    a = OPEN(), b = OPEN();
    fi_addr_t to = meet(a, b->name);
    char *data = patterned(LARGE, 3);
    say(a, to, 8, 1);
    say(a, to, 8, 2);
    struct op *large = send_to(a, to, data, LARGE, 3);
    EQ(DONE(receive(b, ANY, blank(8), 8, 1)).src_addr, FI_ADDR_NOTAVAIL);
    await_arrival(b, 3);
    fi_addr_t from = meet(b, a->name);
    EQ(DONE(receive(b, ANY, blank(8), 8, 2)).src_addr, from);
    hear(b, from, LARGE, 3);
    DONE(large);
    transfer(b, from, a, to, 8, 4);
}

HOST_CASE(a_million_addresses_cost_under_96_bytes_each_and_no_mapping)
{
    enum { MILLION = 1000 * 1000 };
    PAIR();
    char *names = invent(a, MILLION);
    long memory = status_field("RssAnon"), mappings = count_lines("/proc/self/maps");
    EQ(fi_av_insert(a->av, names, MILLION, NULL, 0, NULL), MILLION);
    COMPARE((status_field("RssAnon") - memory) * KiB / MILLION, <=, 96);
    check_entry(a, MILLION + 1, names + (MILLION - 1) * NAME_SIZE);
    c = OPEN();
    transfer(a, meet(a, c->name), c, ANY, 8, 1);
    transfer(c, meet(c, a->name), a, MILLION + 2, 8, 2);
    COMPARE(count_lines("/proc/self/maps") - mappings, <, 50);
}

static fi_addr_t source_of_a_message(struct node *sender, fi_addr_t to, struct node *receiver)
{
    struct op *arrival = receive(receiver, ANY, NULL, 0, 1);
    say(sender, to, 0, 1);
    return DONE(arrival).src_addr;
}

CASE(an_id_given_at_insertion_names_the_source_until_the_address_is_removed)
{
    a = OPEN(), b = OPEN(), c = OPEN();
    fi_addr_t from_b = meet(b, a->name), from_c = meet(c, a->name), addresses[] = {0x1234, 1ul << 60};
    char names[2][NAME_SIZE];
    memcpy(names[0], b->name, NAME_SIZE), memcpy(names[1], c->name, NAME_SIZE);
    EQ(fi_av_insert(a->av, names, 2, NULL, FI_AV_USER_ID, NULL), -FI_EINVAL);
    EQ(fi_av_insert(a->av, names, 2, addresses, FI_AV_USER_ID, NULL), 2);
    EQ(source_of_a_message(b, from_b, a), 0x1234);
    EQ(source_of_a_message(c, from_c, a), 1ul << 60);
    /* Calls still take the addresses that the insertion returned. */
    transfer(c, from_c, a, addresses[1], LARGE, 2);
    transfer(a, addresses[0], b, from_b, 8, 3);
    EQ(fi_av_set_user_id(a->av, addresses[0], 7, 0), -FI_EINVAL);
    OK(fi_av_remove(a->av, &addresses[0], 1, 0));
    EQ(meet(a, b->name), addresses[0]);
    EQ(source_of_a_message(b, from_b, a), addresses[0]);
}

CASE(a_vector_opened_for_ids_names_no_source_until_it_is_given_one)
{
    a = OPEN(.more_caps = FI_AV_USER_ID, .av_flags = FI_AV_USER_ID), b = OPEN();
    CHECK(a->info->caps & a->info->domain_attr->caps & FI_AV_USER_ID);
    fi_addr_t to = meet(b, a->name), from = 5;
    EQ(fi_av_insert(a->av, b->name, 1, &from, FI_AV_USER_ID, NULL), -FI_EINVAL);
    from = meet(a, b->name);
    EQ(source_of_a_message(b, to, a), FI_ADDR_NOTAVAIL);
    for (fi_addr_t id = 40; id < 42; id++) {
        OK(fi_av_set_user_id(a->av, from, id, 0));
        EQ(source_of_a_message(b, to, a), id);
    }
    struct region r = register_region(a, blank(8), 8, FI_REMOTE_WRITE);
    DONE(START(fi_writedata(b->ep, "a letter", 8, NULL, 9, to, r.address, r.key, op)));
    EQ(next_stray(a).src_addr, 41);
    OK(fi_close(&r.mr->fid));
    EQ(fi_av_set_user_id(a->av, from + 1, 1, 0), -FI_EINVAL);
}
