/* 8 B put, get and fetch-add at the libfabric API: fabric_access PASSES FIGURE:8...
 *
 * Rank 0 works on a word of rank 1, and waits for each completion. The samples are taken while
 * rank 1 polls. Each operation is then timed while rank 1 makes no call.
 */
#include "fabric_ranks.h"

#include <rdma/fi_atomic.h>

enum { AWAY_REPEATS = 101 };
/* Between accesses to a target that is away, so that each finds its helper asleep. */
#define AWAY_PAUSE 1e-3

enum conduct { POLLING, ASLEEP, SPINNING };

static struct endpoint *self;
static fi_addr_t other;
static struct window {
    _Alignas(256) uint64_t word;
    /* The number of the latest stint that rank 0 has ended. */
    _Alignas(256) _Atomic uint64_t ended;
} *window;
static struct {
    uint64_t address, key;
} target;
/* What the target's word should be. */
static uint64_t expected;

#define COMPLETE(call)                 \
    do {                               \
        size_t goal = self->done + 1;  \
        INSIST(call, poll_once(self)); \
        while (self->done < goal)      \
            poll_once(self);           \
        sent++;                        \
    } while (0)

static void write_word(size_t offset, uint64_t value)
{
    COMPLETE(fi_write(self->ep, &value, 8, NULL, other, target.address + offset, target.key, &value));
}

static void put(void) { write_word(offsetof(struct window, word), ++expected); }

static void get(void)
{
    uint64_t value = ~expected;
    COMPLETE(fi_read(self->ep, &value, 8, NULL, other, target.address, target.key, &value));
    REQUIRE(value == expected, "a get returned the wrong value");
}

static void fetch_add(void)
{
    uint64_t one = 1, old = ~expected;
    COMPLETE(fi_fetch_atomic(self->ep, &one, 1, NULL, &old, NULL, other, target.address, target.key,
                             FI_UINT64, FI_SUM, &old));
    REQUIRE(old == expected++, "a fetch-add returned the wrong value");
}

/* Rank 1 behaves as told from the start of a stint until rank 0 gets here. */
static void end_stint(enum conduct conduct)
{
    static uint64_t stint;
    stint++;
    if (rank == 0) {
        get();
        write_word(offsetof(struct window, ended), stint);
    }
    while (rank == 1 && atomic_load_explicit(&window->ended, memory_order_relaxed) != stint)
        if (conduct == POLLING)
            poll_once(self);
        else if (conduct == ASLEEP)
            usleep(50 * 1000);
}

static inline double run_polled(void (*access)(void), long repeats)
{
    double start = now();
    for (long i = 0; rank == 0 && i < repeats; i++)
        access();
    double seconds = (now() - start) / repeats;
    end_stint(POLLING);
    return seconds;
}

static double run_put(size_t size, long repeats) { return (void)size, run_polled(put, repeats); }
static double run_get(size_t size, long repeats) { return (void)size, run_polled(get, repeats); }
static double run_fetch_add(size_t size, long repeats) { return (void)size, run_polled(fetch_add, repeats); }

static void time_away(const char *name, void (*access)(void), enum conduct conduct)
{
    double seconds[AWAY_REPEATS];
    MPI_Barrier(MPI_COMM_WORLD);
    for (int i = 0; rank == 0 && i < AWAY_REPEATS; i++) {
        for (double end = now() + AWAY_PAUSE; now() < end;) {}
        double start = now();
        access();
        seconds[i] = now() - start;
    }
    end_stint(conduct);
    if (rank == 0) {
        char label[64];
        snprintf(label, sizeof label, "%s-%s", name, conduct == ASLEEP ? "asleep" : "spinning");
        report(label, median(seconds, AWAY_REPEATS));
    }
}

int main(int argc, char **argv)
{
    static const struct figure figures[] = {
        {"put", NULL, run_put, NULL},
        {"get", NULL, run_get, NULL},
        {"fetch-add", NULL, run_fetch_add, NULL},
    };
    start_pair(&argc, &argv);
    struct domain domain = open_domain(FI_THREAD_DOMAIN, FI_RMA | FI_ATOMIC);
    struct fid_mr *region;
    self = open_endpoints(&domain, 1);
    window = resident(sizeof *window);
    MUST(fi_mr_reg(domain.fid, window, sizeof *window, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 1, 0, &region, NULL));
    target.address = domain.info->domain_attr->mr_mode & FI_MR_VIRT_ADDR ? (uintptr_t)window : 0;
    target.key = fi_mr_key(region);
    MPI_Bcast(&target, sizeof target, MPI_BYTE, 1, MPI_COMM_WORLD);
    other = meet(self);

    run_cases(argc, argv, figures, COUNT(figures));
    for (enum conduct conduct = ASLEEP; conduct <= SPINNING; conduct++) {
        time_away("put", put, conduct);
        time_away("get", get, conduct);
        time_away("fetch-add", fetch_add, conduct);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    MUST(fi_close(&region->fid));
    close_endpoints(self, 1);
    close_domain(&domain);
    finish_pair();
}
