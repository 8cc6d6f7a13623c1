/* Many threads, endpoints, processes and objects. */
#include "support/support.h"

#include <pthread.h>
#include <sched.h>
#include <sys/shm.h>

enum { THREADS = 4 };

static void in_threads(void *(*body)(void *))
{
    pthread_t threads[2 * THREADS];
    for (size_t i = 0; i < COUNT(threads); i++) OK(pthread_create(&threads[i], NULL, body, (void *)i));
    for (size_t i = 0; i < COUNT(threads); i++) OK(pthread_join(threads[i], NULL));
}

/* Any thread may read any thread's completion, so a context here is just an atomic flag. */
struct flag {
    struct fi_context2 context;
    atomic_bool raised;
};

static void poll_shared(struct node *node)
{
    struct fi_cq_tagged_entry entries[4];
    ssize_t count = fi_cq_read(node->cq, entries, COUNT(entries));
    if (count == -FI_EAGAIN) sched_yield();
    else COMPARE(count, >, 0);
    for (ssize_t i = 0; i < count; i++)
        CHECK(!atomic_exchange(&((struct flag *)entries[i].op_context)->raised, true));
}

#define POST_SHARED(call)                                             \
    ({                                                                \
        ssize_t result;                                               \
        UNTIL((result = (call)) != -FI_EAGAIN, poll_shared(node));    \
        OK(result);                                                   \
    })

static uint64_t totals[2];
static struct region total_regions[2];

static void *share_an_endpoint(void *argument)
{
    size_t number = (size_t)argument, side = number % 2, tag = number / 2;
    struct node *node = side ? b : a;
    struct region *total = &total_regions[!side];
    size_t sizes[] = {8, 8, 300, 5000, 8, 40000, 8, 150000};
    char *out = blank(150000), *in = blank(150000);
    for (size_t i = 0; i < scaled(1000, 24); i++) {
        size_t size = sizes[i % COUNT(sizes)];
        struct flag flags[3] = {0};
        uint64_t one = 1, old;
        fill(out, size, i * THREADS + tag);
        struct region r = register_region(node, out, size, FI_REMOTE_READ);
        POST_SHARED(fi_trecv(node->ep, in, size, NULL, !side, tag, 0, &flags[0]));
        POST_SHARED(fi_tsend(node->ep, out, size, NULL, !side, tag, &flags[1]));
        POST_SHARED(fi_fetch_atomic(node->ep, &one, 1, NULL, &old, NULL, !side, total->address,
                                    total->key, FI_UINT64, FI_SUM, &flags[2]));
        /* Meanwhile the address vector grows and shrinks. */
        char name[NAME_SIZE];
        memcpy(name, node->name, NAME_SIZE);
        fill(name + ID_AT, 8, number);
        OK(fi_av_remove(node->av, &(fi_addr_t){meet(node, name)}, 1, 0));
        /* Both are polled, since the threads of the other side may have finished. */
        for (int f = 0; f < 3; f++) UNTIL(flags[f].raised, (poll_shared(a), poll_shared(b)));
        VERIFY(in, size, i * THREADS + tag);
        OK(fi_close(&r.mr->fid));
    }
    return NULL;
}

static void share_two_endpoints(void)
{
    PAIR(.threading = FI_THREAD_SAFE, .counters = true);
    for (int i = 0; i < 2; i++) total_regions[i] = register_region(i ? b : a, &totals[i], 8, READ_WRITE);
    in_threads(share_an_endpoint);
    for (int i = 0; i < 2; i++) {
        EQ(totals[i], THREADS * scaled(1000, 24));
        EQ(fi_cntr_read((i ? b : a)->counters[RECEIVES]), totals[i]);
        OK(fi_close(&total_regions[i].mr->fid));
    }
}

CASE(threads_share_a_thread_safe_endpoint)
{
    share_two_endpoints();
}

HOST_CASE(threads_bound_to_one_core_all_finish)
{
    stay_on_this_core();
    share_two_endpoints();
}

static void *own_a_domain(void *argument)
{
    int me = (size_t)argument, count = 2 * THREADS;
    struct node *node = OPEN();
    publish(node, me);
    fi_addr_t next = meet_slot(node, (me + 1) % count), previous = meet_slot(node, (me + count - 1) % count);
    for (size_t i = 0; i < scaled(200, 6); i++) {
        size_t size = i % 5 ? 64 : 150000;
        char *out = patterned(size, i);
        struct op *departure = send_to(node, next, out, size, i);
        hear(node, previous, size, i);
        DONE(departure);
        free(out);
    }
    close_node(node);
    return NULL;
}

