/* Connected endpoints: connecting, traffic on connections, their ends, and clients that misbehave. */
#include "support/support.h"

#include <netinet/in.h>
#include <pthread.h>
#include <sched.h>
#include <sys/socket.h>

enum { DATA_SIZE = 256 };

/* A server or a client, with one queue of each kind for all of its connections. */
struct side {
    struct node node;
    struct fid_eq *eq;
    struct fid_pep *pep;
    struct fid_ep *shared_receives;
    struct sockaddr_in name;
};

static struct side server, client;

/* An event of either kind. `type` is 0 for an error. */
struct news {
    uint32_t type;
    int error;
    struct fid *fid;
    struct fi_info *info;
    size_t size;
    char data[DATA_SIZE];
};

struct pair {
    struct fid_ep *client, *server;
};

static void open_side(struct side *side, enum fi_threading threading)
{
    struct node *node = &side->node;
    struct fi_info *hints = hints_for((struct spec){.threading = threading});
    *side = (struct side){0};
    hints->caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_RMA_EVENT;
    hints->ep_attr->type = FI_EP_MSG;
    hints->addr_format = FI_SOCKADDR_IN;
    OK(fi_getinfo(FI_VERSION(1, 21), "127.0.0.1", NULL, FI_SOURCE, hints, &node->info));
    fi_freeinfo(hints);
    OK(fi_fabric(node->info->fabric_attr, &node->fabric, NULL));
    OK(fi_eq_open(node->fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_UNSPEC}, &side->eq, NULL));
    OK(fi_domain(node->fabric, node->info, &node->domain, NULL));
    OK(fi_cq_open(node->domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_TAGGED}, &node->cq, NULL));
}

static void open_server(void)
{
    open_side(&server, FI_THREAD_DOMAIN);
    OK(fi_passive_ep(server.node.fabric, server.node.info, &server.pep, NULL));
    EQ(fi_listen(server.pep), -FI_ENOEQ);
    OK(fi_pep_bind(server.pep, &server.eq->fid, 0));
    OK(fi_listen(server.pep));
    OK(fi_getname(&server.pep->fid, &server.name, &(size_t){sizeof server.name}));
}

static void open_both(void)
{
    open_server();
    open_side(&client, FI_THREAD_DOMAIN);
}

/* In a child, which knows the server's name and must leave the rest of its parent's objects alone. */
static void become_client(void)
{
    server.node.cq = NULL;
    open_side(&client, FI_THREAD_SAFE);
}

static void close_side(struct side *side)
{
    if (side->pep) OK(fi_close(&side->pep->fid));
    if (side->shared_receives) OK(fi_close(&side->shared_receives->fid));
    OK(fi_close(&side->node.cq->fid));
    OK(fi_close(&side->node.domain->fid));
    OK(fi_close(&side->eq->fid));
    OK(fi_close(&side->node.fabric->fid));
    fi_freeinfo(side->node.info);
    side->node.cq = NULL;
}

/* Every second poll gives the engine an array that it can fill directly. */
static void poll_side(struct side *side)
{
    static unsigned polls;
    struct fi_cq_tagged_entry entry;
    if (!side->node.cq) return;
    if (++polls % 4 < 2) poll_node(&side->node);
    else if (fi_cq_read(side->node.cq, &entry, 1) == 1) record_success(&side->node, &entry);
}

static void poll_both(void)
{
    poll_side(&server), poll_side(&client);
    sched_yield();
}

static event ended(struct op *op, int error)
{
    UNTIL(op->state == ENDED, poll_both());
    return FAILS(op, error);
}

static bool read_news(struct side *side, struct news *news)
{
    struct {
        struct fi_eq_cm_entry entry;
        char data[DATA_SIZE];
    } buffer;
    *news = (struct news){0};
    ssize_t size = fi_eq_read(side->eq, &news->type, &buffer, sizeof buffer, 0);
    if (size == -FI_EAGAIN) return false;
    if (size == -FI_EAVAIL) {
        struct fi_eq_err_entry error = {.err_data = news->data, .err_data_size = DATA_SIZE};
        EQ(fi_eq_readerr(side->eq, &error, 0), sizeof error);
        news->error = error.err, news->fid = error.fid, news->size = error.err_data_size;
        return true;
    }
    COMPARE(size, >=, sizeof buffer.entry);
    news->fid = buffer.entry.fid, news->info = buffer.entry.info;
    memcpy(news->data, buffer.data, news->size = size - sizeof buffer.entry);
    return true;
}

