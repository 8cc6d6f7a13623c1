/* Latency, message rate and bandwidth between two ranks, for `rsmlx qualify`.
 *
 * Rank 0 prints "figure NAME VALUE" in seconds, messages a second or bytes a second. Each is the
 * median of several samples. `--setenv NAME=VALUE` sets a variable before the MPI starts, which
 * works under every launcher.
 */
#include "check.h"

#define SAMPLES 5
#define SAMPLE_MS 200
#define WINDOW 64
#define WINDOW_BYTES (8 * MIB)

/* Rank 0 sends `window` messages at once, each from its own buffer, and rank 1 answers the last. */
struct exchange {
    int length, window, answer_length;
    char *messages, *answer;
};

static void exchange_once(const struct exchange *it)
{
    MPI_Request requests[WINDOW];
    MPI_Status statuses[WINDOW];
    for (int i = 0; i < it->window; i++) {
        char *message = it->messages + (size_t)i * it->length;
        if (rank == 0)
            MPI_Isend(message, it->length, MPI_BYTE, 1, 0, WORLD, &requests[i]);
        else
            MPI_Irecv(message, it->length, MPI_BYTE, 0, 0, WORLD, &requests[i]);
    }
    MPI_Waitall(it->window, requests, statuses);
    if (rank == 0)
        MPI_Recv(it->answer, it->answer_length, MPI_BYTE, 1, 0, WORLD, statuses);
    else
        MPI_Send(it->answer, it->answer_length, MPI_BYTE, 0, 0, WORLD);
}

/* Both ranks get rank 0's time, so they make the same choices. */
static double time_rounds(const struct exchange *it, long rounds)
{
    MPI_Barrier(WORLD);
    double began = seconds();
    for (long round = 0; round < rounds; round++)
        exchange_once(it);
    double elapsed = seconds() - began;
    MPI_Bcast(&elapsed, 1, MPI_DOUBLE, 0, WORLD);
    return elapsed;
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Seconds for one exchange. */
static double measure(int length, int window, int answer_length)
{
    const size_t total = (size_t)length * window;
    const uint32_t message = seed(0, 1, length + window);
    struct exchange it = {length, window, answer_length,
                          rank == 0 ? make_message(total, message) : allocate(total), allocate(answer_length)};

    /* The first exchange may connect and register. Finding a sample's length warms up the rest,
     * and one slow try does not end the search. */
    exchange_once(&it);
    const double wanted = scaled(SAMPLE_MS) * 1e-3;
    long rounds = 1;
    while (time_rounds(&it, rounds) < wanted || time_rounds(&it, rounds) < wanted)
        rounds *= 2;

    if (rank == 1)
        memset(it.messages, UNTOUCHED, total);
    double samples[SAMPLES];
    for (int i = 0; i < SAMPLES; i++)
        samples[i] = time_rounds(&it, rounds) / rounds;
    CHECK_BYTES(it.messages, total, message);
    free(it.messages);
    free(it.answer);
    qsort(samples, SAMPLES, sizeof *samples, ascending);
    return samples[SAMPLES / 2];
}

/* A figure appears only once both ranks have checked their data. */
static void print_figure(const char *name, int length, double value)
{
    MPI_Barrier(WORLD);
    if (rank == 0)
        printf("figure %s-%d %g\n", name, length, value);
    fflush(stdout);
}

int main(int argc, char **argv)
{
    for (int i = 1; i + 1 < argc; i++)
        if (!strcmp(argv[i], "--setenv"))
            putenv(argv[i + 1]);
    start(argc, argv, MPI_THREAD_SINGLE);
    CHECK(ranks == 2, "needs 2 ranks, and has %d", ranks);

    char host[MPI_MAX_PROCESSOR_NAME] = "", other[MPI_MAX_PROCESSOR_NAME];
    int host_length;
    MPI_Get_processor_name(host, &host_length);
    MPI_Sendrecv(host, sizeof host, MPI_CHAR, 1 - rank, 0, other, sizeof other, MPI_CHAR, 1 - rank, 0, WORLD,
                 MPI_STATUS_IGNORE);
    if (rank == 0)
        printf("from %s to %s\n", host, other);

    print_figure("latency", 8, measure(8, 1, 8) / 2);
    print_figure("rate", 8, WINDOW / measure(8, WINDOW, 0));
    const int lengths[] = {8 * KIB, 64 * KIB, MIB};
    for (int i = 0; i < COUNT(lengths); i++) {
        int window = (scaled(WINDOW_BYTES) + lengths[i] - 1) / lengths[i];
        window = window < WINDOW ? window : WINDOW;
        print_figure("bandwidth", lengths[i], (double)lengths[i] * window / measure(lengths[i], window, 0));
    }
    return finish("speed");
}
