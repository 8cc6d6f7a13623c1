/* Many processes at the libfabric API, on several providers in one run. `--help` has the options.
 *
 * It needs no MPI and no launcher, so that a copy runs on any machine. Each forked process opens one
 * endpoint of each provider, and the providers take turns, one sample at a time.
 */
#include "fabric.h"
#include "line.h"
#include "patterns.h"

#include <getopt.h>
#include <libgen.h>
#include <math.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

enum { MOST_PROCESSES = 2048, MOST_PROVIDERS = 4, MOST_SIZES = 16, MOST_TURNS = 99 };
enum { ANSWER = 1 << 11, BATCH = 16 };
#define SAMPLE_SECONDS 20e-3
/* libfabric's shm has room for this many peers, and fails beyond them. */
enum { SHM_PEERS = 256 };

static struct options {
    int processes, turns, provider_count, size_count;
    char *providers[MOST_PROVIDERS], *figures;
    size_t sizes[MOST_SIZES];
} options;

static struct {
    struct lines lines;
    pthread_barrier_t all;
    atomic_long arrivals;
    double starts[MOST_PROCESSES], ends[MOST_PROCESSES];
    char names[MOST_PROVIDERS][MOST_PROCESSES][sizeof((struct endpoint *)0)->name];
} *shared;

static struct link {
    struct domain domain;
    struct endpoint *self;
    fi_addr_t peers[MOST_PROCESSES];
    /* Operations posted so far that will have a completion. */
    size_t posted;
} links[MOST_PROVIDERS], *current;

static int cores;

/* Yields as an MPI would when it knows that it shares its core, for every provider alike. */
static void progress(void)
{
    struct fi_cq_tagged_entry entries[BATCH];
    ssize_t read = fi_cq_read(current->self->cq, entries, BATCH);
    if (read > 0)
        current->self->done += read;
    else if (read != -FI_EAGAIN)
        fail_with_queue(current->self, read);
    else if (ranks > cores)
        sched_yield();
}

static void wait_for_all(void)
{
    while (current->self->done < current->posted)
        progress();
}

/* A barrier that keeps polling, since a peer may still need this endpoint. */
static void meet(void)
{
    static long goal;
    goal += ranks;
    shared->arrivals++;
    while (shared->arrivals < goal)
        progress();
}

static uint64_t tag_of(int source, int slot) { return (uint64_t)source << 16 | slot; }

static void start_send(char *bytes, size_t size, int to, int slot)
{
    struct fid_ep *ep = current->self->ep;
    if (size)
        write_message(bytes, size, seed_of(step, rank, slot));
    if (size <= current->domain.info->tx_attr->inject_size) {
        INSIST(fi_tinject(ep, bytes, size, current->peers[to], tag_of(rank, slot)), progress());
        return;
    }
    INSIST(fi_tsend(ep, bytes, size, NULL, current->peers[to], tag_of(rank, slot), bytes), progress());
    current->posted++;
}

static void start_receive(char *bytes, size_t size, int from, int slot)
{
    INSIST(fi_trecv(current->self->ep, bytes, size, NULL, current->peers[from], tag_of(from, slot), 0,
                    bytes),
           progress());
    current->posted++;
}

/* Every other process sends process 0 a window of messages, and is answered. */
static void incast(size_t size)
{
    int count = (ranks - 1) * INCAST_WINDOW;
    reserve_buffers(INCAST_WINDOW * size, rank == 0 ? count * size : 8);
    if (rank != 0) {
        start_receive(in, 0, 0, ANSWER);
        for (int slot = 0; slot < INCAST_WINDOW; slot++)
            start_send(out + slot * size, size, 0, slot);
        return wait_for_all();
    }
    for (int i = 0; i < count; i++)
        start_receive(in + i * size, size, 1 + i / INCAST_WINDOW, i % INCAST_WINDOW);
    wait_for_all();
    for (int to = 1; to < ranks; to++)
        start_send(out, 0, to, ANSWER);
    for (int i = 0; i < count; i++)
        check(in + i * size, size, 1 + i / INCAST_WINDOW, i % INCAST_WINDOW);
}

static void alltoall(size_t size)
{
    reserve_buffers(ranks * size, ranks * size);
    for (int away = 1; away < ranks; away++)
        start_receive(in + away * size, size, (rank + ranks - away) % ranks, 0);
    for (int away = 1; away < ranks; away++)
        start_send(out + away * size, size, (rank + away) % ranks, 0);
    wait_for_all();
    for (int away = 1; away < ranks; away++)
        check(in + away * size, size, (rank + ranks - away) % ranks, 0);
}