static struct news next_news(struct side *side)
{
    struct news news;
    UNTIL(read_news(side, &news), poll_both());
    return news;
}

#define EXPECT(side, kind, object)           \
    ({                                       \
        struct news news_ = next_news(side); \
        EQ(news_.type, kind);                \
        EQ(news_.fid, &(object)->fid);       \
        news_;                               \
    })

static void expect_silence(struct side *side)
{
    struct news news;
    for (double end = now() + scaled(30, 300) / 1000.0; now() < end; poll_both())
        CHECK(!read_news(side, &news));
}

static struct fid_ep *open_end(struct side *side, struct fi_info *info)
{
    struct fid_ep *ep;
    OK(fi_endpoint(side->node.domain, info, &ep, NULL));
    OK(fi_ep_bind(ep, &side->eq->fid, 0));
    OK(fi_ep_bind(ep, &side->node.cq->fid, FI_TRANSMIT | FI_RECV));
    if (side->shared_receives) OK(fi_ep_bind(ep, &side->shared_receives->fid, 0));
    if (info != side->node.info) fi_freeinfo(info);
    return ep;
}

static struct fid_ep *request(const void *data, size_t size)
{
    struct fid_ep *ep = open_end(&client, client.node.info);
    OK(fi_connect(ep, &server.name, data, size));
    return ep;
}

static struct fid_ep *accept_next(void)
{
    struct fid_ep *ep = open_end(&server, EXPECT(&server, FI_CONNREQ, server.pep).info);
    OK(fi_accept(ep, NULL, 0));
    EXPECT(&server, FI_CONNECTED, ep);
    return ep;
}

static struct pair connect_pair(void)
{
    struct pair pair = {.client = request(NULL, 0)};
    pair.server = accept_next();
    EXPECT(&client, FI_CONNECTED, pair.client);
    return pair;
}

static void close_pair(struct pair pair)
{
    OK(fi_close(&pair.client->fid));
    EXPECT(&server, FI_SHUTDOWN, pair.server);
    OK(fi_close(&pair.server->fid));
}

static void close_both(void)
{
    close_side(&client), close_side(&server);
}

#define SEND(ep, data, size, tag) START(fi_tsend(ep, data, size, NULL, 0, tag, op))
#define RECEIVE(ep, data, size, tag) START(fi_trecv(ep, data, size, NULL, 0, tag, 0, op))

static void carry(struct fid_ep *from, struct fid_ep *to, size_t size, uint64_t tag)
{
    char *sent = patterned(size, tag), *got = blank(size);
    struct op *arrival = RECEIVE(to, got, size, tag);
    ended(SEND(from, sent, size, tag), 0);
    EQ(ended(arrival, 0).len, size);
    VERIFY(got, size, tag);
    free(sent), free(got);
}

