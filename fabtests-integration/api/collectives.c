/* Address vector sets and collectives, as fi_av_set(3) and fi_collective(3) describe them. */
#include "support/support.h"

#include <math.h>
#include <rdma/fi_collective.h>

/* This process's part in a case. Every rank knows every other by its number. */
static struct node *me;
static struct fid_eq *eq;

static void open_member(struct spec spec)
{
    spec.more_caps = FI_COLLECTIVE, spec.disabled = true;
    me = open_node(spec);
    struct fid_fabric *fabric = (spec.beside ?: me)->fabric;
    OK(fi_eq_open(fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_UNSPEC}, &eq, NULL));
    OK(fi_ep_bind(me->ep, &eq->fid, 0));
    OK(fi_enable(me->ep));
    OK(fi_getname(&me->ep->fid, me->name, &(size_t){NAME_SIZE}));
    me->manual = false;
    publish(me, rank);
    for (int i = 0; i < ranks; i++) EQ(meet_slot(me, i), i);
}

static void close_member(void)
{
    OK(fi_close(&me->ep->fid));
    me->ep = NULL;
    OK(fi_close(&eq->fid));
    close_node(me);
}

static struct fid_av_set *range(fi_addr_t start, fi_addr_t end, uint64_t stride)
{
    struct fi_av_set_attr attr = {.start_addr = start, .end_addr = end, .stride = stride};
    struct fid_av_set *set;
    OK(fi_av_set(me->av, &attr, &set, NULL));
    return set;
}
#define EMPTY_SET() range(FI_ADDR_NOTAVAIL, FI_ADDR_NOTAVAIL, 0)

static struct fid_mc *start_join(struct fid_av_set *set)
{
    struct fid_mc *mc;
    fi_addr_t address;
    OK(fi_av_set_addr(set, &address));
    OK(fi_join_collective(me->ep, address, set, 0, &mc, &eq));
    OK(fi_close(&set->fid));
    return mc;
}

/* Joins and closes the set. Nothing but the event queue is polled. */
static struct fid_mc *join_set(struct fid_av_set *set)
{
    struct fid_mc *mc = start_join(set);
    struct fi_eq_entry entry;
    uint32_t kind;
    EQ(fi_eq_sread(eq, &kind, &entry, sizeof entry, 90000, 0), sizeof entry);
    EQ(kind, FI_JOIN_COMPLETE);
    CHECK(entry.fid == &mc->fid && entry.context == &eq);
    return mc;
}
#define JOIN_ALL() join_set(range(0, ranks - 1, 1))

static uint64_t given(int from, size_t at)
{
    return (from + 1) * 0x9e3779b97f4a7c15 * (2 * at + 1);
}

static uint64_t sum(size_t at)
{
    uint64_t total = 0;
    for (int from = 0; from < ranks; from++) total += given(from, at);
    return total;
}

struct call {
    enum fi_collective_op kind;
    size_t count;
    int root;
    uint64_t *in, *out;
    struct op *op;
};

static size_t result_count(struct call *call)
{
    bool at_root = call->kind == FI_REDUCE || call->kind == FI_GATHER;
    bool from_all = call->kind == FI_ALLTOALL || call->kind == FI_ALLGATHER || call->kind == FI_GATHER;
    if (call->kind == FI_BARRIER || (at_root && rank != call->root)) return 0;
    return call->count * (from_all ? ranks : 1);
}

static uint64_t expected(struct call *call, size_t at)
{
    size_t n = call->count;
    switch (call->kind) {
    case FI_BROADCAST: return given(call->root, at);
    case FI_SCATTER: return given(call->root, rank * n + at);
    case FI_ALLGATHER:
    case FI_GATHER: return given(at / n, at % n);
    case FI_ALLTOALL: return given(at / n, rank * n + at % n);
    case FI_REDUCE_SCATTER: return sum(rank * n + at);
    default: return sum(at);
    }
}