/* In a small grid a process is its own neighbour, to which it sends nothing. */
static void halo(size_t face)
{
    const struct neighbour *around = prepare_halo(face);
    for (int d = 0; d < NEIGHBOURS; d++)
        if (around[d].rank != rank)
            start_receive(in + around[d].offset, around[d].size, around[d].rank, NEIGHBOURS - 1 - d);
    for (int d = 0; d < NEIGHBOURS; d++)
        if (around[d].rank != rank)
            start_send(out + around[d].offset, around[d].size, around[d].rank, d);
    wait_for_all();
    for (int d = 0; d < NEIGHBOURS; d++)
        if (around[d].rank != rank)
            check(in + around[d].offset, around[d].size, around[d].rank, NEIGHBOURS - 1 - d);
}

static const struct figure figures[] = {{"incast", incast}, {"alltoall", alltoall}, {"halo", halo}};

/* Seconds for a step, from the first process's start to the last one's end. All get the same. */
static double sample(const struct figure *figure, size_t size, long repeats)
{
    take_steps(figure, size, repeats / 2);
    meet();
    shared->starts[rank] = now();
    take_steps(figure, size, repeats);
    shared->ends[rank] = now();
    meet();
    double start = INFINITY, end = 0;
    for (int i = 0; i < ranks; i++)
        start = fmin(start, shared->starts[i]), end = fmax(end, shared->ends[i]);
    meet();
    return (end - start) / repeats;
}

static void check_every_word(const struct figure *figure, size_t size)
{
    whole = true;
    for (current = links; current < links + options.provider_count; current++)
        sample(figure, size, 1);
    whole = false;
}

/* Prints a row: each provider's median, and the median over turns of its ratio to the first's. */
static void compare(const struct figure *figure, size_t size)
{
    double seconds[MOST_PROVIDERS][MOST_TURNS], ratios[MOST_PROVIDERS][MOST_TURNS];
    int count = options.provider_count, turns = options.turns;
    check_every_word(figure, size);
    long repeats = 1;
    /* The first two turns only find how many steps fill a sample. */
    for (int turn = -2; turn < turns; turn++) {
        double slowest = 0;
        int at = turn < 0 ? 0 : turn;
        for (int i = 0; i < count; i++) {
            int provider = turn % 2 ? count - 1 - i : i;
            current = &links[provider];
            slowest = fmax(slowest, seconds[provider][at] = sample(figure, size, repeats));
        }
        for (int i = 0; i < count; i++)
            ratios[i][at] = seconds[i][at] / seconds[0][at];
        repeats = ceil(SAMPLE_SECONDS / slowest);
    }
    check_every_word(figure, size);
    if (rank != 0)
        return;
    printf("| %s %zu B ", figure->name, size);
    for (int i = 0; i < count; i++)
        printf("| %.1f ", median(seconds[i], turns) * 1e6);
    for (int i = 1; i < count; i++)
        printf("| %.2f ", median(ratios[i], turns));
    puts("|");
}

static void print_header(void)
{
    double line = rank < 2 && cores > 1 ? line_seconds(&shared->lines, rank) : 0;
    if (rank != 0)
        return;
    char text[256], *model = "unknown CPU\n";
    FILE *cpus = fopen("/proc/cpuinfo", "r");
    while (cpus && fgets(text, sizeof text, cpus))
        if (!strncmp(text, "model name\t: ", 13)) {
            model = text + 13;
            break;
        }
    printf("%d processes on %d x %s", ranks, cores, model);
    printf("libfabric %d.%d. A bare cache line crosses between the first two in %.3f us.\n\n| Step ",
           FI_MAJOR(fi_version()), FI_MINOR(fi_version()), line * 1e6);
    for (int i = 0; i < options.provider_count; i++)
        printf("| %s, us ", options.providers[i]);
    for (int i = 1; i < options.provider_count; i++)
        printf("| Times faster than %s ", options.providers[i]);
    puts("|");
    for (int i = 0; i < 2 * options.provider_count; i++)
        printf("|---");
    puts("|");
}

static void open_links(void)
{
    for (int i = 0; i < options.provider_count; i++) {
        links[i].domain = open_domain_of(options.providers[i], FI_THREAD_DOMAIN, 0);
        links[i].self = open_endpoints(&links[i].domain, 1);
        memcpy(shared->names[i][rank], links[i].self->name, links[i].self->name_length);
    }
    pthread_barrier_wait(&shared->all);
    for (int i = 0; i < options.provider_count; i++)
        for (int peer = 0; peer < ranks; peer++)
            links[i].peers[peer] = insert(links[i].self, shared->names[i][peer]);
    pthread_barrier_wait(&shared->all);
}

static void be_a_process(void)
{
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    /* So that a sibling may read this process's memory where Yama is on, as an MPI arranges. */
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
    open_links();
    print_header();
    pthread_barrier_wait(&shared->all);
    for (const struct figure *figure = figures; figure < figures + COUNT(figures); figure++)
        for (int i = 0; strstr(options.figures, figure->name) && i < options.size_count; i++)
            compare(figure, options.sizes[i]);
    for (int i = 0; i < options.provider_count; i++) {
        close_endpoints(links[i].self, 1);
        close_domain(&links[i].domain);
    }
    exit(0);
}

