/* 8 B latency between two InfiniBand hosts, at the libfabric API and with nothing but verbs.
 *
 * MPI only starts the ranks and carries their addresses. The three ways take turns, in samples of a
 * few milliseconds. Rank 0 reports the median of each, and that of the API's excess over the faster
 * bare way in the same turn.
 */
#include "fabric_ranks.h"

#include <infiniband/verbs.h>

enum { TURNS = 301, TRIPS = 1000, RECEIVES = 64, REPOST = 32, SLOT = 64, GRH = 40, QKEY = 1 };

#define MADE(call)                                          \
    ({                                                      \
        __auto_type made_ = (call);                         \
        REQUIRE(made_, "%s: %s", #call, strerror(errno));   \
        made_;                                              \
    })
#define DONE(call) REQUIRE(!(call), "%s failed", #call)

struct bare {
    struct ibv_qp *qp;
    struct ibv_cq *cq;
    struct ibv_mr *mr;
    struct ibv_send_wr send;
    size_t offset;
    unsigned long sends, receives;
};

/* Posts the next buffers as one chain. */
static void post_receives(struct bare *bare, unsigned long first)
{
    struct ibv_sge spans[REPOST];
    struct ibv_recv_wr chain[REPOST], *refused;
    for (int i = 0; i < REPOST; i++) {
        uintptr_t slot = (uintptr_t)bare->mr->addr + (first + i) % RECEIVES * SLOT;
        spans[i] = (struct ibv_sge){slot, SLOT, bare->mr->lkey};
        chain[i] = (struct ibv_recv_wr){slot, i + 1 < REPOST ? &chain[i + 1] : NULL, &spans[i], 1};
    }
    DONE(ibv_post_recv(bare->qp, chain, &refused));
}

static struct bare open_bare(struct ibv_pd *pd, enum ibv_qp_type type)
{
    bool ud = type == IBV_QPT_UD;
    struct bare bare = {.cq = MADE(ibv_create_cq(pd->context, 256, NULL, NULL, 0)), .offset = ud ? GRH : 0};
    struct ibv_qp_init_attr init = {
        .send_cq = bare.cq, .recv_cq = bare.cq, .cap = {128, RECEIVES, 1, 1, 64}, .qp_type = type};
    bare.qp = MADE(ibv_create_qp(pd, &init));
    bare.mr = MADE(ibv_reg_mr(pd, resident(RECEIVES * SLOT), RECEIVES * SLOT, IBV_ACCESS_LOCAL_WRITE));
    struct ibv_port_attr port;
    DONE(ibv_query_port(pd->context, 1, &port));
    unsigned ours[] = {port.lid, bare.qp->qp_num}, theirs[2];
    MPI_Sendrecv(ours, 2, MPI_UNSIGNED, peer, 0, theirs, 2, MPI_UNSIGNED, peer, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);

    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY, .path_mtu = port.active_mtu,
        .dest_qp_num = theirs[1], .ah_attr = {.dlid = theirs[0], .port_num = 1},
        .timeout = 14, .retry_cnt = 6, .rnr_retry = 7, .min_rnr_timer = 1};
    const int masks[2][3] = {
        {IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
         IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
             IBV_QP_MIN_RNR_TIMER,
         IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY},
        {IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN}};
    for (int step = 0; step < 3; step++, attr.qp_state++)
        DONE(ibv_modify_qp(bare.qp, &attr, IBV_QP_STATE | masks[ud][step]));
    for (int first = 0; first < RECEIVES; first += REPOST)
        post_receives(&bare, first);

    bare.send = (struct ibv_send_wr){.num_sge = 1, .opcode = IBV_WR_SEND};
    if (ud) {
        bare.send.wr.ud.ah = MADE(ibv_create_ah(pd, &attr.ah_attr));
        bare.send.wr.ud.remote_qpn = theirs[1];
        bare.send.wr.ud.remote_qkey = QKEY;
    }
    return bare;
}

static void send_word(struct bare *bare, uint64_t word)
{
    struct ibv_send_wr *refused;
    bare->send.sg_list = &(struct ibv_sge){(uintptr_t)&word, sizeof word, 0};
    bare->send.send_flags = IBV_SEND_INLINE | (++bare->sends % 32 ? 0 : IBV_SEND_SIGNALED);
    DONE(ibv_post_send(bare->qp, &bare->send, &refused));
}

static uint64_t receive_word(struct bare *bare)
{
    struct ibv_wc done;
    do {
        while (ibv_poll_cq(bare->cq, 1, &done) == 0) {}
        REQUIRE(done.status == IBV_WC_SUCCESS, "%s", ibv_wc_status_str(done.status));
    } while (done.opcode != IBV_WC_RECV);
    uint64_t word = *(uint64_t *)(done.wr_id + bare->offset);
    if (++bare->receives % REPOST == 0)
        post_receives(bare, bare->receives - REPOST);
    return word;
}

static double bare_ping_pong(struct bare *bare)
{
    double start = now();
    for (uint64_t trip = 1; trip <= TRIPS; trip++) {
        if (rank == 0)
            send_word(bare, trip);
        REQUIRE(receive_word(bare) == trip, "a round trip carried the wrong word");
        if (rank == 1)
            send_word(bare, trip);
    }
    return (now() - start) / (2 * TRIPS);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    peer = 1 - rank;
    pin(rank, 1);

    struct ibv_device *device = MADE(*MADE(ibv_get_device_list(NULL)));
    struct ibv_pd *pd = MADE(ibv_alloc_pd(MADE(ibv_open_device(device))));
    struct bare ud = open_bare(pd, IBV_QPT_UD), rc = open_bare(pd, IBV_QPT_RC);
    struct domain domain = open_domain(FI_THREAD_DOMAIN, 0);
    struct endpoint *self = open_endpoints(&domain, 1);
    fi_addr_t other = meet(self);

    static double samples[4][TURNS];
    for (int turn = 0; turn < TURNS; turn++) {
        double by_ud = samples[0][turn] = bare_ping_pong(&ud);
        double by_rc = samples[1][turn] = bare_ping_pong(&rc);
        samples[2][turn] = ping_pong(self, other, rank == 0, TRIPS);
        samples[3][turn] = samples[2][turn] - (by_ud < by_rc ? by_ud : by_rc);
        sent += TRIPS;
    }
    const char *names[] = {"bare-ud", "bare-rc", "api", "excess"};
    for (size_t i = 0; rank == 0 && i < COUNT(names); i++)
        report(names[i], median(samples[i], TURNS));
    close_endpoints(self, 1);
    close_domain(&domain);
    finish_pair();
}
