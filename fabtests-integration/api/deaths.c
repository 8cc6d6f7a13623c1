/* Peers that die, stop or leave. */
#include "support/support.h"

#include <sys/wait.h>
#include <time.h>

#define GONE(op)                                                                           \
    ({                                                                                     \
        int error = OUTCOME(op).err;                                                       \
        if (!PEER_IS_GONE(error)) FAIL("%s ended with %d (%s)", #op, error, fi_strerror(error)); \
    })

/* This process is rank 0 with node `a`, and the child is rank 1 at address B. */
static pid_t start_peer(void (*body)(void))
{
    ranks = 2;
    memset(board, 0, sizeof *board);
    pid_t child = spawn(1, body);
    a = JOIN();
    return child;
}

static void greet_then_sleep(void)
{
    b = JOIN();
    share_region(b, blank(LARGE), LARGE, READ_WRITE);
    all_to_all(b, 8);
    send_to(b, A, patterned(LARGE, 5), LARGE, 5);
    DONE(send_with(b, A, patterned(100, 6), 100, 6, FI_TRANSMIT_COMPLETE));
    board->step = 1;
    for (;;) pause();
}

HOST_CASE(every_operation_with_a_dead_peer_ends_in_an_error)
{
    pid_t child = start_peer(greet_then_sleep);
    all_to_all(a, 8);
    AWAIT(board->step);
    uint64_t address = board->values[ADDRESS], key = board->values[KEY], one = 1, old;
    char *data = blank(LARGE);
    struct op *wildcard = receive(a, ANY, blank(8), 8, 9);
    struct op *ops[] = {
        receive(a, B, data, 8, 1),
        START(fi_recv(a->ep, data, 8, NULL, B, op)),
        send_with(a, B, data, 8, 1, FI_DELIVERY_COMPLETE),
        send_to(a, B, data, LARGE, 1),
        START(fi_read(a->ep, data, LARGE, NULL, B, address, key, op)),
        START(fi_fetch_atomic(a->ep, &one, 1, NULL, &old, NULL, B, address, key, FI_UINT64, FI_SUM, op)),
        START(fi_write(a->ep, data, LARGE, NULL, B, address, key, op)),
        send_with(a, B, data, 8, 1, FI_FENCE),
    };
    kill_and_reap(child);
    for (size_t i = 0; i < COUNT(ops); i++) GONE(ops[i]);
    hear(a, B, 100, 6);                   /* what had arrived is kept */
    GONE(receive(a, ANY, data, LARGE, 5)); /* what had only been announced is not */
    GONE(send_to(a, B, data, 8, 1));
    GONE(receive(a, B, data, 8, 1));
    say(a, A, 8, 9);
    DONE(wildcard);
}

static void never_poll(void)
{
    JOIN();
    board->step = 1;
    for (;;) pause();
}

HOST_CASE(a_receive_from_a_peer_that_died_unheard_fails)
{
    pid_t child = start_peer(never_poll);
    struct op *arrival = receive(a, B, blank(8), 8, 1);
    kill_and_reap(child);
    GONE(arrival);
}

HOST_CASE(injects_into_a_dead_peers_full_queue_stop_being_retried)
{
    pid_t child = start_peer(never_poll);
    while (!fi_tinject(a->ep, "x", 1, B, 1)) continue;
    OK(kill(child, SIGKILL)); /* not reaped: a zombie is dead too */
    int error = -RETRY(fi_tinject(a->ep, "x", 1, B, 1));
    CHECK(PEER_IS_GONE(error));
    wait_for(child);
}

static void inject_and_leave(void)
{
    b = JOIN();
    for (int tag = 0; tag < 10; tag++) POST(fi_tinject(b->ep, patterned(1000, tag), 1000, A, tag));
}

CASE(injected_messages_outlive_their_sender)
{
    pid_t child = start_peer(inject_and_leave);
    a->manual = true;
    REAP(child);
    a->manual = false;
    hear(a, B, 1000, 9);
    progress_for(2.5); /* long enough to notice that the sender is gone */
    for (int tag = 8; tag >= 0; tag--) hear(a, B, 1000, tag);
}

CASE(an_orderly_close_fails_sends_but_leaves_posted_receives)
{
    SET("PEER_TIMEOUT", "5s");
    PAIR();
    transfer(a, B, b, A, 8, 1);
    struct op *arrival = receive(a, B, blank(8), 8, 1), *departure = send_to(a, B, blank(LARGE), LARGE, 1);
    await_arrival(b, 1);
    close_node(b);
    GONE(departure);
    SETTLE();
    OK(fi_cancel(&a->ep->fid, arrival));
    FAILS(arrival, FI_ECANCELED);
}

CASE(closing_mid_transfer_gives_the_buffers_back)
{
    SET("PEER_TIMEOUT", "5s");
    SET("CLOSE_TIMEOUT", "1s");
    for (int turn = 0; turn < 6; turn++) {
        PAIR();
        transfer(a, B, b, A, 8, 1);
        char *out = patterned(LARGE, 1), *in = blank(LARGE);
        struct op *arrival = receive(b, A, in, LARGE, 1), *departure = send_to(a, B, out, LARGE, 1);
        for (int i = 0; i < turn / 2; i++) progress();
        close_node(turn % 2 ? a : b);
        memset(turn % 2 ? out : in, 0, LARGE);
        int error = OUTCOME(turn % 2 ? arrival : departure).err;
        CHECK(!error || PEER_IS_GONE(error));
        if (turn % 2 && !error) VERIFY(in, LARGE, 1);
        for (size_t i = 0; turn % 2 == 0 && i < LARGE; i++) OK(in[i]);
        close_all();
    }
}

static void echo_large(void)
{
    b = JOIN();
    all_to_all(b, 8);
    hear(b, A, LARGE, 1);
    say(b, A, LARGE, 2);
}

CASE(a_stopped_peer_is_not_declared_dead)
{
    pid_t child = start_peer(echo_large);
    all_to_all(a, 8);
    OK(kill(child, SIGSTOP));
    EQ(waitpid(child, NULL, WUNTRACED), child);
    char *in = blank(LARGE);
    struct op *departure = send_to(a, B, patterned(LARGE, 1), LARGE, 1), *arrival = receive(a, B, in, LARGE, 2);
    for (double end = now() + 4; now() < end; usleep(1000)) progress();
    CHECK(departure->state == PENDING && arrival->state == PENDING);
    OK(kill(child, SIGCONT));
    DONE(departure);
    DONE(arrival);
    VERIFY(in, LARGE, 2);
    REAP(child);
}

/* ---- Death inside the provider's own copy, from a buffer that ends in a missing page ---- */

static int signal_in_copy;
static char *trap;

static void spring_trap(int number)
{
    (void)number;
    raise(signal_in_copy);
    mprotect(trap, getpagesize(), PROT_READ | PROT_WRITE);
}

static char *trapped(size_t size, uint64_t seed)
{
    size_t page = getpagesize(), whole = (size / page + 1) * page;
    trap = map_pages(whole + page) + whole;
    char *data = trap - (size - 4);
    fill(data, size, seed);
    OK(mprotect(trap, page, PROT_NONE));
    signal(SIGSEGV, spring_trap);
    return data;
}

static const size_t trap_sizes[] = {16, 1000, 10000, 60000, 1000000};
enum { TRAPS = 2 * COUNT(trap_sizes), BUSY = 3000 };

/* Half of the writers have sent enough to keep their mailbox and lend a ring, and half have sent nothing. */
static void fall_into_trap(void)
{
    SET("CMA", "no");
    struct node *me = OPEN();
    fi_addr_t to = meet_slot(me, 0);
    publish(me, rank);
    for (int i = 0; rank % 2 && i < BUSY; i++) say(me, to, 8, 0);
    DOZE_UNTIL(board->step == rank);
    size_t size = trap_sizes[(rank - 1) / 2];
    DONE(send_to(me, to, trapped(size, rank), size, rank));
}

static void interrupt_writers(int signal)
{
    signal_in_copy = signal;
    SET("CMA", "no");
    pid_t children[TRAPS + 1];
    struct op *arrivals[TRAPS + 1];
    char *in[TRAPS + 1];
    for (int i = 1; i <= TRAPS; i++) children[i] = spawn(i, fall_into_trap);
    a = OPEN(), b = OPEN();
    publish(a, 0);
    for (int i = 0; i < TRAPS / 2 * BUSY; i++) hear(a, ANY, 8, 0);
    for (int i = 1, status; i <= TRAPS; i++) {
        in[i] = blank(MiB);
        arrivals[i] = receive(a, meet_slot(a, i), in[i], MiB, i);
        board->step = i;
        AWAIT(waitpid(children[i], &status, WNOHANG | WUNTRACED) > 0);
        EQ(WIFSTOPPED(status) ? WSTOPSIG(status) : WTERMSIG(status), signal);
        if (signal == SIGKILL) continue;
        /* The half-written message must be neither skipped nor delivered. */
        progress_for(i == 2 ? 3 : 0.02);
        EQ(arrivals[i]->state, PENDING);
        OK(kill(children[i], SIGCONT));
        size_t size = DONE(arrivals[i]).len;
        EQ(size, trap_sizes[(i - 1) / 2]);
        VERIFY(in[i], size, i);
        REAP(children[i]);
    }
    for (int i = 1; signal == SIGKILL && i <= TRAPS; i++) GONE(arrivals[i]);
    /* Far more than a mailbox, a ring or the bounce buffers hold at once. */
    fi_addr_t to = meet(b, a->name);
    for (int i = 0; i < 3000; i++) transfer(b, to, a, ANY, i % 100 ? 2000 : MiB, 0);
}

HOST_CASE(writers_killed_mid_write_block_nobody)
{
    interrupt_writers(SIGKILL);
}

HOST_CASE(writers_stopped_mid_write_lose_nothing)
{
    interrupt_writers(SIGSTOP);
}

/* ---- Random kills ---- */

enum { BATCH = 25, WITNESS = BATCH + 1, LONGEST = 700 * 1000 };

/* An endless checked stream each way between two nodes, until the first error in each. */
struct link {
    fi_addr_t peer;
    struct op *ops[2];
    uint64_t counts[2];
    int errors[2];
    char *buffers[2];
};

static size_t size_of(uint64_t number)
{
    static const size_t sizes[] = {8, 24, LONGEST, 100, 3000, 8, 50000, 8, 8, 200000, 12000};
    return sizes[number % COUNT(sizes)];
}

/* False once both directions have failed. */
static bool advance(struct node *node, struct link *link)
{
    for (int sending = 0; sending < 2; sending++) {
        struct op **op = &link->ops[sending];
        uint64_t *count = &link->counts[sending];
        char *data = link->buffers[sending] ?: (link->buffers[sending] = malloc(LONGEST));
        if (*op && (*op)->state == ENDED) {
            event got = OUTCOME(*op);
            *op = NULL, link->errors[sending] = got.err;
            if (got.err && !PEER_IS_GONE(got.err)) FAIL("error %d (%s)", got.err, fi_strerror(got.err));
            if (!got.err && !sending) {
                EQ(got.len, size_of(*count));
                VERIFY(data, got.len, *count);
            }
            ++*count;
        }
        if (*op || link->errors[sending]) continue;
        if (sending) fill(data, size_of(*count), *count);
        *op = sending ? send_to(node, link->peer, data, size_of(*count), 1)
                      : receive(node, link->peer, data, LONGEST, 1);
    }
    return !link->errors[0] || !link->errors[1];
}

static void talk_until_killed(void)
{
    if (board->step % 2) SET("CMA", "no");
    struct node *me = OPEN();
    publish(me, rank);
    struct link link = {.peer = meet_slot(me, 0)};
    for (int skip = board->step; skip--;) random_below(2);
    uint64_t last = rank == WITNESS ? UINT64_MAX : random_below(40);
    while (link.counts[1] < last && board->step >= 0) {
        CHECK(advance(me, &link));
        progress();
    }
    if (rank == WITNESS) return;
    /* The kernel's timer strikes while this process is running, so at any instruction. */
    timer_t timer;
    OK(timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL}, &timer));
    OK(timer_settime(timer, 0, &(struct itimerspec){.it_value.tv_nsec = 1 + random_below(300 * 1000)}, NULL));
    for (;;) advance(me, &link), progress();
}