static const char USAGE[] =
    "usage: fabric_many [OPTIONS]\n"
    "  --processes N     from 2 to 2048 [default: one for each CPU that this may use]\n"
    "  --figures LIST    [default: incast,alltoall,halo]\n"
    "  --sizes LIST      multiples of 8 B, up to 16M; for a halo, of a face [default: 8,4K,64K]\n"
    "  --providers LIST  up to 4; the first is compared with the others [default: rsmlx,shm]\n"
    "  --turns N         samples behind each median, up to 99 [default: 9]";

/* Reads `100`, `64K` or `1M`. */
static long number(const char *option, const char *text, long least, long most)
{
    char *unit;
    long value = strtol(text, &unit, 10);
    int shift = !*unit ? 0 : !strcasecmp(unit, "k") ? 10 : !strcasecmp(unit, "m") ? 20 : -1;
    REQUIRE(shift >= 0 && value > 0 && value <= most >> shift && value << shift >= least,
            "--%s takes %ld to %ld, not %s", option, least, most, text);
    return value << shift;
}

static void read_options(int argc, char **argv)
{
    static const struct option known[] = {
        {"processes", 1, 0, 'n'}, {"figures", 1, 0, 'f'}, {"sizes", 1, 0, 's'},
        {"providers", 1, 0, 'p'}, {"turns", 1, 0, 't'},   {"help", 0, 0, 'h'},  {0},
    };
    char *sizes = "8,4K,64K", *providers = "rsmlx,shm", *word;
    options = (struct options){.processes = cores, .turns = 9, .figures = "incast,alltoall,halo"};
    for (int option; (option = getopt_long(argc, argv, "", known, NULL)) != -1;)
        switch (option) {
        case 'n': options.processes = number("processes", optarg, 2, MOST_PROCESSES); break;
        case 't': options.turns = number("turns", optarg, 1, MOST_TURNS); break;
        case 'f': options.figures = optarg; break;
        case 's': sizes = optarg; break;
        case 'p': providers = optarg; break;
        default: fprintf(option == 'h' ? stdout : stderr, "%s\n", USAGE); exit(option != 'h');
        }
    REQUIRE(optind == argc && options.processes >= 2, "%s", USAGE);
    for (char *list = strdup(options.figures); (word = strsep(&list, ","));)
        for (const struct figure *figure = figures; strcmp(figure->name, word);)
            REQUIRE(++figure < figures + COUNT(figures), "there is no figure named %s", word);
    for (char *list = strdup(sizes); (word = strsep(&list, ","));) {
        size_t size = number("sizes", word, 8, 16 << 20);
        REQUIRE(size % 8 == 0 && options.size_count < MOST_SIZES, "--sizes takes up to 16 multiples of 8");
        options.sizes[options.size_count++] = size;
    }
    for (char *list = strdup(providers); (word = strsep(&list, ","));) {
        REQUIRE(options.provider_count < MOST_PROVIDERS, "--providers takes up to 4 names");
        if (strcasecmp(word, "shm") || options.processes <= SHM_PEERS)
            options.providers[options.provider_count++] = word;
        else
            printf("libfabric's shm is not run: it stops at %d peers.\n", SHM_PEERS);
    }
    REQUIRE(options.provider_count > 0, "no provider is left to run");
}

/* Returns whether all of them succeeded. The others would wait for ever for one that failed. */
static bool wait_for_processes(pid_t *children)
{
    bool failed = false;
    int status;
    for (pid_t ended; (ended = wait(&status)) > 0; failed |= status != 0)
        for (int i = 0; i < ranks; i++)
            if (children[i] == ended) {
                children[i] = 0;
                if (status && !failed)
                    fprintf(stderr, "process %d failed with wait status %#x\n", i, status);
            } else if (children[i] && status && !failed) {
                kill(children[i], SIGTERM);
            }
    return !failed;
}

int main(int argc, char **argv)
{
    cpu_set_t allowed;
    REQUIRE(!sched_getaffinity(0, sizeof allowed, &allowed), "no CPUs: %s", strerror(errno));
    cores = CPU_COUNT(&allowed);
    setlinebuf(stdout);
    read_options(argc, argv);
    ranks = options.processes;
    /* The plugin lies beside this program, and the options choose the providers. */
    setenv("FI_PROVIDER_PATH", dirname(realpath("/proc/self/exe", NULL)), 0);
    unsetenv("FI_PROVIDER");

    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    REQUIRE(shared != MAP_FAILED, "cannot share memory: %s", strerror(errno));
    init_shared_barrier(&shared->all, ranks);
    static pid_t children[MOST_PROCESSES];
    for (int cpu = -1; rank < ranks; rank++) {
        do
            cpu = (cpu + 1) % CPU_SETSIZE;
        while (!CPU_ISSET(cpu, &allowed));
        REQUIRE((children[rank] = fork()) >= 0, "cannot fork: %s", strerror(errno));
        if (!children[rank]) {
            pin_to(cpu);
            be_a_process();
        }
    }
    return !wait_for_processes(children);
}