/* Buffers that the call has no use for are null. */
static ssize_t post(struct call *call, fi_addr_t to, struct op *op)
{
    size_t n = call->count;
    int root = call->root;
    void *in = n ? call->in : NULL, *out = result_count(call) ? call->out : NULL;
    struct fid_ep *ep = me->ep;
    switch (call->kind) {
    case FI_BARRIER: return fi_barrier(ep, to, op);
    case FI_BROADCAST: return fi_broadcast(ep, out, n, NULL, to, root, FI_UINT64, 0, op);
    case FI_ALLTOALL: return fi_alltoall(ep, in, n, NULL, out, NULL, to, FI_UINT64, 0, op);
    case FI_ALLREDUCE: return fi_allreduce(ep, in, n, NULL, out, NULL, to, FI_UINT64, FI_SUM, 0, op);
    case FI_ALLGATHER: return fi_allgather(ep, in, n, NULL, out, NULL, to, FI_UINT64, 0, op);
    case FI_REDUCE_SCATTER:
        return fi_reduce_scatter(ep, in, n, NULL, out, NULL, to, FI_UINT64, FI_SUM, 0, op);
    case FI_REDUCE: return fi_reduce(ep, in, n, NULL, out, NULL, to, root, FI_UINT64, FI_SUM, 0, op);
    case FI_SCATTER:
        return fi_scatter(ep, rank == root ? in : NULL, n, NULL, out, NULL, to, root, FI_UINT64, 0, op);
    default: return fi_gather(ep, in, n, NULL, out, NULL, to, root, FI_UINT64, 0, op);
    }
}

static struct call begin(fi_addr_t to, enum fi_collective_op kind, size_t count, int root, bool in_place)
{
    size_t most = count * ranks;
    struct call call = {.kind = kind, .count = count, .root = root, .in = (void *)blank(8 * most)};
    for (size_t at = 0; at < most; at++) call.in[at] = given(rank, at);
    in_place |= kind == FI_BROADCAST && rank == root;
    call.out = in_place ? call.in : (void *)blank(8 * result_count(&call));
    call.op = START(post(&call, to, op));
    return call;
}

static void end(struct call call)
{
    EQ(DONE(call.op).flags, FI_COLLECTIVE);
    size_t count = result_count(&call);
    for (size_t at = 0; at < count; at++)
        if (call.out[at] != expected(&call, at))
            FAIL("collective %d of %zu at %d ranks is wrong at %zu", call.kind, call.count, ranks, at);
    if (call.out != call.in) {
        UNTOUCHED(call.out + count, BLANK_MARGIN);
        for (size_t at = 0; at < call.count * ranks; at++) EQ(call.in[at], given(rank, at));
        free(call.out);
    }
    free(call.in);
}

#define EACH_KIND(kind) for (int kind = FI_BARRIER; kind <= FI_GATHER; kind++)

static void everything(void)
{
    open_member((struct spec){0});
    struct fid_mc *mc = JOIN_ALL();
    size_t counts[] = {0, 1, 5, 33, 2049, scaled(40001, 9001)};
    for (size_t i = 0; i < COUNT(counts); i++)
        EACH_KIND(kind) {
            end(begin(fi_mc_addr(mc), kind, counts[i], (i + kind) % ranks, false));
            end(begin(fi_mc_addr(mc), kind, counts[i], (i + kind + 1) % ranks, true));
        }
    NO_STRAYS(me);
    OK(fi_close(&mc->fid));
    close_member();
}

CASE(every_collective_is_right_at_every_length_and_group_size)
{
    int sizes[] = {1, 2, 3, 4, 7, 13};
    for (size_t i = 0; i < scaled(COUNT(sizes), 3); i++) run_ranks(sizes[i], everything);
}

static void many_at_once(void)
{
    open_member((struct spec){0});
    struct fid_mc *first = JOIN_ALL(), *second = JOIN_ALL();
    struct fid_av_set *set = range(0, ranks - 1, 1);
    fi_addr_t groups[] = {fi_mc_addr(first), fi_mc_addr(second), 0};
    OK(fi_av_set_addr(set, &groups[2]));
    struct op *bystander = receive(me, ANY, NULL, 0, 0);
    struct call calls[COUNT(groups)][FI_GATHER + 1];
    /* Each rank takes the groups in an order of its own. */
    for (size_t i = 0; i < COUNT(groups); i++) {
        size_t group = (i + rank) % COUNT(groups);
        EACH_KIND(kind) calls[group][kind] = begin(groups[group], kind, 1 + group * 1500, group, false);
    }
    OK(fi_close(&second->fid));
    EACH_KIND(kind)
        for (size_t i = 0; i < COUNT(groups); i++) end(calls[i][FI_GATHER - kind]);
    OK(fi_cancel(&me->ep->fid, bystander));
    FAILS(bystander, FI_ECANCELED);
    OK(fi_close(&first->fid));
    OK(fi_close(&set->fid));
    close_member();
}