CASE(threads_with_a_domain_each_need_no_lock)
{
    in_threads(own_a_domain);
}

/* Every one of `count` nodes sends its number to each `stride`th of the `total` in their vector. */
static void reach_all(struct node **nodes, size_t count, size_t first, size_t total, size_t stride)
{
    for (size_t i = 0; i < count; i++) nodes[i]->manual = true;
    for (size_t distance = 0; distance < total; distance += stride) {
        struct op *arrivals[count];
        uint64_t got[count];
        for (size_t i = 0; i < count; i++) {
            uint64_t me = first + i;
            ssize_t result;
            arrivals[i] = receive(nodes[i], (me + total - distance) % total, &got[i], 8, 1);
            UNTIL((result = fi_tinject(nodes[i]->ep, &me, 8, (me + distance) % total, 1)) != -FI_EAGAIN,
                  poll_node(nodes[i]));
            OK(result);
        }
        for (size_t i = 0; i < count; i++) {
            UNTIL(arrivals[i]->state == ENDED, if (!poll_node(nodes[i])) sched_yield());
            DONE(arrivals[i]);
            EQ(got[i], (first + i + total - distance) % total);
        }
    }
}

CASE(a_thousand_endpoints_in_one_process_all_reach_each_other)
{
    size_t count = scaled(1024, 12);
    struct node *nodes[count];
    for (size_t i = 0; i < count; i++) {
        nodes[i] = OPEN(.beside = i ? nodes[0] : NULL);
        EQ(meet(nodes[0], nodes[i]->name), i);
    }
    reach_all(nodes, count, 0, count, 1);
    if (scaled(false, true)) return;
    struct shm_info shared;
    COMPARE(shmctl(0, SHM_INFO, (struct shmid_ds *)&shared), >=, 0);
    COMPARE(shared.shm_tot * getpagesize() / count / KiB, <=, 1024);
}

static char (*all_names)[NAME_SIZE];

static void hold_many_endpoints(void)
{
    enum { EACH = 512 };
    struct node *nodes[EACH];
    for (int i = 0; i < EACH; i++) {
        nodes[i] = OPEN(.beside = i ? nodes[0] : NULL);
        memcpy(all_names[rank * EACH + i], nodes[i]->name, NAME_SIZE);
    }
    barrier();
    EQ(fi_av_insert(nodes[0]->av, all_names, ranks * EACH, NULL, 0, NULL), ranks * EACH);
    reach_all(nodes, EACH, rank * EACH, ranks * EACH, 127);
    barrier();
}

HOST_CASE(four_thousand_endpoints_in_eight_processes_reach_each_other)
{
    /* The kernel's default of 4,096 segments leaves no room for the processes' own. */
    write_file("/proc/sys/kernel/shmmni", "8192");
    all_names = mmap(NULL, 4096 * NAME_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    run_ranks(8, hold_many_endpoints);
}

static void ring_then_all_pairs(void)
{
    struct node *me = JOIN();
    say(me, (rank + 1) % ranks, 100, 1 << 20);
    hear(me, (rank + ranks - 1) % ranks, 100, 1 << 20);
    all_to_all(me, 100);
    barrier();
}

HOST_CASE(more_than_256_processes_all_reach_each_other)
{
    run_ranks(257, ring_then_all_pairs);
}

HOST_CASE(more_than_512_processes_all_reach_each_other)
{
    run_ranks(520, ring_then_all_pairs);
}

HOST_CASE(no_table_limits_regions_or_counters)
{
    enum { REGIONS = 100 * 1000, MANY = 1000 };
    static struct region regions[REGIONS];
    static uint64_t words[REGIONS];
    struct fid_cntr *counters[MANY];
    PAIR();
    for (int i = 0; i < REGIONS; i++) words[i] = i, regions[i] = register_region(b, &words[i], 8, READ_WRITE);
    for (int i = 0; i < MANY; i++) {
        OK(fi_cntr_open(b->domain, &(struct fi_cntr_attr){0}, &counters[i], NULL));
        OK(fi_cntr_add(counters[i], i));
    }
    for (uint64_t i = 0, got; i < REGIONS; i++) {
        DONE(START(fi_read(a->ep, &got, 8, NULL, B, regions[i].address, regions[i].key, op)));
        EQ(got, i);
        OK(fi_close(&regions[i].mr->fid));
    }
    for (int i = 0; i < MANY; i++) {
        EQ(fi_cntr_read(counters[i]), i);
        OK(fi_close(&counters[i]->fid));
    }
}
