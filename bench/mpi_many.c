/* The patterns of applications, on any number of ranks of one host.
 *
 * Rank 0 reads lines of `FIGURE SIZE REPEATS`, and answers each with
 *
 *     sample SECONDS_PER_STEP LINE_BEFORE LINE_AFTER CORES
 *
 * CORES is how many the job had on average. Between samples every rank sleeps outside MPI, so that
 * several jobs can take turns on the same cores.
 */
#include "line.h"
#include "patterns.h"
#include "share.h"

enum { WINDOW = 64, LONGEST_BURST = 1000, BURST_BYTES = 4 << 20 };
#define WORLD MPI_COMM_WORLD

static struct {
    struct lines lines;
    pthread_barrier_t all, first_two;
    char order[80];
} *shared;

/* The other of two neighbouring ranks, which have different cores. The last of an odd number has none. */
static int partner;
static MPI_Request *requests;
/* Point-to-point messages to other ranks, to hold against the stack's counters. */
static long sent;

static void start_send(char *bytes, size_t size, int to, int slot, MPI_Request *request)
{
    write_message(bytes, size, seed_of(step, rank, slot));
    MPI_Isend(bytes, size, MPI_BYTE, to, slot, WORLD, request);
    sent += to != rank;
}

static void wait_for_all(int count)
{
    /* Through a variable, or GCC takes MPICH's constant for an array of no length. */
    MPI_Status *volatile ignore = MPI_STATUSES_IGNORE;
    MPI_Waitall(count, requests, ignore);
}

static void answer(int to)
{
    MPI_Send(NULL, 0, MPI_BYTE, to, 0, WORLD);
    sent++;
}

static void await_answer(int from) { MPI_Recv(NULL, 0, MPI_BYTE, from, 0, WORLD, MPI_STATUS_IGNORE); }

/* Every other rank sends rank 0 a window of messages, and is answered. */
static void incast(size_t size)
{
    int count = (ranks - 1) * INCAST_WINDOW;
    reserve_buffers(INCAST_WINDOW * size, rank == 0 ? count * size : 0);
    if (rank != 0) {
        for (int slot = 0; slot < INCAST_WINDOW; slot++)
            start_send(out + slot * size, size, 0, slot, &requests[slot]);
        wait_for_all(INCAST_WINDOW);
        return await_answer(0);
    }
    for (int i = 0; i < count; i++)
        MPI_Irecv(in + i * size, size, MPI_BYTE, 1 + i / INCAST_WINDOW, i % INCAST_WINDOW, WORLD,
                  &requests[i]);
    wait_for_all(count);
    for (int to = 1; to < ranks; to++)
        answer(to);
    for (int i = 0; i < count; i++)
        check(in + i * size, size, 1 + i / INCAST_WINDOW, i % INCAST_WINDOW);
}

static void alltoall(size_t size)
{
    reserve_buffers(ranks * size, ranks * size);
    for (int to = 0; to < ranks; to++)
        write_message(out + to * size, size, seed_of(step, rank, to));
    MPI_Alltoall(out, size, MPI_BYTE, in, size, MPI_BYTE, WORLD);
    for (int from = 0; from < ranks; from++)
        check(in + from * size, size, from, rank);
}

static void halo(size_t face)
{
    const struct neighbour *around = prepare_halo(face);
    for (int d = 0; d < NEIGHBOURS; d++)
        MPI_Irecv(in + around[d].offset, around[d].size, MPI_BYTE, around[d].rank, NEIGHBOURS - 1 - d,
                  WORLD, &requests[d]);
    for (int d = 0; d < NEIGHBOURS; d++)
        start_send(out + around[d].offset, around[d].size, around[d].rank, d,
                   &requests[NEIGHBOURS + d]);
    wait_for_all(2 * NEIGHBOURS);
    for (int d = 0; d < NEIGHBOURS; d++)
        check(in + around[d].offset, around[d].size, around[d].rank, NEIGHBOURS - 1 - d);
}

static void allreduce(size_t size)
{
    reserve_buffers(size, size);
    write_message(out, size, seed_of(step, rank, 0));
    MPI_Allreduce(out, in, size / 8, MPI_UINT64_T, MPI_SUM, WORLD);
    uint64_t sum = ranks * seed_of(step, 0, 0) + seed_of(0, ranks * (ranks - 1) / 2, 0);
    check_message(in, size, sum, ranks);
}

/* The root moves on with each step. */
static void broadcast(size_t size)
{
    int root = step % ranks;
    reserve_buffers(size, size);
    if (rank == root)
        write_message(out, size, seed_of(step, root, 0));
    MPI_Bcast(rank == root ? out : in, size, MPI_BYTE, root, WORLD);
    if (rank != root)
        check(in, size, root, 0);
}

