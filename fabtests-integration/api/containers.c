/* Ranks that are confined, or that differ from each other. */
#include "support/support.h"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stddef.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/shm.h>
#include <sys/syscall.h>

/* Small and large messages, writes and reads between all ranks. Returns the statistics. */
static const char *exercise(struct node *me)
{
    all_to_all(me, 8);
    all_to_all(me, 8 * MiB);
    /* Ranks are forks of one process, so this holds different bytes at one address in each. */
    static char window[2 * MiB], back[MiB];
    fill(window, MiB, rank);
    struct region r = register_region(me, window, sizeof window, READ_WRITE);
    board->values[rank] = r.key;
    barrier();
    int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    DONE(START(fi_read(me->ep, back, MiB, NULL, next, r.address, board->values[next], op)));
    VERIFY(back, MiB, next);
    DONE(START(fi_write(me->ep, window, MiB, NULL, next, r.address + MiB, board->values[next], op)));
    /* A sender that does not poll invites the receiver to copy from its memory. */
    struct op *departure = send_to(me, next, window, MiB, rank);
    if (rank % 2) usleep(100 * 1000);
    hear(me, previous, MiB, previous);
    DONE(departure);
    barrier();
    VERIFY(window + MiB, MiB, previous);
    OK(fi_close(&r.mr->fid));
    const char *statistics = close_for_statistics(me);
    COMPARE(statistic(statistics, "shm_sent"), >, 0);
    return statistics;
}

static struct node *join_with_statistics(void)
{
    SET("STATS", "1");
    return JOIN(.op_flags = FI_DELIVERY_COMPLETE);
}

/* As a container's default policy does. */
static void deny_cma(void)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
    };
    OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    OK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){COUNT(rules), rules}));
    CHECK(syscall(SYS_process_vm_readv, getpid(), NULL, 0, NULL, 0, 0) < 0 && errno == EPERM);
}

static void denied_from_the_start(void)
{
    if (rank == 0) deny_cma();
    long copies = statistic(exercise(join_with_statistics()), "cma_copies");
    if (rank == 0) EQ(copies, 0);
}

HOST_CASE(large_messages_arrive_with_cma_denied)
{
    run_ranks(2, denied_from_the_start);
}

static void denied_later(void)
{
    struct node *me = join_with_statistics();
    all_to_all(me, 8);
    /* Only CMA can finish this one: the sender does not poll until it has arrived. */
    if (rank == 0) {
        hear(me, 1, 8 * MiB, 1);
        deny_cma();
        board->step = 1;
    } else {
        struct op *departure = send_to(me, 0, patterned(8 * MiB, 1), 8 * MiB, 1);
        DOZE_UNTIL(board->step == 1);
        DONE(departure);
    }
    long copies = statistic(exercise(me), "cma_copies");
    if (rank == 0) COMPARE(copies, >, 0);
}

HOST_CASE(large_messages_arrive_when_cma_is_denied_mid_run)
{
    run_ranks(2, denied_later);
}

static void as_process_one(void)
{
    enter_namespaces(CLONE_NEWPID);
    exercise(join_with_statistics());
}

HOST_CASE(ranks_that_are_all_process_one_get_each_others_bytes)
{
    run_ranks(3, as_process_one);
}

static void in_a_container(void)
{
    /* Each rank sees itself under another uid, and has another host name. */
    char map[32];
    snprintf(map, sizeof map, "%d %d 1", 1000 * rank, getuid());
    enter_namespaces(CLONE_NEWUSER | CLONE_NEWUTS | CLONE_NEWNET | CLONE_NEWNS);
    write_file("/proc/self/uid_map", map);
    OK(sethostname(map, 1));
    exercise(join_with_statistics());
}

HOST_CASE(ranks_with_their_own_user_namespace_and_host_name_share_memory)
{
    run_ranks(3, in_a_container);
}

/* Returns what was logged, which has to name the two processes and the cause. */
static const char *check_no_path(struct node *me, int to, const char *cause)
{
    board->values[rank] = getpid();
    barrier();
    start_capture();
    FAILS(send_to(me, to, "x", 1, 1), FI_EHOSTUNREACH);
    const char *said = end_capture();
    MENTIONS(said, "rsmlx error");
    MENTIONS(said, cause);
    for (int i = 0; i < 2; i++) {
        char process[32];
        snprintf(process, sizeof process, "process %llu on ", board->values[i ? to : rank]);
        MENTIONS(said, process);
    }
    return said;
}

static void without_shared_ipc(void)
{
    SET("TRANSPORTS", "shm");
    enter_namespaces(CLONE_NEWIPC); /* so both segments have the same number */
    struct node *me = JOIN();
    check_no_path(me, !rank, "in another IPC namespace");
    barrier();
    FAILS(receive_with(me, new_op(), NULL, 0, 1, FI_PEEK), FI_ENOMSG);
}

HOST_CASE(ranks_with_no_path_between_them_are_told_so)
{
    run_ranks(2, without_shared_ipc);
}