static void survive_kills(void)
{
    pid_t witness = spawn(WITNESS, talk_until_killed);
    SET("STATS", "1");
    a = OPEN();
    publish(a, 0);
    struct link steady = {.peer = meet_slot(a, WITNESS)};
    long segments = 0, kills = 0;
    for (; kills < knob("RSMLX_TEST_KILLS", 2 * BATCH); kills += BATCH, board->step++) {
        pid_t victims[BATCH];
        struct link links[BATCH] = {0};
        for (int i = 0; i < BATCH; i++) {
            board->slots[i + 1].published = false;
            victims[i] = spawn(i + 1, talk_until_killed);
        }
        for (int i = 0; i < BATCH; i++) links[i].peer = meet_slot(a, i + 1);
        bool busy = true;
        UNTIL(!busy, {
            progress();
            advance(a, &steady);
            busy = false;
            for (int i = 0; i < BATCH; i++) busy |= advance(a, &links[i]);
        });
        for (int i = 0; i < BATCH; i++) {
            EQ(wait_for(victims[i]), SIGKILL);
            free(links[i].buffers[0]), free(links[i].buffers[1]);
            OK(fi_av_remove(a->av, &links[i].peer, 1, 0));
        }
        uint64_t heard = steady.counts[0];
        UNTIL(steady.counts[0] > heard + 20, (progress(), advance(a, &steady)));
        CHECK(!steady.errors[0] && !steady.errors[1]);
        if (!segments) segments = SEGMENTS();
        AWAIT(SEGMENTS() <= segments);
    }
    COMPARE(segments, <=, 4); /* a segment and a liveness token for each survivor */
    printf("%ld kills; the survivors exchanged %lu messages\n", kills, steady.counts[0] + steady.counts[1]);
    board->step = -1;
    REAP(witness);
}