/* Partners send each other a window of messages at once. */
static void window(size_t size)
{
    if (partner == ranks)
        return;
    reserve_buffers(WINDOW * size, WINDOW * size);
    for (int slot = 0; slot < WINDOW; slot++)
        MPI_Irecv(in + slot * size, size, MPI_BYTE, partner, slot, WORLD, &requests[slot]);
    for (int slot = 0; slot < WINDOW; slot++)
        start_send(out + slot * size, size, partner, slot, &requests[WINDOW + slot]);
    wait_for_all(2 * WINDOW);
    for (int slot = 0; slot < WINDOW; slot++)
        check(in + slot * size, size, partner, slot);
}

static int burst_of(size_t size)
{
    return size * LONGEST_BURST <= BURST_BYTES ? LONGEST_BURST : (BURST_BYTES + size - 1) / size;
}

/* One partner sends the other a burst with blocking calls, and is answered. Half of the pairs
 * send upwards, so that senders and receivers are spread over the cores. */
static void stream(size_t size)
{
    if (partner == ranks)
        return;
    bool sends = rank % 2 == rank / 2 % 2;
    reserve_buffers(size, size);
    for (int slot = burst_of(size); slot--;)
        if (sends) {
            write_message(out, size, seed_of(step, rank, slot));
            MPI_Send(out, size, MPI_BYTE, partner, 0, WORLD);
            sent++;
        } else {
            MPI_Recv(in, size, MPI_BYTE, partner, 0, WORLD, MPI_STATUS_IGNORE);
            check(in, size, partner, slot);
        }
    sends ? await_answer(partner) : answer(partner);
}

static const struct figure figures[] = {
    {"incast", incast},       {"alltoall", alltoall}, {"halo", halo},     {"allreduce", allreduce},
    {"broadcast", broadcast}, {"window", window},     {"stream", stream},
};

/* Ranks 0 and 1 time the line while the others sleep. */
static double time_line(void)
{
    if (rank > 1)
        return 0;
    pthread_barrier_wait(&shared->first_two);
    return line_seconds(&shared->lines, rank);
}

/* A sample lasts from the first rank's start to the last rank's end. With no repeats there is only
 * one step, which checks every word. */
static void sample(const struct figure *figure, size_t size, long repeats)
{
    double before = time_line();
    pthread_barrier_wait(&shared->all);
    /* Another job has had the caches. */
    take_steps(figure, size, repeats / 2);
    MPI_Barrier(WORLD);
    double used = -cpu_seconds();
    /* The steps, and then those with the barriers around them, each as minus its start and its end. */
    double span[] = {0, 0, -now(), 0};
    MPI_Barrier(WORLD);
    whole = repeats == 0;
    span[0] = -now();
    take_steps(figure, size, repeats + whole);
    span[1] = now();
    whole = false;
    MPI_Barrier(WORLD);
    used += cpu_seconds();
    span[3] = now();
    MPI_Allreduce(MPI_IN_PLACE, span, COUNT(span), MPI_DOUBLE, MPI_MAX, WORLD);
    MPI_Allreduce(MPI_IN_PLACE, &used, 1, MPI_DOUBLE, MPI_SUM, WORLD);
    pthread_barrier_wait(&shared->all);
    double after = time_line();
    if (rank == 0) {
        printf("sample %.5g %.4g %.4g %.4g\n", (span[0] + span[1]) / (repeats ?: 1), before, after,
               used / (span[2] + span[3]));
        fflush(stdout);
    }
}

/* Returns false at the end of the input. */
static bool serve_one(void)
{
    if (rank == 0 && !fgets(shared->order, sizeof shared->order, stdin))
        shared->order[0] = 0;
    pthread_barrier_wait(&shared->all);
    if (!shared->order[0])
        return false;
    char name[sizeof shared->order];
    size_t size;
    long repeats;
    REQUIRE(sscanf(shared->order, "%s %zu %ld", name, &size, &repeats) == 3 && size && size % 8 == 0,
            "expected a figure, a multiple of 8 bytes and a count: %s", shared->order);
    const struct figure *figure = figures;
    while (strcmp(figure->name, name))
        REQUIRE(++figure < figures + COUNT(figures), "there is no figure named %s", name);
    sample(figure, size, repeats);
    return true;
}

int main(void)
{
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    REQUIRE(ranks > 1, "this takes at least two ranks");
    partner = rank ^ 1;
    pin_in_rotation(rank);
    requests = resident((ranks * INCAST_WINDOW + 2 * WINDOW) * sizeof *requests);
    shared = share_memory(sizeof *shared, rank);
    if (rank == 0) {
        init_shared_barrier(&shared->all, ranks);
        init_shared_barrier(&shared->first_two, 2);
    }
    MPI_Barrier(WORLD);
    while (serve_one()) {}
    MPI_Allreduce(MPI_IN_PLACE, &sent, 1, MPI_LONG, MPI_SUM, WORLD);
    if (rank == 0)
        report("sent", sent);
    MPI_Finalize();
}
