/* What the host process may do, and what it must not notice: forks, signals, threads. */
#include "support/support.h"

#include <pthread.h>
#include <sys/time.h>

static void use_what_was_inherited(void)
{
    COMPARE(fi_tinject(a->ep, "child", 5, B, 7), <, 0);
    COMPARE(fi_trecv(b->ep, blank(8), 8, NULL, ANY, 7, 0, new_op()), <, 0);
    EQ(fi_cq_read(b->cq, &(struct fi_cq_tagged_entry){0}, 1), -FI_EOPBADSTATE);
    EQ(fi_cntr_wait(b->counters[SENDS], 1, -1), -FI_EOPBADSTATE);
    /* As an exit handler of the parent's would. */
    fi_close(&a->ep->fid);
    fi_close(&b->ep->fid);
}

static void open_an_endpoint(void)
{
    struct node *me = OPEN();
    say(me, meet(me, b->name), LARGE, 8);
}

CASE(fork_and_system_mid_transfer_harm_neither_side)
{
    PAIR(.counters = true);
    char *out = patterned(LARGE, 1), *in = blank(LARGE);
    for (int turn = 0; turn < 6; turn++) {
        fill(out, LARGE, turn); /* after a fork, this moves the parent to new pages */
        struct op *arrival = receive(b, A, in, LARGE, 1), *departure = send_to(a, B, out, LARGE, 1);
        for (int i = 0; i < turn / 3; i++) progress();
        if (turn % 3 == 0) OK(system("exit 0"));
        pid_t child = turn % 3 ? spawn(1, turn % 3 == 1 ? use_what_was_inherited : open_an_endpoint) : 0;
        DONE(departure);
        DONE(arrival);
        VERIFY(in, LARGE, turn);
        if (turn % 3 == 2) hear(b, ANY, LARGE, 8);
        if (child) REAP(child);
    }
    FAILS(receive_with(b, new_op(), NULL, 0, 7, FI_PEEK), FI_ENOMSG);
}

CASE(a_program_that_is_executed_inherits_no_descriptor)
{
    const char *count = "exit $(ls /proc/self/fd | wc -l)";
    int before = system(count);
    PAIR();
    transfer(a, B, b, A, LARGE, 1);
    EQ(system(count), before);
}

static void leave_an_orphan(void)
{
    b = JOIN();
    all_to_all(b, 8);
    if (fork()) raise(SIGKILL);
    DOZE_UNTIL(board->step);
    _exit(0);
}

HOST_CASE(a_surviving_child_does_not_hide_its_parents_death)
{
    ranks = 2;
    pid_t parent = spawn(1, leave_an_orphan);
    a = JOIN();
    all_to_all(a, 8);
    EQ(wait_for(parent), SIGKILL);
    int error = OUTCOME(receive(a, B, blank(8), 8, 1)).err;
    CHECK(PEER_IS_GONE(error));
    board->step = 1;
}

static void *open_b(void *unused)
{
    b = JOIN();
    return unused;
}

static void outlive_the_opening_thread(void)
{
    pthread_t thread;
    OK(pthread_create(&thread, NULL, open_b, NULL) || pthread_join(thread, NULL));
    sleep(3);
    struct op *departure = send_to(b, A, patterned(8, 1), 8, 1);
    UNTIL(departure->state == ENDED && board->step, poll_node(b));
}

CASE(an_endpoint_outlives_the_thread_that_opened_it)
{
    ranks = 2;
    pid_t child = spawn(1, outlive_the_opening_thread);
    a = JOIN();
    hear(a, B, 8, 1);
    board->step = 1;
    REAP(child); /* it exits with its endpoint open */
}

struct habits {
    struct sigaction actions[NSIG];
    sigset_t blocked;
};

static struct habits observe(void)
{
    struct habits habits;
    memset(&habits, 0, sizeof habits);
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action;
        if (sigaction(number, NULL, &action)) continue;
        habits.actions[number].sa_handler = action.sa_handler;
        habits.actions[number].sa_flags = action.sa_flags;
    }
    OK(sigprocmask(SIG_BLOCK, NULL, &habits.blocked));
    return habits;
}

CASE(no_signal_action_changes_and_nothing_is_left_after_close)
{
    FILE *output = tmpfile();
    dup2(fileno(output), STDOUT_FILENO);
    struct habits before = observe();
    long descriptors = DESCRIPTORS();
    PAIR();
    transfer(a, B, b, A, LARGE, 1);
    struct habits during = observe();
    close_all();
    struct habits after = observe();
    OK(memcmp(&before, &during, sizeof before));
    OK(memcmp(&before, &after, sizeof before));
    DOZE_UNTIL(status_field("Threads") == 1);
    EQ(DESCRIPTORS(), descriptors);
    EQ(status_field("VmPin"), 0);
    COMPARE(SEGMENTS(), <=, 1); /* the process's liveness token */
    fflush(stdout);
    EQ(lseek(STDOUT_FILENO, 0, SEEK_END), 0);
}

static atomic_int ticks, ticks_elsewhere;

static void tick(int number)
{
    (void)number;
    ++*(gettid() == getpid() ? &ticks : &ticks_elsewhere);
}

static void work_under_a_timer(void)
{
    /* Without SA_RESTART, so that system calls fail with EINTR. */
    OK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = tick}, NULL));
    struct timeval interval = {.tv_usec = scaled(1000, 10000)};
    OK(setitimer(ITIMER_REAL, &(struct itimerval){interval, interval}, NULL));
    struct node *me = JOIN();
    for (size_t i = 0; i < scaled(100, 4); i++) all_to_all(me, i % 2 ? LARGE : 8);
    sigset_t alarm;
    sigemptyset(&alarm), sigaddset(&alarm, SIGALRM);
    OK(sigprocmask(SIG_BLOCK, &alarm, NULL)); /* now only a thread of the provider's could take it */
    progress_for(0.05);
    OK(sigprocmask(SIG_UNBLOCK, &alarm, NULL));
    barrier();
    CHECK(ticks > 0 && ticks_elsewhere == 0);
}

CASE(a_fast_timer_signal_disturbs_nothing)
{
    run_ranks(2, work_under_a_timer);
}
