/* The last rank computes for `--seconds N` (default 3), with no MPI call, while the others
 * send it a message each and go on to MPI_Finalize. It must still get them all, and nobody
 * may take its silence for death.
 */
#include <unistd.h>

#include "check.h"

int main(int argc, char **argv)
{
    enum { LENGTH = 32 };
    start(argc, argv, MPI_THREAD_SINGLE);
    const int last = ranks - 1;
    MPI_Barrier(WORLD);
    if (rank != last) {
        char out[LENGTH];
        MPI_Send(fill(out, LENGTH, seed(rank, last, 0)), LENGTH, MPI_BYTE, last, 0, WORLD);
        MPI_Finalize();
        return 0;
    }

    /* To the provider, sleeping and computing are the same absence of progress calls. */
    for (double end = seconds() + number_option("--seconds", 3); seconds() < end;)
        sleep(1);
    for (int from = 0; from < last; from++) {
        char *in = allocate(LENGTH);
        MPI_Status status;
        MPI_Recv(in, LENGTH, MPI_BYTE, from, 0, WORLD, &status);
        CHECK_RECEIVED(in, LENGTH, seed(from, last, 0), &status);
        free(in);
    }
    MPI_Finalize();
    puts("PASS straggler");
    return 0;
}