CASE(data_goes_with_a_request_its_acceptance_and_its_rejection)
{
    open_both();
    char *data = patterned(DATA_SIZE + 1, 1);
    struct fid_ep *ep = open_end(&client, client.node.info);
    EQ(fi_connect(ep, &server.name, data, DATA_SIZE + 1), -FI_EINVAL);
    EQ(fi_inject(ep, data, 1, 0), -FI_ENOTCONN);
    OK(fi_connect(ep, &server.name, data, DATA_SIZE));
    EQ(fi_connect(ep, &server.name, NULL, 0), -FI_EOPBADSTATE);
    struct news news = EXPECT(&server, FI_CONNREQ, server.pep);
    EQ(news.size, DATA_SIZE);
    VERIFY(news.data, DATA_SIZE, 1);
    OK(fi_reject(server.pep, news.info->handle, "full", 5));
    EQ(fi_reject(server.pep, news.info->handle, NULL, 0), -FI_EINVAL);
    fi_freeinfo(news.info);
    news = EXPECT(&client, 0, ep);
    EQ(news.error, FI_ECONNREFUSED);
    CHECK(news.size == 5 && !strcmp(news.data, "full"));
    OK(fi_close(&ep->fid));

    struct pair pair = {.client = request(NULL, 0)};
    pair.server = open_end(&server, EXPECT(&server, FI_CONNREQ, server.pep).info);
    OK(fi_accept(pair.server, data, 100));
    EQ(EXPECT(&server, FI_CONNECTED, pair.server).size, 0);
    news = EXPECT(&client, FI_CONNECTED, pair.client);
    EQ(news.size, 100);
    VERIFY(news.data, 100, 1);

    struct sockaddr_in name, peer;
    OK(fi_getpeer(pair.client, &peer, &(size_t){sizeof peer}));
    OK(memcmp(&peer, &server.name, sizeof peer));
    OK(fi_getpeer(pair.server, &peer, &(size_t){sizeof peer}));
    OK(fi_getname(&pair.client->fid, &name, &(size_t){sizeof name}));
    OK(memcmp(&peer, &name, sizeof peer));
    close_pair(pair), close_both();
}

CASE(a_request_that_nobody_will_answer_is_refused)
{
    open_both();
    OK(fi_control(&server.pep->fid, FI_BACKLOG, &(int){1}));
    struct fid_ep *heard = request(NULL, 0);
    struct fi_info *info = EXPECT(&server, FI_CONNREQ, server.pep).info;
    struct fid_ep *past_the_backlog = request(NULL, 0);
    EQ(EXPECT(&client, 0, past_the_backlog).error, FI_ECONNREFUSED);

    OK(fi_close(&server.pep->fid));
    server.pep = NULL;
    struct fid_ep *too_late = request(NULL, 0);
    EQ(EXPECT(&client, 0, too_late).error, FI_ECONNREFUSED);

    /* A request that the application has heard of outlasts its passive endpoint. */
    expect_silence(&client);
    OK(fi_close(&open_end(&server, info)->fid));
    EQ(EXPECT(&client, 0, heard).error, FI_ECONNREFUSED);
    OK(fi_close(&heard->fid)), OK(fi_close(&past_the_backlog->fid)), OK(fi_close(&too_late->fid));
    close_both();
}

CASE(connections_between_two_domains_keep_their_messages_apart)
{
    open_both();
    struct pair pairs[] = {connect_pair(), connect_pair(), connect_pair()};
    EACH_SIZE(size) {
        if (size > LARGE) continue;
        struct op *sends[3], *receives[3];
        char *sent[3], *got[3];
        receives[2] = RECEIVE(pairs[2].server, got[2] = blank(size), size, 7);
        for (int i = 0; i < 3; i++) sends[i] = SEND(pairs[i].client, sent[i] = patterned(size, i), size, 7);
        ended(receives[2], 0);
        for (int i = 1; i >= 0; i--) ended(RECEIVE(pairs[i].server, got[i] = blank(size), size, 7), 0);
        for (int i = 0; i < 3; i++) {
            ended(sends[i], 0);
            VERIFY(got[i], size, i);
            free(sent[i]), free(got[i]);
        }
        carry(pairs[size % 3].server, pairs[size % 3].client, size, size);
    }
    for (int i = 0; i < 3; i++) close_pair(pairs[i]);
    close_both();
}