static void on_a_host_of_its_own(void)
{
    static const char *names[] = {"compute-rack12-node0001", "compute-rack13-node0002"};
    SET("TRANSPORTS", "shm");
    enter_namespaces(CLONE_NEWIPC | CLONE_NEWUTS);
    OK(sethostname(names[rank], strlen(names[rank])));
    const char *said = check_no_path(JOIN(), !rank, "no adapter");
    MENTIONS(said, names[0]);
    MENTIONS(said, names[1]);
}

HOST_CASE(hosts_with_no_adapter_are_both_named)
{
    run_ranks(2, on_a_host_of_its_own);
}

static void fill_dev_shm(void)
{
    int file = open("/dev/shm/ballast", O_WRONLY | O_CREAT | O_APPEND, 0600);
    while (write(file, board, 4096) > 0) continue;
    EQ(errno, ENOSPC);
}

static void beside_a_full_dev_shm(void)
{
    struct node *me = JOIN();
    all_to_all(me, 8);
    fill_dev_shm();
    all_to_all(me, 100 * KiB);
    barrier();
}

HOST_CASE(a_tiny_or_full_dev_shm_changes_nothing)
{
    enter_namespaces(CLONE_NEWNS);
    OK(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL));
    OK(mount("small", "/dev/shm", "tmpfs", 0, "size=1m"));
    run_ranks(64, beside_a_full_dev_shm); /* fills up mid-run */
    run_ranks(4, beside_a_full_dev_shm);  /* is full from the start */
}

enum { SOMEBODY = 60001, SOMEBODY_ELSE };

static void as_somebody(void)
{
    become_user(SOMEBODY);
    exercise(join_with_statistics());
}

HOST_CASE(an_ordinary_user_needs_no_privilege)
{
    run_ranks(3, as_somebody);
}

static void as_different_users(void)
{
    SET("TRANSPORTS", "shm");
    if (rank < 2) become_user(SOMEBODY + rank);
    struct node *me = JOIN();
    /* Root could attach anything, and must still not take another user's memory for a peer's. */
    check_no_path(me, (rank + 1) % ranks, "another user");
    int others = 0;
    struct shmid_ds segment;
    for (int i = shmctl(0, SHM_INFO, &segment); rank < 2 && i >= 0; i--) {
        int id = shmctl(i, SHM_STAT_ANY, &segment);
        if (id < 0 || segment.shm_perm.cuid == getuid()) continue;
        CHECK(shmat(id, NULL, SHM_RDONLY) == (void *)-1 && errno == EACCES);
        others++;
    }
    if (rank < 2) COMPARE(others, >=, 2);
    barrier();
}

HOST_CASE(another_user_cannot_attach_a_segment)
{
    run_ranks(3, as_different_users);
}

/* Ranks 0 and 1 have talked before, and rank 2 is new to both. */
static void changing_user_midway(void)
{
    SET("TRANSPORTS", "shm");
    struct node *me = JOIN();
    if (rank < 2) say(me, !rank, 8, 1), hear(me, !rank, 8, 1);
    barrier();
    become_user(SOMEBODY);
    if (rank < 2) {
        char *in = blank(LARGE);
        struct op *arrival = receive(me, !rank, in, LARGE, 2);
        progress_for(2); /* long enough to ask whether the peer lives */
        say(me, !rank, LARGE, 2);
        DONE(arrival);
        VERIFY(in, LARGE, 2);
    }
    check_no_path(me, rank < 2 ? 2 : 0, "changed its user");
    barrier();
}

HOST_CASE(after_setuid_attached_peers_go_on_and_new_ones_are_refused_by_that_name)
{
    run_ranks(3, changing_user_midway);
}

static void with_settings_of_its_own(void)
{
    if (rank == 0) SET("CMA", "no");
    if (rank == 1) SET("UNEXPECTED_LIMIT", "0");
    if (rank == 2) SET("TRANSPORTS", "shm");
    if (rank == 3) stay_on_this_core();
    struct node *me = join_with_statistics();
    EACH_SIZE(size) all_to_all(me, size);
    exercise(me);
}

HOST_CASE(ranks_with_different_settings_understand_each_other)
{
    run_ranks(4, with_settings_of_its_own);
}

static void start_late(void)
{
    usleep(random_below(200 * 1000));
    struct node *me = OPEN();
    publish(me, rank);
    /* Each sends as soon as it has an address, whether or not its peer has inserted anything. */
    int group = rank / 4 * 4;
    struct op *departures[4];
    for (int i = 0; i < 4; i++) departures[i] = send_to(me, meet_slot(me, group + i), patterned(64, rank), 64, rank);
    for (int i = 0; i < 4; i++) hear(me, i, 64, group + i);
    for (int i = 0; i < 4; i++) DONE(departures[i]);
}

HOST_CASE(two_hundred_jobs_start_raggedly_without_a_hang)
{
    for (int batch = 0; batch < 5; batch++) {
        OK(setenv("RSMLX_TEST_SEED", (char[]){'1' + batch, 0}, 1));
        run_ranks(40 * 4, start_late);
    }
}