HOST_CASE(random_kills_leave_no_hang_no_wrong_data_and_no_litter)
{
    int status;
    pid_t survivor = spawn(0, survive_kills);
    EQ(waitpid(survivor, &status, 0), survivor);
    OK(status);
    EQ(SEGMENTS(), 0);
    EQ(count_lines("/proc/sysvipc/sem") + count_lines("/proc/sysvipc/msg"), 2);
    EQ(count_entries("/dev/shm"), 0);
}

static void talk_for_ever(void)
{
    struct node *me = JOIN();
    for (;; board->step++) all_to_all(me, 100 * KiB);
}

HOST_CASE(killed_jobs_leave_nothing_and_spare_a_live_one)
{
    PAIR();
    transfer(a, B, b, A, 8, 1);
    long segments = SEGMENTS();
    ranks = 8;
    for (int job = 0; job < 50; job++) {
        pid_t children[8];
        memset(board, 0, sizeof *board);
        for (int i = 0; i < ranks; i++) children[i] = spawn(i, talk_for_ever);
        DOZE_UNTIL(board->step > job % 10);
        for (int i = 0; i < ranks; i++) OK(kill(children[i], SIGSTOP)); /* so that none outlives another */
        for (int i = 0; i < ranks; i++) kill_and_reap(children[i]);
        EQ(SEGMENTS(), segments);
        transfer(a, B, b, A, 100 * KiB, job);
    }
    EQ(count_entries("/dev/shm"), 0);
}

static void barrier_and_leave(void)
{
    struct node *me = JOIN();
    for (int i = 1; i < ranks; i++) POST(fi_tinject(me->ep, patterned(8, rank), 8, (rank + i) % ranks, rank));
    for (int i = 1; i < ranks; i++) hear(me, (rank + i) % ranks, 8, (rank + i) % ranks);
}

CASE(jobs_that_close_right_after_a_barrier_never_hang)
{
    for (long job = knob("RSMLX_TEST_JOBS", scaled(50, 4)); job--;) run_ranks(4, barrier_and_leave);
}
