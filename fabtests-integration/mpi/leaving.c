/* Rank 0 has a message under way when one of the two ranks enters MPI_Finalize.
 *
 * With `--case stray` it is a short one that nobody receives, sent after rank 1 has gone.
 * With `--case freed` it is a long one whose request is freed, and rank 1 receives it late.
 */
#include <unistd.h>

#include "check.h"

int main(int argc, char **argv)
{
    enum { LENGTH = 4 * MIB };
    start(argc, argv, MPI_THREAD_SINGLE);
    const int stray = !strcmp(option("--case"), "stray");
    char *data = allocate(LENGTH);
    MPI_Barrier(WORLD);
    if (rank == !stray)
        sleep(1);
    if (rank == 0 && stray) {
        for (int i = 0; i < 100; i++, usleep(1000))
            MPI_Send(data, 8, MPI_BYTE, 1, 0, WORLD);
    } else if (rank == 0) {
        MPI_Request request;
        MPI_Isend(fill(data, LENGTH, seed(0, 1, 0)), LENGTH, MPI_BYTE, 1, 0, WORLD, &request);
        MPI_Request_free(&request);
    } else if (!stray) {
        MPI_Status status;
        MPI_Recv(data, LENGTH, MPI_BYTE, 0, 0, WORLD, &status);
        CHECK_RECEIVED(data, LENGTH, seed(0, 1, 0), &status);
    }
    MPI_Finalize();
    if (rank == !stray)
        puts("PASS leaving");
    return 0;
}
