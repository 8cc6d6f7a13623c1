/* Collectives, at lengths that make the MPI change algorithm and the provider change protocol. */
#include "check.h"

static void broadcast(void)
{
    for (int i = 0; i < PROTOCOLS; i++) {
        int length = protocol_length(i), root = i % ranks;
        char *buffer = rank == root ? make_message(length, seed(root, 0, i)) : allocate(length);
        MPI_Bcast(buffer, length, MPI_BYTE, root, WORLD);
        CHECK_BYTES(buffer, length, seed(root, 0, i));
        free(buffer);
    }
}

/* Rank r gives (r + 1) * (index + 1), so a sum over the first n ranks has a closed form. */
static void check_sums(const int64_t *sums, int count, int64_t n)
{
    for (int i = 0; i < count; i++)
        CHECK(sums[i] == (i + 1) * n * (n + 1) / 2, "element %d of %d is %lld", i, count, (long long)sums[i]);
}

static void reductions(void)
{
    for (int i = 1; i < PROTOCOLS; i++) {
        int count = protocol_length(i) / 8, root = i % ranks;
        int64_t *mine = allocate(count * 8), *sums = allocate(count * 8);
        MPI_Request request;
        for (int at = 0; at < count; at++)
            mine[at] = (int64_t)(rank + 1) * (at + 1);

        MPI_Allreduce(mine, sums, count, MPI_INT64_T, MPI_SUM, WORLD);
        check_sums(sums, count, ranks);
        MPI_Scan(mine, memset(sums, 0, count * 8), count, MPI_INT64_T, MPI_SUM, WORLD);
        check_sums(sums, count, rank + 1);
        MPI_Reduce(mine, memset(sums, 0, count * 8), count, MPI_INT64_T, MPI_SUM, root, WORLD);
        if (rank == root)
            check_sums(sums, count, ranks);
        MPI_Iallreduce(mine, memset(sums, 0, count * 8), count, MPI_INT64_T, MPI_SUM, WORLD, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        check_sums(sums, count, ranks);
        free(mine);
        free(sums);
    }
}

static void exchanges(void)
{
    for (int i = 0; i < PROTOCOLS; i++) {
        const size_t length = protocol_length(i), all = length * ranks;
        const int root = i % ranks;
        char *out = allocate(all), *in = allocate(all);
        for (int to = 0; to < ranks; to++)
            fill(out + to * length, length, seed(rank, to, i));

        MPI_Alltoall(out, length, MPI_BYTE, in, length, MPI_BYTE, WORLD);
        for (int from = 0; from < ranks; from++)
            CHECK_BYTES(in + from * length, length, seed(from, rank, i));
        MPI_Allgather(out, length, MPI_BYTE, memset(in, 0, all), length, MPI_BYTE, WORLD);
        for (int from = 0; from < ranks; from++)
            CHECK_BYTES(in + from * length, length, seed(from, 0, i));
        MPI_Gather(out + length, length, MPI_BYTE, memset(in, 0, all), length, MPI_BYTE, root, WORLD);
        for (int from = 0; rank == root && from < ranks; from++)
            CHECK_BYTES(in + from * length, length, seed(from, 1, i));
        MPI_Scatter(out, length, MPI_BYTE, memset(in, 0, all), length, MPI_BYTE, root, WORLD);
        CHECK_BYTES(in, length, seed(root, rank, i));
        free(out);
        free(in);
    }
}

/* Two communicators at once, with ranks that differ from the world's. */
static void split_communicators(void)
{
    MPI_Comm half;
    MPI_Comm_split(WORLD, rank % 2, -rank, &half);
    for (int round = 0; round < scaled(100); round++) {
        int mine = rank + round, sum, expected = 0;
        for (int member = rank % 2; member < ranks; member += 2)
            expected += member + round;
        MPI_Allreduce(&mine, &sum, 1, MPI_INT, MPI_SUM, half);
        CHECK(sum == expected, "round %d summed to %d, not %d", round, sum, expected);
    }
    MPI_Comm_free(&half);
}

int main(int argc, char **argv)
{
    const struct step steps[] = {STEP(broadcast), STEP(reductions), STEP(exchanges), STEP(split_communicators)};
    start(argc, argv, MPI_THREAD_SINGLE);
    run_steps(steps, COUNT(steps));
    return finish("collectives");
}