CASE(groups_with_the_same_members_and_their_operations_do_not_mix)
{
    run_ranks(5, many_at_once);
}

static void late_for_a_barrier(void)
{
    open_member((struct spec){0});
    struct fid_mc *mc = JOIN_ALL();
    for (int late = 0; late < ranks; late++) {
        if (rank == late) SETTLE(), board->step++;
        DONE(START(fi_barrier2(me->ep, fi_mc_addr(mc), FI_COMPLETION, op)));
        COMPARE(board->step, >, late);
    }
    OK(fi_close(&mc->fid));
    close_member();
}

CASE(a_barrier_waits_for_every_member)
{
    run_ranks(5, late_for_a_barrier);
}

static void build_a_set(void)
{
    open_member((struct spec){0});
    struct fid_av_set *set = range(1, 100, 2), *all, *few = EMPTY_SET();
    OK(fi_av_set(me->av, &(struct fi_av_set_attr){.flags = FI_UNIVERSE}, &all, NULL));
    OK(fi_av_set_union(set, all)); /* 1 3 5 0 2 4 */
    OK(fi_av_set_union(set, set));
    OK(fi_av_set_insert(few, 3));
    OK(fi_av_set_diff(set, few)); /* 1 5 0 2 4 */
    OK(fi_av_set_remove(all, 2));
    OK(fi_av_set_intersect(set, all)); /* 1 5 0 4 */
    OK(fi_av_set_remove(set, 1));
    OK(fi_av_set_insert(set, 1)); /* 5 0 4 1 */
    EQ(fi_av_set_insert(set, 1), -FI_EINVAL);
    EQ(fi_av_set_insert(set, ranks), -FI_EINVAL);
    EQ(fi_av_set_remove(set, 3), -FI_EINVAL);
    struct fid_mc *mc = join_set(set);
    int32_t mine = rank, order[4] = {0};
    struct op *op = ATTEMPT(
        fi_gather(me->ep, &mine, 1, NULL, order, NULL, fi_mc_addr(mc), 4, FI_INT32, 0, op));
    FAILS(op, rank == 2 || rank == 3 ? FI_EINVAL : 0);
    CHECK(rank != 4 || !memcmp(order, (int32_t[]){5, 0, 4, 1}, sizeof order));
    OK(fi_close(&mc->fid));
    OK(fi_close(&all->fid));
    OK(fi_close(&few->fid));
    close_member();
}

CASE(set_operations_decide_the_members_and_their_order)
{
    run_ranks(6, build_a_set);
}

static void reduce_reals(void)
{
    open_member((struct spec){0});
    struct fid_mc *mc = JOIN_ALL();
    enum { MOST = 3000 };
    static double mine[MOST], ours[MOST], first[MOST];
    /* Sums that depend on their order, and minima that depend on the sides of their operands. */
    for (int i = 0; i < MOST; i++) mine[i] = i % 7 == rank ? NAN : 0.1 * given(rank, i) / (rank + 1);
    mine[7] = rank % 2 ? 0.0 : -0.0;
    for (int i = 0; i < 4; i++) {
        size_t count = i / 2 ? MOST : 50;
        DONE(START(fi_allreduce(me->ep, mine, count, NULL, ours, NULL, fi_mc_addr(mc), FI_DOUBLE,
                                i % 2 ? FI_MIN : FI_SUM, 0, op)));
        memcpy(first, ours, sizeof ours);
        DONE(START(fi_broadcast(me->ep, first, count, NULL, fi_mc_addr(mc), 0, FI_DOUBLE, 0, op)));
        OK(memcmp(first, ours, sizeof ours));
    }
    int8_t value = 2 - rank, least;
    struct op *op = START(fi_allreduce(me->ep, &value, 1, NULL, &least, NULL, fi_mc_addr(mc),
                                       FI_INT8, FI_MIN, FI_INJECT, op));
    value = -100;
    DONE(op);
    EQ(least, 3 - ranks);
    OK(fi_close(&mc->fid));
    close_member();
}

