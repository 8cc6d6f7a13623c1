/* Every rank sends to every other: `--rounds N` times (default 1), `--bytes N` each (default 64). */
#include "check.h"

int main(int argc, char **argv)
{
    start(argc, argv, MPI_THREAD_SINGLE);
    const size_t length = number_option("--bytes", 64), slot = length + 1;
    MPI_Request *requests = allocate(2 * ranks * sizeof *requests);
    MPI_Status *statuses = allocate(2 * ranks * sizeof *statuses);

    for (int round = 0; round < number_option("--rounds", 1); round++) {
        char *out = allocate(slot * ranks), *in = allocate(slot * ranks);
        /* Everything is posted at once: with more ranks than cores, each wait costs a trip round the scheduler. */
        for (int from = 0; from < ranks; from++)
            MPI_Irecv(in + from * slot, length, MPI_BYTE, from, round, WORLD, &requests[from]);
        for (int step = 0; step < ranks; step++) {
            int to = (rank + step) % ranks;
            fill(out + to * slot, length, seed(rank, to, round));
            MPI_Isend(out + to * slot, length, MPI_BYTE, to, round, WORLD, &requests[ranks + to]);
        }
        MPI_Waitall(2 * ranks, requests, statuses);
        for (int from = 0; from < ranks; from++)
            CHECK_RECEIVED(in + from * slot, (int)length, seed(from, rank, round), &statuses[from]);
        free(out);
        free(in);
    }
    return finish("all_pairs");
}
