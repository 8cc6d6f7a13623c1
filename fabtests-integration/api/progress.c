/* Progress while the application is away. Rank 1 makes no call at all while it is. */
#include "support/support.h"

#include <glob.h>
#include <rdma/fi_trigger.h>

static struct spec spec;
static bool spins;

static void stay_away_until(int step)
{
    UNTIL(board->step >= step, spins ? (void)0 : (void)usleep(1000));
}

static struct op *add_one(struct node *node, fi_addr_t to, size_t offset, uint64_t *old)
{
    static const uint64_t one = 1;
    return START(fi_fetch_atomic(node->ep, &one, 1, NULL, old, NULL, to, board->values[ADDRESS] + offset,
                                 board->values[KEY], FI_UINT64, FI_SUM, op));
}

static void access_an_absent_target(void)
{
    struct node *node = join(spec);
    size_t counter = LARGE / 8 * 8 + 8;
    if (rank == 1) {
        struct region region = share_region(node, calloc(1, counter + 8), counter + 8, READ_WRITE);
        barrier();
        board->step = 1;
        stay_away_until(2);
        OK(fi_close(&region.mr->fid));
        return;
    }
    barrier();
    DOZE_UNTIL(board->step == 1);
    uint64_t address = board->values[ADDRESS], key = board->values[KEY], old, added = 0;
    for (size_t size = 8; size <= LARGE; size = size * 9 + 1) {
        char *out = patterned(size, size), *back = blank(size);
        DONE(START(fi_write(node->ep, out, size, NULL, 1, address, key, op)));
        DONE(START(fi_read(node->ep, back, size, NULL, 1, address, key, op)));
        VERIFY(back, size, size);
        DONE(add_one(node, 1, counter, &old));
        EQ(old, added++);
    }
    FAILS(START(fi_read(node->ep, &old, 8, NULL, 1, address, key + 1, op)), FI_EKEYREJECTED);
    board->step = 2;
}

CASE(accesses_complete_while_their_target_sleeps)
{
    run_ranks(2, access_an_absent_target);
}

CASE(accesses_complete_while_their_target_spins)
{
    spins = true;
    run_ranks(2, access_an_absent_target);
}

CASE(accesses_complete_under_locks_too)
{
    spec.threading = FI_THREAD_SAFE;
    run_ranks(2, access_an_absent_target);
}

CASE(automatic_progress_does_not_depend_on_the_setting)
{
    SET("ASYNC_PROGRESS", "off");
    spec.progress = FI_PROGRESS_AUTO;
    run_ranks(2, access_an_absent_target);
}

CASE(with_the_setting_off_an_access_waits_for_its_target)
{
    SET("ASYNC_PROGRESS", "off");
    PAIR();
    uint64_t counter = 0, old = 9;
    struct region region = share_region(b, &counter, sizeof counter, READ_WRITE);
    b->manual = true;
    struct op *add = add_one(a, B, 0, &old);
    progress_for(0.5);
    CHECK(add->state == PENDING && counter == 0);
    b->manual = false;
    DONE(add);
    CHECK(old == 0 && counter == 1);
    OK(fi_close(&region.mr->fid));
}

/* As in OpenSHMEM's barrier and shmem_test: each rank puts, and then only watches its memory. */
CASE(accesses_land_while_both_ends_are_away)
{
    PAIR(.manual = true, .progress = FI_PROGRESS_AUTO);
    static atomic_ullong at_a, at_b;
    struct region of_a = register_region(a, &at_a, 8, READ_WRITE);
    struct region of_b = register_region(b, &at_b, 8, READ_WRITE);
    for (uint64_t round = 1, one = 1; round <= 5; round++) {
        ssize_t result;
        UNTIL((result = fi_inject_write(a->ep, &round, 8, B, of_b.address, of_b.key)) != -FI_EAGAIN,
              poll_node(a));
        OK(result);
        DOZE_UNTIL(at_b == round);
        UNTIL((result = fi_inject_atomic(b->ep, &one, 1, A, of_a.address, of_a.key, FI_UINT64,
                                         FI_SUM)) != -FI_EAGAIN,
              poll_node(b));
        OK(result);
        DOZE_UNTIL(at_a == round);
    }
    OK(fi_close(&of_a.mr->fid) || fi_close(&of_b.mr->fid));
}

CASE(delivery_completes_while_the_receiver_is_away)
{
    PAIR();
    b->manual = true;
    for (size_t size = 8; size <= 16 * KiB; size *= 4)
        DONE(send_with(a, B, patterned(size, size), size, size, FI_DELIVERY_COMPLETE));
    b->manual = false;
    for (size_t size = 8; size <= 16 * KiB; size *= 4) hear(b, A, size, size);
}

CASE(a_long_message_moves_while_either_end_is_away)
{
    /* Otherwise the receiver could copy it by itself. */
    SET("CMA", "off");
    PAIR();
    for (int turn = 0; turn < 4; turn++) {
        bool sender_is_away = turn % 2;
        char *into = blank(LARGE);
        (sender_is_away ? a : b)->manual = true;
        struct op *in = receive(b, A, into, LARGE, turn);
        struct op *out = send_with(a, B, patterned(LARGE, turn), LARGE, turn, FI_DELIVERY_COMPLETE);
        DONE(sender_is_away ? in : out);
        VERIFY(into, LARGE, turn);
        a->manual = b->manual = false;
        DONE(sender_is_away ? out : in);
    }
}

