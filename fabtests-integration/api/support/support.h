/* What the black-box programs share: named cases, checks, endpoints, operations and child processes.
 *
 * A program is a list of cases. `PROGRAM CASE` runs one, and any failed check ends the process with
 * its file and line. Nothing here is timed, except that no wait outlasts a generous hang limit. */
#pragma once
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <rdma/fabric.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#define KiB ((size_t)1 << 10)
#define MiB ((size_t)1 << 20)
#define GiB ((size_t)1 << 30)
#define COUNT(array) (sizeof(array) / sizeof *(array))

/* ---- Cases (cases.c) ---- */

enum venue { HOST = 1, LAB = 2 };
void add_case(const char *name, void (*body)(void), int venues);
#define CASE_AT(name, venues)                                                             \
    static void name(void);                                                               \
    __attribute__((constructor)) static void add_##name(void) { add_case(#name, name, venues); } \
    static void name(void)
#define CASE(name) CASE_AT(name, HOST | LAB) /* holds on every transport */
#define HOST_CASE(name) CASE_AT(name, HOST)  /* about shared memory, or too heavy for emulation */
#define LAB_CASE(name) CASE_AT(name, LAB)    /* needs an RDMA device */

/* `full`, or `small` when RSMLX_TEST_SMALL is set, as it is under emulation. */
size_t scaled(size_t full, size_t small);
/* The number in the environment variable `name`, or `otherwise`. */
long knob(const char *name, long otherwise);
/* Seeded by RSMLX_TEST_SEED and the rank. */
uint64_t random_below(uint64_t bound);
double now(void);

