/* Opening, polling and closing endpoints. */
#include "support.h"

#include <sched.h>

struct node *a, *b, *c;
static _Thread_local struct node *newest;

struct fi_info *hints_for(struct spec spec)
{
    struct fi_info *hints = fi_allocinfo();
    if (!hints) return NULL;
    hints->caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV | FI_MULTI_RECV |
                  FI_SOURCE | spec.more_caps;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = FI_EP_RDM;
    if (spec.datagrams) {
        hints->caps &= ~(FI_TAGGED | FI_RMA | FI_ATOMIC);
        hints->ep_attr->type = FI_EP_DGRAM;
    }
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
    hints->tx_attr->op_flags = spec.op_flags;
    hints->rx_attr->op_flags = spec.op_flags & FI_COMPLETION;
    hints->domain_attr->threading = spec.threading ?: FI_THREAD_DOMAIN;
    hints->domain_attr->data_progress = spec.progress;
    hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_PROV_KEY | (spec.movable_pages ? 0 : FI_MR_ALLOCATED);
    return hints;
}

#define TRY(call)                 \
    ({                            \
        int error_ = (call);      \
        if (error_) return error_; \
    })

static int open_domain(struct spec spec, struct node *node)
{
    struct fi_info *hints = hints_for(spec);
    if (!hints) return -FI_ENOMEM;
    int error = fi_getinfo(spec.version ?: FI_VERSION(1, 21), spec.node, spec.service, spec.flags, hints, &node->info);
    fi_freeinfo(hints);
    TRY(error);
    TRY(fi_fabric(node->info->fabric_attr, &node->fabric, NULL));
    TRY(fi_domain(node->fabric, node->info, &node->domain, NULL));
    struct fi_av_attr attr = {.type = spec.av_type ?: FI_AV_TABLE, .flags = spec.av_flags};
    return fi_av_open(node->domain, &attr, &node->av, NULL);
}

static int open_endpoint(struct spec spec, struct node *node)
{
    struct fi_cq_attr attr = {.format = spec.format ?: FI_CQ_FORMAT_TAGGED, .size = spec.cq_size};
    TRY(fi_cq_open(node->domain, &attr, &node->cq, NULL));
    TRY(fi_endpoint(node->domain, node->info, &node->ep, NULL));
    TRY(fi_ep_bind(node->ep, &node->av->fid, 0));
    TRY(fi_ep_bind(node->ep, &node->cq->fid,
                   FI_TRANSMIT | FI_RECV | (spec.selective ? FI_SELECTIVE_COMPLETION : 0)));
    for (int i = 0; spec.counters && i < COUNTERS; i++) {
        static const uint64_t events[] = {FI_SEND, FI_RECV, FI_READ, FI_WRITE};
        struct fi_cntr_attr counter = {.events = FI_CNTR_EVENTS_COMP, .wait_obj = FI_WAIT_UNSPEC};
        TRY(fi_cntr_open(node->domain, &counter, &node->counters[i], NULL));
        TRY(fi_ep_bind(node->ep, &node->counters[i]->fid, events[i]));
    }
    if (spec.disabled) return 0;
    TRY(fi_enable(node->ep));
    return fi_getname(&node->ep->fid, node->name, &(size_t){NAME_SIZE});
}

int try_open(struct spec spec, struct node **opened)
{
    struct node *node = calloc(1, sizeof *node), *host = spec.beside;
    if (!node) return -FI_ENOMEM;
    node->manual = spec.manual || spec.disabled, node->borrowed = host;
    node->next = newest, newest = node;
    if (host) node->info = host->info, node->domain = host->domain, node->av = host->av;
    int error = (host ? 0 : open_domain(spec, node)) ?: open_endpoint(spec, node);
    if (error) close_node(node);
    *opened = error ? NULL : node;
    return error;
}

struct node *open_node(struct spec spec)
{
    struct node *node;
    OK(try_open(spec, &node));
    return node;
}

#define CLOSE(object) if (object) OK(fi_close(&(object)->fid))

void close_node(struct node *node)
{
    struct node **link = &newest;
    while (*link != node) link = &(*link)->next;
    *link = node->next;
    CLOSE(node->ep);
    CLOSE(node->cq);
    for (int i = 0; i < COUNTERS; i++) CLOSE(node->counters[i]);
    if (!node->borrowed) {
        CLOSE(node->av);
        CLOSE(node->domain);
        CLOSE(node->fabric);
        fi_freeinfo(node->info);
    }
    free(node->strays);
    free(node);
}

void close_all(void)
{
    while (newest) close_node(newest);
}

void disown_nodes(void)
{
    newest = NULL;
}

fi_addr_t meet(struct node *node, const void *name)
{
    fi_addr_t address;
    /* libfabric's own shm provider, on which these programs can be tried, takes strings. */
    bool strings = node->info->addr_format == FI_ADDR_STR;
    EQ(fi_av_insert(node->av, strings ? (const void *)&name : name, 1, &address, 0, NULL), 1);
    return address;
}

void open_group(int count, struct spec spec)
{
    struct node **group[] = {&a, &b, &c};
    for (int i = 0; i < count; i++) *group[i] = open_node(spec);
    for (int i = 0; i < count; i++)
        for (int j = 0; j < count; j++) EQ(meet(*group[i], (*group[j])->name), j);
}

struct region register_region(struct node *node, void *data, size_t size, uint64_t access)
{
    static atomic_int next_key;
    struct fid_mr *mr;
    OK(fi_mr_reg(node->domain, data, size, access, 0, ++next_key, 0, &mr, NULL));
    bool virtual = node->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR;
    return (struct region){mr, virtual ? (uintptr_t)data : 0, fi_mr_key(mr)};
}

void progress(void)
{
    static _Thread_local unsigned idle;
    bool busy = false;
    for (struct node *node = newest; node; node = node->next)
        if (!node->manual) busy |= poll_node(node);
    idle = busy ? 0 : idle + 1;
    if (!newest) usleep(1000);
    else if (idle % 64 == 63) sched_yield();
}

void progress_for(double seconds)
{
    for (double end = now() + seconds; now() < end;) progress();
}