CASE(every_member_gets_the_same_bits_from_a_reduction)
{
    run_ranks(6, reduce_reals);
}

static void go_by_socket(void)
{
    struct node sockets = {0};
    struct fi_info *hints = hints_for((struct spec){.more_caps = FI_COLLECTIVE});
    hints->addr_format = FI_SOCKADDR_IN;
    OK(fi_getinfo(FI_VERSION(1, 21), "127.0.0.1", NULL, FI_SOURCE, hints, &sockets.info));
    OK(fi_fabric(sockets.info->fabric_attr, &sockets.fabric, NULL));
    OK(fi_domain(sockets.fabric, sockets.info, &sockets.domain, NULL));
    OK(fi_av_open(sockets.domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &sockets.av, NULL));
    open_member((struct spec){.beside = &sockets});
    struct fid_mc *mc = JOIN_ALL();
    end(begin(fi_mc_addr(mc), FI_ALLTOALL, 100, 0, false));
    OK(fi_close(&mc->fid));
    close_member();
}

HOST_CASE(members_may_be_known_by_socket_address)
{
    run_ranks(3, go_by_socket);
}

static void survive(void)
{
    open_member((struct spec){0});
    struct fid_mc *mc = JOIN_ALL();
    barrier();
    if (rank == 2) _exit(0);
    struct call calls[FI_GATHER + 1];
    EACH_KIND(kind) calls[kind] = begin(fi_mc_addr(mc), kind, 3000, 0, false);
    EACH_KIND(kind) {
        int error = OUTCOME(calls[kind].op).err;
        bool has_root = kind == FI_BROADCAST || kind >= FI_REDUCE;
        bool may_succeed = has_root && (rank != 0 || kind == FI_BROADCAST || kind == FI_SCATTER);
        CHECK(PEER_IS_GONE(error) || (!error && may_succeed));
    }
    OK(fi_close(&mc->fid));

    mc = start_join(range(0, ranks - 1, 1));
    struct fi_eq_err_entry failure = {0};
    EQ(fi_eq_sread(eq, &(uint32_t){0}, &failure, sizeof failure, 90000, 0), -FI_EAVAIL);
    COMPARE(fi_eq_readerr(eq, &failure, 0), >, 0);
    CHECK(PEER_IS_GONE(failure.err) && failure.fid == &mc->fid && failure.context == &eq);
    OK(fi_close(&mc->fid));

    struct fid_av_set *survivors = range(0, ranks - 1, 1);
    OK(fi_av_set_remove(survivors, 2));
    mc = join_set(survivors);
    DONE(START(fi_barrier(me->ep, fi_mc_addr(mc), op)));
    OK(fi_close(&mc->fid));
    close_member();
}

HOST_CASE(a_dead_member_gives_errors_and_the_rest_can_regroup)
{
    run_ranks(5, survive);
}

static int query(enum fi_collective_op kind, enum fi_op op, enum fi_datatype datatype)
{
    struct fi_collective_attr attr = {.op = op, .datatype = datatype};
    int error = fi_query_collective(me->domain, kind, &attr, 0);
    if (!error) COMPARE(attr.max_members, >=, 1 << 20);
    if (!error && datatype == FI_DOUBLE) CHECK(attr.datatype_attr.size == 8 && attr.datatype_attr.count);
    return error;
}