_Noreturn void fail_at(const char *file, int line, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
#define FAIL(...) fail_at(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s is false", #condition))
#define COMPARE(left, relation, right)                                                     \
    ({                                                                                     \
        long long left_ = (long long)(left), right_ = (long long)(right);                  \
        if (!(left_ relation right_))                                                      \
            FAIL("%s is %lld, and should be %s %s (%lld)", #left, left_, #relation, #right, right_); \
    })
#define EQ(left, right) COMPARE(left, ==, right)
#define OK(call) EQ(call, 0)

/* Repeats `step` until `condition` holds. */
void check_patience(double *since, const char *file, int line, const char *what);
#define UNTIL(condition, step) \
    for (double since_ = 0; !(condition); check_patience(&since_, __FILE__, __LINE__, #condition)) step
#define AWAIT(condition) UNTIL(condition, progress())
#define DOZE_UNTIL(condition) UNTIL(condition, usleep(1000))

/* ---- Data (data.c) ---- */

/* Lengths from nothing to many frames, most of them around a power of two. */
extern const size_t edge_sizes[];
#define EACH_SIZE(size) \
    for (size_t at_ = 0, size; (size = edge_sizes[at_]) != SIZE_MAX; at_++)
/* Long enough to wait for a matching receive on every transport. */
#define LARGE scaled(3 * MiB + 5, 300 * KiB + 5)

void fill(void *data, size_t size, uint64_t seed);
char *patterned(size_t size, uint64_t seed);
/* `size` blank bytes, and BLANK_MARGIN more to catch an overrun. */
char *blank(size_t size);
enum { BLANK_MARGIN = 64 };
/* The offset of the first wrong byte, or -1. */
ssize_t first_wrong(const void *data, size_t size, uint64_t seed);
ssize_t first_touched(const void *data, size_t size);
#define VERIFY(data, size, seed) EQ(first_wrong(data, size, seed), -1)
#define UNTOUCHED(data, size) EQ(first_touched(data, size), -1)
/* Cuts a buffer into `count` uneven pieces; one of four is empty. */
void split(struct iovec *pieces, size_t count, void *data, size_t size);
char *map_pages(size_t size);

/* ---- Endpoints (node.c) ---- */

/* A completion of either kind. `src_addr` is what fi_cq_readfrom gave. */
typedef struct fi_cq_err_entry event;

/* How to open an endpoint. Zero gives what an MPI would ask for. */
struct spec {
    uint32_t version;
    const char *node, *service; /* for fi_getinfo, as are the flags */
    uint64_t flags, more_caps, op_flags, av_flags;
    enum fi_threading threading;
    enum fi_progress progress;
    enum fi_av_type av_type;
    enum fi_cq_format format;
    size_t cq_size;
    bool selective, counters, disabled;
    bool datagrams;      /* FI_EP_DGRAM, and only its capabilities */
    bool movable_pages;  /* no FI_MR_ALLOCATED, so the pages of an open region may be replaced */
    bool manual;         /* progress() leaves it alone */
    struct node *beside; /* shares this node's domain and address vector */
};

/* The length of an address, and where in it the 8 bytes of the endpoint's id are. */
enum { NAME_SIZE = 48, ID_AT = 8 };
enum counter { SENDS, RECEIVES, READS, WRITES, COUNTERS };

/* An endpoint with all that it needs. */
struct node {
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    struct fid_cq *cq;
    struct fid_cntr *counters[COUNTERS];
    struct fid_ep *ep;
    char name[NAME_SIZE];
    bool manual, borrowed;
    event *strays; /* completions that belong to no single `struct op` */
    size_t strays_added, strays_taken;
    struct node *next;
};

struct fi_info *hints_for(struct spec spec);
/* Returns the first error. What was opened until then is closed again. */
int try_open(struct spec spec, struct node **node);
struct node *open_node(struct spec spec);
void close_node(struct node *node);
void close_all(void);
/* In a forked child: the parent's nodes are not ours to poll or close. */
void disown_nodes(void);
fi_addr_t meet(struct node *node, const void *name);
#define OPEN(...) open_node((struct spec){__VA_ARGS__})

/* Up to three nodes in this process, which know each other and themselves as A, B and C. */
extern struct node *a, *b, *c;
enum { A, B, C };
void open_group(int count, struct spec spec);
#define PAIR(...) open_group(2, (struct spec){__VA_ARGS__})
#define TRIO(...) open_group(3, (struct spec){__VA_ARGS__})

struct region {
    struct fid_mr *mr;
    uint64_t address, key;
};
struct region register_region(struct node *node, void *data, size_t size, uint64_t access);
#define READ_WRITE (FI_REMOTE_READ | FI_REMOTE_WRITE)

/* Polls every node that this thread opened, except the manual ones. */
void progress(void);
void progress_for(double seconds);
/* Long enough for anything that wrongly could happen to happen. */
#define SETTLE() progress_for(scaled(30, 300) / 1000.0)

/* ---- Operations (ops.c) ---- */

/* The context of one operation. A second completion for it fails the case. */
struct op {
    struct fi_context2 context;
    enum { PENDING = 0x70656e64, ENDED, REPEATING /* its completions are strays */ } state;
    event event;
};

/* Reads one node's completions, and says whether there were any. */
bool poll_node(struct node *node);
/* For an entry that the caller has read by itself. */
void record_success(struct node *node, const struct fi_cq_tagged_entry *entry);

/* The result of `call` once it is not -FI_EAGAIN. */
#define RETRY(call)                               \
    ({                                            \
        ssize_t result_;                          \
        AWAIT((result_ = (call)) != -FI_EAGAIN);  \
        result_;                                  \
    })
#define POST(call)                                                          \
    ({                                                                      \
        ssize_t posted_ = RETRY(call);                                      \
        if (posted_) FAIL("%s: %s", #call, fi_strerror((int)-posted_));     \
    })
struct op *new_op(void);
/* Posts `call`, which names its context `op`, and returns that. */
#define START(call) ({ struct op *op = new_op(); POST(call); op; })
struct op *ended_if(struct op *op, ssize_t refusal);
/* As START, but a refusal counts as an error completion. */
#define ATTEMPT(call) ({ struct op *op = new_op(); ended_if(op, RETRY(call)); })

/* Waits for an operation and frees it. */
event outcome_at(struct op *op, int expected, const char *file, int line);
#define OUTCOME(op) outcome_at(op, -1, __FILE__, __LINE__)
#define DONE(op) outcome_at(op, 0, __FILE__, __LINE__)
#define FAILS(op, error) outcome_at(op, error, __FILE__, __LINE__)
#define PEER_IS_GONE(error) ((error) == FI_ECONNRESET || (error) == FI_EHOSTUNREACH)
event next_stray(struct node *node);
#define NO_STRAYS(node) EQ((node)->strays_added, (node)->strays_taken)

#define ANY FI_ADDR_UNSPEC
struct op *send_to(struct node *node, fi_addr_t to, const void *data, size_t size, uint64_t tag);
struct op *send_with(struct node *node, fi_addr_t to, const void *data, size_t size, uint64_t tag,
                     uint64_t flags);
struct op *receive(struct node *node, fi_addr_t from, void *data, size_t size, uint64_t tag);
/* fi_trecvmsg, with a context that the caller may use again. */
struct op *receive_with(struct node *node, struct op *op, void *data, size_t size, uint64_t tag,
                        uint64_t flags);
/* Waits until a message with this tag is queued, and returns what the peek said. */
event await_arrival(struct node *node, uint64_t tag);

/* One checked message, each blocking; the tag is the seed of its data. */
void say(struct node *node, fi_addr_t to, size_t size, uint64_t tag);
void hear(struct node *node, fi_addr_t from, size_t size, uint64_t tag);
/* Both halves at once. `to` and `source` are in the sender's and the receiver's address vector. */
void transfer(struct node *sender, fi_addr_t to, struct node *receiver, fi_addr_t source,
              size_t size, uint64_t tag);

/* ---- Processes (process.c) ---- */

enum { MAX_RANKS = 1024 };
extern int rank, ranks;

/* Memory that all processes of a case share. */
extern struct board {
    atomic_int arrivals, step;
    struct {
        atomic_bool published;
        char name[NAME_SIZE];
    } slots[MAX_RANKS];
    atomic_ullong values[MAX_RANKS];
} *board;

/* Runs `body` in a child, as rank `number`; nodes still open at its end are closed. */
pid_t spawn(int number, void (*body)(void));
/* Polls until the child ends, and returns its wait status. */
int wait_for(pid_t child);
#define REAP(child) OK(wait_for(child))
void kill_and_reap(pid_t child);
void run_ranks(int count, void (*body)(void));
void publish(struct node *node, int slot);
fi_addr_t meet_slot(struct node *node, int slot);
/* Registers a region, and leaves its address and key at these places in `board->values`. */
enum { ADDRESS, KEY };
struct region share_region(struct node *node, void *data, size_t size, uint64_t access);
/* Opens a node that knows every rank by its number. */
struct node *join(struct spec spec);
#define JOIN(...) join((struct spec){__VA_ARGS__})
void barrier(void);
/* Every rank sends one checked message to every other. */
void all_to_all(struct node *node, size_t size);
/* Carries on as process 1 of new namespaces, if `flags` ask for a process namespace. */
void enter_namespaces(int flags);
void become_user(uid_t user);
void stay_on_this_core(void);
/* For a file that exists, such as a limit under /proc. */
void write_file(const char *path, const char *text);
#define SET(variable, value) OK(setenv("FI_RSMLX_" variable, value, 1))

/* ---- What a process can see of itself (observe.c) ---- */

/* A field of /proc/self/status, such as "RssAnon" (in KiB) or "Threads". */
long status_field(const char *name);
long count_lines(const char *path);
long count_entries(const char *folder);
#define SEGMENTS() (count_lines("/proc/sysvipc/shm") - 1)
#define DESCRIPTORS() count_entries("/proc/self/fd")

/* Collects what is written to stderr between the two calls, and passes it on. */
void start_capture(void);
const char *end_capture(void);
#define MENTIONS(text, word) (strcasestr(text, word) ? (void)0 : FAIL("no \"%s\" in: %s", word, text))
/* Closes a node and returns its line of statistics. The case sets FI_RSMLX_STATS first. */
const char *close_for_statistics(struct node *node);
long statistic(const char *line, const char *name);
