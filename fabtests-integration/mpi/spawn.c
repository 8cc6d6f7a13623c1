/* MPI_Comm_spawn: parents and children, who learn each other's addresses late, exchange all pairs. */
#include "check.h"

enum { CHILDREN = 2 };

int main(int argc, char **argv)
{
    MPI_Comm other;
    int peers;
    start(argc, argv, MPI_THREAD_SINGLE);
    MPI_Comm_get_parent(&other);
    const int is_child = other != MPI_COMM_NULL;
    if (!is_child)
        MPI_Comm_spawn(argv[0], argv + 1, CHILDREN, MPI_INFO_NULL, 0, WORLD, &other, MPI_ERRCODES_IGNORE);
    MPI_Comm_remote_size(other, &peers);
    CHECK(is_child || peers == CHILDREN, "spawned %d children", peers);

    for (int i = 0; i < PROTOCOLS; i++) {
        /* Both sides walk the pairs in one order, so none waits on a pair that the other has yet to reach. */
        for (int peer = 0; peer < peers; peer++) {
            int length = protocol_length(i);
            char *out = make_message(length, seed(rank, peer, 2 * i + is_child)), *in = allocate(length);
            MPI_Status status;
            MPI_Sendrecv(out, length, MPI_BYTE, peer, i, in, length, MPI_BYTE, peer, i, other, &status);
            CHECK_RECEIVED(in, length, seed(peer, rank, 2 * i + !is_child), &status);
            free(out);
            free(in);
        }
    }
    MPI_Comm_disconnect(&other);
    if (!is_child)
        return finish("spawn");
    MPI_Finalize();
    return 0;
}