CASE(sends_that_wait_for_room_leave_while_their_sender_is_away)
{
    enum { COUNT = 1000, SIZE = 4000 };
    PAIR(.manual = true);
    static struct op *sends[COUNT];
    for (int tag = 0; tag < COUNT; tag++) sends[tag] = send_to(a, B, patterned(SIZE, tag), SIZE, tag);
    b->manual = false;
    for (int tag = 0; tag < COUNT; tag++) hear(b, A, SIZE, tag);
    a->manual = false;
    for (int tag = 0; tag < COUNT; tag++) DONE(sends[tag]);
}

CASE(injects_are_taken_in_while_their_receiver_is_away)
{
    PAIR();
    b->manual = true;
    size_t count = scaled(20000, 3000);
    for (size_t tag = 0; tag < count; tag++) POST(fi_tinject(a->ep, patterned(64, tag), 64, B, tag));
    b->manual = false;
    for (size_t tag = 0; tag < count; tag++) hear(b, A, 64, tag);
}

CASE(a_triggered_send_starts_while_its_rank_is_away)
{
    PAIR(.more_caps = FI_TRIGGER, .counters = true);
    b->manual = true;
    char *relayed = blank(100);
    struct op *in = receive(b, A, relayed, 100, 1);
    static struct fi_triggered_context trigger = {.event_type = FI_TRIGGER_THRESHOLD};
    trigger.trigger.threshold = (struct fi_trigger_threshold){b->counters[RECEIVES], 1};
    struct fi_msg_tagged message = {&(struct iovec){relayed, 100}, NULL, 1, A, 1, 0, &trigger, 0};
    OK(fi_tsendmsg(b->ep, &message, FI_TRIGGER));
    POST(fi_tinject(a->ep, patterned(100, 1), 100, B, 1));
    hear(a, B, 100, 1);
    free(in);
}

static long helpers(void)
{
    glob_t names;
    long count = 0;
    OK(glob("/proc/self/task/*/comm", 0, NULL, &names));
    for (size_t at = 0; at < names.gl_pathc; at++) {
        char name[32] = "";
        FILE *file = fopen(names.gl_pathv[at], "r");
        count += file && fgets(name, sizeof name, file) && !strcmp(name, "rsmlx-progress\n");
        if (file) fclose(file);
    }
    globfree(&names);
    return count;
}

CASE(one_thread_serves_every_endpoint_of_a_domain_even_once_the_first_has_closed)
{
    b = OPEN(.manual = true);
    c = OPEN(.manual = true, .beside = b);
    DOZE_UNTIL(helpers() == 1);
    a = OPEN();
    uint64_t counter = 0, old;
    struct region region = share_region(b, &counter, sizeof counter, READ_WRITE);
    fi_addr_t first = meet(a, b->name), second = meet(a, c->name);
    DONE(add_one(a, first, 0, &old));
    DONE(add_one(a, second, 0, &old));
    OK(fi_close(&b->ep->fid));
    b->ep = NULL;
    DONE(add_one(a, second, 0, &old));
    EQ(old, 2);
    OK(fi_close(&region.mr->fid));
    close_node(c);
    DOZE_UNTIL(helpers() == 1);
}

/* How often the threads of this process, but for this one, have gone to sleep. */
static long sleeps(void)
{
    glob_t files;
    long total = 0, count;
    OK(glob("/proc/self/task/*/status", 0, NULL, &files));
    for (size_t at = 0; at < files.gl_pathc; at++) {
        char line[256];
        FILE *file = fopen(files.gl_pathv[at], "r");
        while (file && fgets(line, sizeof line, file))
            if (sscanf(line, "voluntary_ctxt_switches: %ld", &count) == 1) total += count;
        if (file) fclose(file);
    }
    globfree(&files);
    return total - status_field("voluntary_ctxt_switches");
}

CASE(an_idle_endpoint_wakes_no_thread_whether_it_is_polled_or_not)
{
    PAIR();
    transfer(a, B, b, A, LARGE, 1);
    long before = -1, after;
    UNTIL((after = sleeps()) == before, (before = after, progress_for(1)));
    CHECK(after > 0);
    transfer(a, B, b, A, LARGE, 2);
    before = -1;
    UNTIL((after = sleeps()) == before, (before = after, sleep(1)));
}

/* Rank 1 comes and goes at random, and meanwhile uses all that the helper uses. */
static void come_and_go(void)
{
    struct node *node = join(spec);
    size_t count = scaled(4000, 200);
    static uint64_t counter;
    if (rank == 1) {
        struct region region = share_region(node, &counter, sizeof counter, READ_WRITE);
        barrier();
        DOZE_UNTIL(*(volatile uint64_t *)&counter);
        for (size_t tag = 0; tag < count; tag++) {
            for (double end = now() + random_below(200) * 1e-6; now() < end;) continue;
            OK(fi_close(&register_region(node, &tag, sizeof tag, READ_WRITE).mr->fid));
            hear(node, 0, tag % 300, tag);
        }
        barrier();
        EQ(counter, count);
        OK(fi_close(&region.mr->fid));
        CHECK(statistic(close_for_statistics(node), "helper_turns") > 0);
        return;
    }
    barrier();
    for (size_t tag = 0; tag < count; tag++) {
        uint64_t old;
        DONE(add_one(node, 1, 0, &old));
        EQ(old, tag);
        say(node, 1, tag % 300, tag);
    }
    barrier();
}

HOST_CASE(the_application_and_its_helper_take_turns)
{
    SET("STATS", "1");
    run_ranks(2, come_and_go);
}