/* Only fi_cq_read can take the fast path. A receive of tag 0 waits throughout, and must take nothing. */
CASE(an_untagged_message_is_reported_alike_on_the_fast_and_the_general_path)
{
    open_both();
    struct pair pair = connect_pair();
    char *sent = patterned(8, 1), other[8];
    struct op *tagged = RECEIVE(pair.server, other, sizeof other, 0);
    for (int i = 0; i < 8; i++) {
        bool is_fast = i & 1, has_data = i & 2, fits = i & 4;
        size_t room = fits ? 8 : 5;
        char *got = blank(room);
        struct op *arrival = START(fi_recv(pair.server, got, room, NULL, 0, op));
        POST(has_data ? fi_injectdata(pair.client, sent, 8, 42, 0) : fi_inject(pair.client, sent, 8, 0));
        UNTIL(arrival->state == ENDED, ({
            struct fi_cq_tagged_entry entry;
            ssize_t count = is_fast ? fi_cq_read(server.node.cq, &entry, 1) : 0;
            if (count == 1) record_success(&server.node, &entry);
            else if (count != -FI_EAGAIN) poll_node(&server.node);
            poll_side(&client);
        }));
        event seen = FAILS(arrival, fits ? 0 : FI_ETRUNC);
        EQ(seen.flags, FI_MSG | FI_RECV | (has_data ? FI_REMOTE_CQ_DATA : 0));
        EQ(seen.len, room);
        EQ(seen.data, has_data ? 42 : 0);
        CHECK(memcmp(got, sent, room) == 0);
        free(got);
    }
    ended(SEND(pair.client, sent, 3, 0), 0);
    EQ(ended(tagged, 0).len, 3);
    free(sent);
    close_pair(pair), close_both();
}

CASE(an_access_is_reported_to_the_connection_that_it_came_through)
{
    open_both();
    struct pair pairs[] = {connect_pair(), connect_pair()};
    struct fid_cntr *counters[2];
    size_t size = LARGE;
    char *memory = blank(2 * size), *sent = patterned(size, 3), *got = blank(size);
    struct region region = register_region(&server.node, memory, 2 * size, READ_WRITE);
    struct op *writes[2];
    for (int i = 0; i < 2; i++) {
        OK(fi_cntr_open(server.node.domain, &(struct fi_cntr_attr){0}, &counters[i], NULL));
        OK(fi_ep_bind(pairs[i].server, &counters[i]->fid, FI_REMOTE_WRITE));
        writes[i] = START(fi_writedata(pairs[i].client, sent, size, NULL, i, 0, region.address + i * size, region.key, op));
    }
    for (int i = 0; i < 2; i++) ended(writes[i], 0);
    UNTIL(server.node.strays_added == 2, poll_both());
    EQ(next_stray(&server.node).data + next_stray(&server.node).data, 1);
    ended(START(fi_read(pairs[0].client, got, size, NULL, 0, region.address + size, region.key, op)), 0);
    VERIFY(got, size, 3);

    uint64_t one = 1, old, before = *(uint64_t *)memory;
    ended(START(fi_atomic(pairs[1].client, &one, 1, NULL, 0, region.address, region.key, FI_UINT64, FI_SUM, op)), 0);
    ended(START(fi_fetch_atomic(pairs[0].client, &one, 1, NULL, &old, NULL, 0, region.address, region.key, FI_UINT64, FI_SUM, op)), 0);
    EQ(old, before + 1);
    EQ(fi_cntr_read(counters[0]), 1);
    EQ(fi_cntr_read(counters[1]), 2);
    for (int i = 0; i < 2; i++) close_pair(pairs[i]), OK(fi_close(&counters[i]->fid));
    OK(fi_close(&region.mr->fid));
    close_both();
}

CASE(a_shutdown_ends_all_that_is_outstanding_and_spares_other_connections)
{
    open_both();
    struct pair pair = connect_pair(), other = connect_pair();
    char *large = patterned(LARGE, 1), got[8], spare[8];
    struct op *ours = RECEIVE(pair.client, spare, 8, 1), *theirs = RECEIVE(pair.server, spare, 8, 9);
    ended(SEND(pair.client, "earlier", 8, 2), 0);
    struct op *unmatched = SEND(pair.client, large, LARGE, 3);
    OK(fi_shutdown(pair.client, 0));
    while (poll_node(&client.node)) continue;
    CHECK(ours->state == ENDED && unmatched->state == ENDED);
    FAILS(ours, FI_ECANCELED), FAILS(unmatched, FI_ECONNRESET);

    EXPECT(&server, FI_SHUTDOWN, pair.server), EXPECT(&client, FI_SHUTDOWN, pair.client);
    ended(theirs, FI_ECANCELED);
    EQ(fi_inject(pair.server, got, 1, 0), -FI_ENOTCONN);
    ended(RECEIVE(pair.server, got, 8, 2), 0);
    OK(strcmp(got, "earlier"));
    ended(RECEIVE(pair.server, got, 8, 2), FI_ECANCELED);
    OK(fi_shutdown(pair.server, 0));
    expect_silence(&server), expect_silence(&client);
    OK(fi_close(&pair.client->fid)), OK(fi_close(&pair.server->fid));
    carry(other.client, other.server, LARGE, 4);
    close_pair(other), close_both();
}

