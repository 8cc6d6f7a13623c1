/* More messages, peers and reconnections than a receiver is ready for. */
#include "support/support.h"

HOST_CASE(a_million_unexpected_messages_cost_128_bytes_each_and_come_back_last_first)
{
    enum { MILLION = 1000 * 1000 };
    PAIR();
    transfer(a, B, b, A, 8, 0);
    long before = status_field("RssAnon");
    for (uint64_t i = 0; i < MILLION; i++) POST(fi_tinject(a->ep, &i, 8, B, i));
    await_arrival(b, MILLION - 1);
    for (uint64_t i = MILLION, got; i--;) {
        DONE(receive(b, i % 2 ? A : ANY, &got, 8, i));
        EQ(got, i);
        if (i == MILLION - 2) COMPARE((status_field("RssAnon") - before) * KiB / MILLION, <=, 128);
    }
}

/* A scan for each message would take 10^11 steps, far beyond the hang limit. */
HOST_CASE(half_a_million_receives_match_in_reverse_beside_wildcards)
{
    enum { DEPTH = 500 * 1000, EVERY = DEPTH / 10 };
    static uint64_t got[DEPTH];
    static struct op *ops[DEPTH];
    PAIR();
    for (uint64_t i = 0; i < DEPTH; i++) {
        uint64_t ignore = i % EVERY ? 0 : 1ul << 40;
        ops[i] = START(fi_trecv(b->ep, &got[i], 8, NULL, i % 3 ? A : ANY, i, ignore, op));
    }
    for (uint64_t i = DEPTH; i--;) POST(fi_tinject(a->ep, &i, 8, B, i));
    for (uint64_t i = 0; i < DEPTH; i++) {
        DONE(ops[i]);
        EQ(got[i], i);
    }
}

CASE(a_flood_past_the_unexpected_limit_waits_at_the_sender_without_deadlock)
{
    SET("UNEXPECTED_LIMIT", "1M");
    PAIR();
    size_t count = scaled(4000, 3000), size = scaled(30000, 10000);
    char *out = patterned(size, 1), *in = blank(size);
    struct op *departures[count];
    transfer(a, B, b, A, size, 0);
    /* An adapter's buffers are made as the flood begins, and do not grow with it. */
    long before = status_field("RssAnon") - status_field("VmPin");
    for (size_t i = 0; i < count; i++) departures[i] = send_to(a, B, out, size, i), progress();
    await_arrival(b, count - 1);
    long cost = status_field("RssAnon") - status_field("VmPin") - before;
    dprintf(STDOUT_FILENO, "%zu KiB waiting cost %ld KiB\n", count * size / KiB, cost);
    COMPARE(cost * (long)KiB, <, (long)(count * size / 2));
    for (size_t i = count; i--;) {
        memset(in, 0, size);
        DONE(receive(b, A, in, size, i));
        VERIFY(in, size, 1);
        DONE(departures[i]);
    }
}

static void rush_a_sleeper(void)
{
    struct node *me = JOIN();
    long descriptors = DESCRIPTORS();
    size_t each = scaled(200, 10);
    if (rank == 0) sleep(scaled(3, 5));
    for (size_t i = 0; rank && i < each; i++) say(me, 0, 2000, i);
    for (int from = 1; !rank && from < ranks; from++)
        for (size_t i = 0; i < each; i++) hear(me, from, 2000, i);
    barrier();
    all_to_all(me, 2000);
    COMPARE(DESCRIPTORS(), <=, descriptors + 2);
    barrier();
}

CASE(many_ranks_can_rush_one_that_sleeps)
{
    run_ranks(knob("RSMLX_TEST_RANKS", scaled(64, 12)), rush_a_sleeper);
}

static void visit(size_t times)
{
    while (times--) {
        b = OPEN(.beside = c);
        fi_addr_t visitor = meet(a, b->name);
        transfer(b, 0, a, visitor, 100, 1);
        transfer(a, visitor, b, 0, 20000, 2);
        close_node(b);
        OK(fi_av_remove(a->av, &visitor, 1, 0));
    }
}

CASE(peers_that_come_and_go_leave_nothing_behind)
{
    a = OPEN(), c = OPEN();
    meet(c, a->name);
    size_t visits = scaled(2000, 40);
    visit(visits / 4);
    progress_for(1);
    long memory = status_field("RssAnon"), pinned = status_field("VmPin"), descriptors = DESCRIPTORS();
    visit(visits);
    AWAIT(SEGMENTS() <= 3); /* two segments and a liveness token */
    AWAIT(status_field("VmPin") <= pinned);
    COMPARE(status_field("RssAnon") - memory, <, 1024);
    EQ(DESCRIPTORS(), descriptors);
}

/* Neither kind has a completion entry, so nothing makes its sender poll. */
HOST_CASE(a_sender_that_polls_only_when_it_is_refused_keeps_its_memory_flat)
{
    a = OPEN(.manual = true, .selective = true, .counters = true), b = OPEN();
    fi_addr_t to = meet(a, b->name);
    static volatile uint64_t word;
    struct region r = register_region(b, (void *)&word, 8, READ_WRITE);
    long before = status_field("RssAnon");
    for (uint64_t value = 1; value <= 200 * 1000; value++) {
        UNTIL(fi_inject_write(a->ep, &value, 8, to, r.address, r.key) == 0, (poll_node(a), progress()));
        AWAIT(word == value);
    }
    for (uint64_t value = 1, one = 1; value <= 200 * 1000; value++) {
        UNTIL(fi_inject_atomic(a->ep, &one, 1, to, r.address, r.key, FI_UINT64, FI_SUM) == 0,
              (poll_node(a), progress()));
        AWAIT(word == 200 * 1000 + value);
    }
    COMPARE(status_field("RssAnon") - before, <, 2048);
    struct fi_msg_tagged empty = {.addr = to};
    for (int i = 0; i < 200 * 1000; i++) {
        struct op *arrival = receive(b, ANY, NULL, 0, 0);
        UNTIL(fi_tsendmsg(a->ep, &empty, FI_DELIVERY_COMPLETE) == 0, (poll_node(a), progress()));
        DONE(arrival);
    }
    COMPARE(status_field("RssAnon") - before, <, 2048);
    AWAIT(fi_cntr_read(a->counters[WRITES]) == 400 * 1000 && fi_cntr_read(a->counters[SENDS]) == 200 * 1000);
    OK(fi_close(&r.mr->fid));
}

CASE(more_reads_than_may_be_in_flight_wait_their_turn_and_all_complete)
{
    enum { MANY = 3000 };
    static struct op *reads[MANY];
    PAIR();
    char *data = patterned(MANY, 1), *got = blank(MANY);
    struct region r = register_region(b, data, MANY, FI_REMOTE_READ);
    for (int i = 0; i < MANY; i++)
        reads[i] = START(fi_read(a->ep, got + i, 1, NULL, B, r.address + i, r.key, op));
    for (int i = 0; i < MANY; i++) DONE(reads[i]);
    VERIFY(got, MANY, 1);
    OK(fi_close(&r.mr->fid));
}