CASE(queries_say_what_can_be_done)
{
    ranks = 1;
    open_member((struct spec){0});
    OK(query(FI_BARRIER, FI_NOOP, FI_VOID));
    for (int kind = FI_BROADCAST; kind <= FI_GATHER; kind++) {
        bool reduces = kind == FI_ALLREDUCE || kind == FI_REDUCE_SCATTER || kind == FI_REDUCE;
        EQ(query(kind, FI_NOOP, FI_DOUBLE), reduces ? -FI_EOPNOTSUPP : 0);
        EQ(query(kind, FI_SUM, FI_VOID), -FI_EOPNOTSUPP);
        if (!reduces) continue;
        for (int op = FI_MIN; op <= FI_BXOR; op++) OK(query(kind, op, FI_UINT16));
        OK(query(kind, FI_PROD, FI_DOUBLE));
        EQ(query(kind, FI_BOR, FI_DOUBLE), -FI_EOPNOTSUPP);
        EQ(query(kind, FI_CSWAP, FI_INT32), -FI_EOPNOTSUPP);
    }
    EQ(query(FI_GATHER + 1, FI_SUM, FI_INT32), -FI_EOPNOTSUPP);
    close_member();
}

CASE(bad_arguments_are_refused_and_completions_follow_the_binding)
{
    ranks = 1;
    open_member((struct spec){.selective = true, .counters = true});
    struct fid_av_set *set;
    EQ(fi_av_set(me->av, NULL, &set, NULL), -FI_EINVAL);
    EQ(fi_av_set(me->av, &(struct fi_av_set_attr){.start_addr = 2, .end_addr = 1, .stride = 1}, &set, NULL),
       -FI_EINVAL);
    struct fid_mc *mc = JOIN_ALL(), *closed = JOIN_ALL();
    EQ(fi_join_collective(me->ep, FI_ADDR_NOTAVAIL, NULL, 0, &closed, NULL), -FI_EINVAL);
    fi_addr_t group = fi_mc_addr(mc), stale = fi_mc_addr(closed);
    OK(fi_close(&closed->fid));
    EQ(fi_barrier(me->ep, stale, NULL), -FI_EINVAL);
    EQ(fi_barrier(me->ep, 0, NULL), -FI_EINVAL);
    int64_t in = 7, out = 0;
#define REDUCE(in, count, root, kind, flags, context) \
    fi_reduce(me->ep, in, count, NULL, &out, NULL, group, root, FI_INT64, kind, flags, context)
    EQ(REDUCE(NULL, 1, 0, FI_SUM, 0, NULL), -FI_EINVAL);
    EQ(REDUCE(&in, 1, 1, FI_SUM, 0, NULL), -FI_EINVAL);
    EQ(REDUCE(&in, SIZE_MAX / 4, 0, FI_SUM, 0, NULL), -FI_EMSGSIZE);
    EQ(REDUCE(&in, 1, 0, FI_CSWAP, 0, NULL), -FI_EOPNOTSUPP);
    EQ(REDUCE(&in, 1, 0, FI_SUM, FI_FENCE, NULL), -FI_EBADFLAGS);
    OK(REDUCE(&in, 1, 0, FI_SUM, 0, NULL));
    DONE(START(REDUCE(&in, 1, 0, FI_SUM, FI_COMPLETION, op)));
    EQ(out, 7);
    NO_STRAYS(me);
    EQ(fi_cntr_read(me->counters[SENDS]), 2);
    OK(fi_close(&mc->fid));

    struct node *deaf = OPEN(.more_caps = FI_COLLECTIVE, .beside = me);
    set = range(0, 0, 1);
    EQ(fi_join_collective(deaf->ep, FI_ADDR_NOTAVAIL, set, 0, &mc, NULL), -FI_ENOEQ);
    close_node(deaf);

    struct node *sharer = OPEN(.beside = me, .disabled = true);
    struct fid_ep *receives;
    OK(fi_srx_context(me->domain, me->info->rx_attr, &receives, NULL));
    OK(fi_ep_bind(sharer->ep, &receives->fid, 0));
    EQ(fi_join_collective(sharer->ep, FI_ADDR_NOTAVAIL, set, 0, &mc, NULL), -FI_EOPBADSTATE);
    OK(fi_enable(sharer->ep));
    EQ(fi_join_collective(sharer->ep, FI_ADDR_NOTAVAIL, set, 0, &mc, NULL), -FI_EOPNOTSUPP);
    close_node(sharer);
    OK(fi_close(&receives->fid));
    OK(fi_close(&set->fid));
    close_member();
}