CASE(a_closed_endpoint_leaves_no_event_and_no_completion)
{
    open_both();
    struct pair pair = connect_pair();
    char got[8];
    struct op *discarded = RECEIVE(pair.client, got, 8, 1), *canceled = RECEIVE(pair.server, got, 8, 1);
    OK(fi_close(&pair.client->fid));
    ended(canceled, FI_ECANCELED);
    OK(fi_close(&pair.server->fid));
    expect_silence(&server), expect_silence(&client);
    EQ(discarded->state, PENDING);
    close_both();
}

CASE(shared_receives_take_messages_from_any_connection_and_outlast_each)
{
    open_both();
    OK(fi_srx_context(server.node.domain, server.node.info->rx_attr, &server.shared_receives, NULL));
    char got[8];
    struct op *early = RECEIVE(server.shared_receives, got, 8, 1);
    struct pair first = connect_pair(), second = connect_pair();
    EQ(fi_trecv(first.server, got, 8, NULL, 0, 1, 0, NULL), -FI_EINVAL);
    carry(first.client, server.shared_receives, LARGE, 2);
    EQ(fi_close(&server.shared_receives->fid), -FI_EBUSY);
    ended(SEND(first.client, "unread", 7, 3), 0);
    close_pair(first);
    ended(SEND(second.client, "waiting", 8, 3), 0);
    ended(SEND(second.client, "early", 6, 1), 0);
    EQ(ended(early, 0).len, 6);
    EQ(ended(RECEIVE(server.shared_receives, got, 8, 3), 0).len, 8);
    struct op *unwanted = RECEIVE(server.shared_receives, got, 8, 4);
    OK(fi_cancel(&server.shared_receives->fid, unwanted));
    ended(unwanted, FI_ECANCELED);
    close_pair(second), close_both();
}

/* How far a client gets before it is killed. */
static enum { REQUESTED, HEARD, ACCEPTED, CONNECTED, SENDING, STEPS } step;

static void doomed_client(void)
{
    become_client();
    struct fid_ep *ep = request(NULL, 0);
    if (step >= CONNECTED) EXPECT(&client, FI_CONNECTED, ep);
    if (step == SENDING) SEND(ep, patterned(LARGE, 1), LARGE, 1);
    board->step = 1;
    for (;;) pause();
}

CASE(a_client_that_is_killed_at_any_step_harms_no_other)
{
    SET("PEER_TIMEOUT", "3");
    open_both();
    struct pair bystander = connect_pair();
    char *got = blank(LARGE);
    for (step = 0; step < STEPS; step++) {
        board->step = 0;
        pid_t child = spawn(1, doomed_client);
        struct fid_ep *ep = step >= CONNECTED ? accept_next() : NULL;
        DOZE_UNTIL(board->step);
        if (step == REQUESTED) kill_and_reap(child);
        else OK(kill(child, SIGSTOP));
        if (!ep) ep = open_end(&server, EXPECT(&server, FI_CONNREQ, server.pep).info);
        struct op *waiting = RECEIVE(ep, got, 8, 2);
        if (step == HEARD) kill_and_reap(child);
        if (step <= ACCEPTED) OK(fi_accept(ep, NULL, 0));
        if (step >= ACCEPTED) kill_and_reap(child);

        struct news news = next_news(&server);
        /* A signal takes a moment, in which the client's helper may have answered. */
        if (step == ACCEPTED && news.type == FI_CONNECTED) news = next_news(&server);
        else if (step <= ACCEPTED) CHECK(news.type == 0 && news.error != 0);
        EQ(news.fid, &ep->fid);
        if (step >= CONNECTED) EQ(news.type, FI_SHUTDOWN);
        OK(fi_shutdown(ep, 0));
        UNTIL(waiting->state == ENDED, poll_both());
        CHECK(OUTCOME(waiting).err != 0);
        OK(fi_close(&ep->fid));
        carry(bystander.client, bystander.server, LARGE, step);
    }
    close_pair(connect_pair()), close_pair(bystander), close_both();
}

