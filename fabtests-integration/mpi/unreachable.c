/* Rank 0 needs rank 1 and cannot reach it, while the launcher sees nothing wrong. The job must end.
 *
 *   --call NAME   what rank 0 does: short, any, long, receive or barrier
 */
#include "check.h"

#include <unistd.h>

int main(int argc, char **argv)
{
    static char data[4 * MIB];
    start(argc, argv, MPI_THREAD_SINGLE);
    const char *call = option("--call");
    while (rank == 1)
        pause();

    if (!strcmp(call, "barrier"))
        MPI_Barrier(WORLD);
    else if (strcmp(call, "receive"))
        MPI_Send(data, strcmp(call, "long") ? 8 : sizeof data, MPI_BYTE, 1, 0, WORLD);
    MPI_Recv(data, 8, MPI_BYTE, strcmp(call, "any") ? 1 : MPI_ANY_SOURCE, 0, WORLD, MPI_STATUS_IGNORE);
    CHECK(0, "a message came from a rank that sent none");
}
