/* Starts and ends MPI, and sends nothing of its own. */
#include "check.h"

int main(int argc, char **argv)
{
    start(argc, argv, MPI_THREAD_SINGLE);
    MPI_Finalize();
    if (rank == 0)
        puts("PASS hello");
    return 0;
}