static void *await_shutdown(void *ep)
{
    struct fi_eq_cm_entry entry;
    uint32_t type;
    EQ(fi_eq_sread(server.eq, &type, &entry, sizeof entry, 60000, 0), sizeof entry);
    CHECK(type == FI_SHUTDOWN && entry.fid == ep);
    return NULL;
}

CASE(a_server_that_only_sleeps_on_its_events_hears_of_a_death)
{
    SET("PEER_TIMEOUT", "3");
    open_server();
    step = CONNECTED;
    pid_t child = spawn(1, doomed_client);
    struct fid_ep *ep = accept_next();
    DOZE_UNTIL(board->step);
    kill_and_reap(child);
    await_shutdown(ep);
    OK(fi_close(&ep->fid));
    close_side(&server);
}

/* The domain's locks are off, and its event queue is not a part of it. */
CASE(another_thread_may_wait_for_events_while_a_serialised_domain_works)
{
    open_both();
    struct pair pair = connect_pair();
    pthread_t thread;
    OK(pthread_create(&thread, NULL, await_shutdown, pair.server));
    for (size_t i = 0; i < scaled(3000, 100); i++) {
        carry(pair.client, pair.server, i % 300, i), carry(pair.server, pair.client, 8, i);
        if (i % 50 == 0) usleep(2000);
    }
    OK(fi_close(&pair.client->fid));
    OK(pthread_join(thread, NULL));
    OK(fi_close(&pair.server->fid));
    close_both();
}

static int dial(void)
{
    int stranger = socket(AF_INET, SOCK_STREAM, 0);
    OK(connect(stranger, (struct sockaddr *)&server.name, sizeof server.name));
    return stranger;
}

CASE(garbage_and_silence_on_the_listening_port_harm_nobody)
{
    open_both();
    struct pair bystander = connect_pair();
    long descriptors = DESCRIPTORS();
    /* More than the server reads from at one time. */
    int silent[300];
    for (size_t i = 0; i < COUNT(silent); i++) silent[i] = dial();
    close_pair(connect_pair());
    for (size_t i = 0; i < COUNT(silent); i++) close(silent[i]);

    for (int i = 0; i < 200; i++) {
        char garbage[1000];
        fill(garbage, sizeof garbage, i);
        /* Half of them begin as a request does, and then have no address. */
        if (i % 2) memcpy(garbage, "rsmlxcm\1?", 9);
        int stranger = dial();
        send(stranger, garbage, random_below(sizeof garbage), MSG_NOSIGNAL);
        close(stranger);
    }
    close_pair(connect_pair());
    expect_silence(&server);
    carry(bystander.client, bystander.server, 100, 1);
    UNTIL(DESCRIPTORS() <= descriptors, poll_both());
    close_pair(bystander), close_both();
}

HOST_CASE(a_connection_has_no_segment_descriptor_or_thread_of_its_own)
{
    open_both();
    struct pair pairs[200] = {connect_pair()};
    long segments = SEGMENTS(), descriptors = DESCRIPTORS(), threads = status_field("Threads");
    for (size_t i = 1; i < COUNT(pairs); i++) pairs[i] = connect_pair();
    for (size_t i = 0; i < COUNT(pairs); i++) carry(pairs[i].client, pairs[i].server, 8, i);
    EQ(SEGMENTS(), segments);
    EQ(DESCRIPTORS(), descriptors);
    EQ(status_field("Threads"), threads);
    for (size_t i = 0; i < COUNT(pairs); i++) close_pair(pairs[i]);
    close_both();
}
