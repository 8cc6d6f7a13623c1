/* Triggered operations. */
#include "support/support.h"

#include <arpa/inet.h>
#include <pthread.h>
#include <rdma/fi_collective.h>
#include <rdma/fi_trigger.h>

static struct fid_cntr *open_counter(struct node *node)
{
    struct fid_cntr *counter;
    OK(fi_cntr_open(node->domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_FD}, &counter, NULL));
    return counter;
}

/* A trigger's context, whose completion is read as a stray. */
union trigger {
    struct fi_triggered_context context;
    struct op op;
};

static ssize_t defer(fi_addr_t to, struct fid_cntr *counter, size_t threshold, union trigger *trigger)
{
    trigger->op.state = REPEATING;
    trigger->context = (struct fi_triggered_context){
        .event_type = FI_TRIGGER_THRESHOLD, .trigger.threshold = {counter, threshold}};
    return fi_tsendmsg(a->ep, &(struct fi_msg_tagged){.addr = to, .tag = threshold, .context = trigger}, FI_TRIGGER);
}

static struct fid_cntr *counter;
static struct region region;
static struct fid_eq *events;
static struct fid_av_set *set;

static void use_every_inherited_object(void)
{
    const int refused = -FI_EOPBADSTATE;
    struct fid *waited = &counter->fid;
    void *out;
    EQ(fi_cntr_add(counter, 1), refused);
    EQ(fi_cntr_seterr(counter, 1), refused);
    EQ(fi_control(waited, FI_GETWAIT, &(int){0}), refused);
    COMPARE(fi_trywait(a->fabric, &waited, 1), <, 0);
    EQ(fi_cq_signal(a->cq), refused);
    EQ(fi_cq_readerr(a->cq, &(event){0}, 0), refused);
    EQ(fi_eq_read(events, &(uint32_t){0}, &(struct fi_eq_entry){0}, sizeof(struct fi_eq_entry), 0), refused);
    EQ(fi_av_insert(a->av, b->name, 1, NULL, 0, NULL), refused);
    EQ(fi_av_remove(a->av, &(fi_addr_t){B}, 1, 0), refused);
    EQ(fi_av_set_remove(set, B), refused);
    EQ(fi_mr_bind(region.mr, waited, FI_REMOTE_WRITE), refused);
    EQ(fi_enable(a->ep), refused);
    EQ(fi_cancel(&a->ep->fid, NULL), refused);
    EQ(fi_endpoint(a->domain, a->info, (struct fid_ep **)&out, NULL), refused);
    EQ(fi_domain(a->fabric, a->info, (struct fid_domain **)&out, NULL), refused);
}

CASE(a_forked_child_is_refused_by_every_object_and_fires_no_trigger)
{
    static union trigger trigger;
    PAIR(.more_caps = FI_TRIGGER);
    transfer(a, B, b, A, 8, 9);
    counter = open_counter(a);
    region = register_region(a, blank(8), 8, READ_WRITE);
    OK(fi_eq_open(a->fabric, &(struct fi_eq_attr){0}, &events, NULL));
    OK(fi_av_set(a->av, &(struct fi_av_set_attr){.flags = FI_UNIVERSE}, &set, NULL));
    OK(defer(B, counter, 1, &trigger));
    REAP(spawn(1, use_every_inherited_object));
    FAILS(receive_with(b, new_op(), NULL, 0, 1, FI_PEEK), FI_ENOMSG);
    OK(fi_cntr_add(counter, 1));
    hear(b, A, 0, 1);
    EQ(next_stray(a).op_context, &trigger);
    SETTLE();
    FAILS(receive_with(b, new_op(), NULL, 0, 1, FI_PEEK), FI_ENOMSG);
    struct fid *all[] = {&counter->fid, &region.mr->fid, &events->fid, &set->fid};
    for (size_t i = 0; i < COUNT(all); i++) OK(fi_close(all[i]));
}

static atomic_bool has_fired;

static void *fire(void *unused)
{
    OK(fi_cntr_add(counter, 1));
    has_fired = true;
    return unused;
}

HOST_CASE(a_trigger_that_waits_for_a_look_up_holds_up_no_other_thread)
{
    static union trigger first, second;
    int server = socket(AF_INET, SOCK_STREAM, 0);
    struct sockaddr_in at = {AF_INET, htons(7612), {htonl(INADDR_LOOPBACK)}, {0}};
    OK(bind(server, (struct sockaddr *)&at, sizeof at) || listen(server, 8));
    a = OPEN(.node = "127.0.0.1", .service = "7612", .more_caps = FI_TRIGGER, .threading = FI_THREAD_SAFE);
    fi_addr_t silent = meet(a, a->info->dest_addr);
    counter = open_counter(a);
    OK(defer(silent, counter, 1, &first));
    pthread_t thread;
    OK(pthread_create(&thread, NULL, fire, NULL));
    int asking = accept(server, NULL, NULL);

    poll_node(a);
    OK(defer(silent, counter, 2, &second));
    OK(fi_cancel(&a->ep->fid, &second));
    EQ(next_stray(a).err, FI_ECANCELED);
    /* The look-up is still waiting for its answer. */
    EQ(recv(asking, &(char){0}, 1, MSG_DONTWAIT), -1);
    CHECK(!has_fired);
    OK(close(asking) || close(server) || pthread_join(thread, NULL));
    OK(fi_cancel(&a->ep->fid, &first));
    OK(fi_close(&counter->fid));
}

HOST_CASE(triggers_are_bounded_and_cancelled_from_anywhere_among_a_million)
{
    enum { MOST = 1 << 20 };
    union trigger *all = calloc(MOST + 1, sizeof *all);
    PAIR(.more_caps = FI_TRIGGER);
    counter = open_counter(a);
    for (size_t i = 0; i < MOST; i++) OK(defer(B, counter, i + 1, &all[i]));
    EQ(defer(B, counter, 1, &all[MOST]), -FI_EAGAIN);
    for (size_t i = 0; i < MOST; i++) {
        event error = {0};
        OK(fi_cancel(&a->ep->fid, &all[i * 7919 % MOST]));
        EQ(fi_cq_readerr(a->cq, &error, 0), 1);
        EQ(error.op_context, &all[i * 7919 % MOST]);
    }
    OK(fi_close(&counter->fid));
}
