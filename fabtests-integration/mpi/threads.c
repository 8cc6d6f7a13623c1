/* MPI_THREAD_MULTIPLE: several threads of each rank send, probe and receive at once. */
#include <pthread.h>

#include "check.h"

enum { THREADS = 4 };

/* Each thread has a tag of its own, and takes every other message through a matched probe. */
static void *exchange(void *argument)
{
    const int tag = (int)(intptr_t)argument, rounds = PROTOCOLS + 1 + scaled(30);
    for (int round = 0; round < rounds; round++) {
        int length = protocol_length(round + round / PROTOCOLS + tag), number = round * THREADS + tag;
        char *out = make_message(length, seed(rank, next_rank(), number)), *in = allocate(length);
        MPI_Request send;
        MPI_Status status;
        MPI_Isend(out, length, MPI_BYTE, next_rank(), tag, WORLD, &send);
        if (round % 2) {
            MPI_Message claimed;
            MPI_Mprobe(MPI_ANY_SOURCE, tag, WORLD, &claimed, &status);
            MPI_Mrecv(in, length, MPI_BYTE, &claimed, &status);
        } else {
            MPI_Recv(in, length, MPI_BYTE, previous_rank(), tag, WORLD, &status);
        }
        CHECK_RECEIVED(in, length, seed(previous_rank(), rank, number), &status);
        MPI_Wait(&send, MPI_STATUS_IGNORE);
        free(out);
        free(in);
    }
    return NULL;
}

int main(int argc, char **argv)
{
    pthread_t threads[THREADS];
    start(argc, argv, MPI_THREAD_MULTIPLE);
    for (intptr_t i = 0; i < THREADS; i++)
        CHECK(!pthread_create(&threads[i], NULL, exchange, (void *)i), "cannot start a thread");
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    return finish("threads");
}
