/* All ranks keep exchanging checked messages of every length while rank 0 runs `--command TEXT`
 * in a shell. `--rounds N` (default 30) come before it starts, and as many after it has ended.
 */
#include <poll.h>

#include "check.h"

static void exchange(int round)
{
    const int length = protocol_length(round);
    for (int step = 1; step < ranks; step++) {
        const int to = (rank + step) % ranks, from = (rank + ranks - step) % ranks;
        char *out = make_message(length, seed(rank, to, round)), *in = allocate(length);
        MPI_Status status;
        MPI_Sendrecv(out, length, MPI_BYTE, to, 0, in, length, MPI_BYTE, from, 0, WORLD, &status);
        CHECK_RECEIVED(in, length, seed(from, rank, round), &status);
        free(out);
        free(in);
    }
}

/* The command prints nothing, so its pipe becomes readable when it ends. */
static int has_ended(FILE *command)
{
    struct pollfd output = {.fd = fileno(command), .events = POLLIN};
    return poll(&output, 1, 0) > 0;
}

/* Gives every rank the value of rank 0. Intel MPI can loop for ever over its own error codes when
 * transfers fail inside MPI_Bcast, so this is no collective. */
static void share(int *value)
{
    for (int to = 1; rank == 0 && to < ranks; to++)
        MPI_Send(value, 1, MPI_INT, to, 1, WORLD);
    if (rank != 0)
        MPI_Recv(value, 1, MPI_INT, 0, 1, WORLD, MPI_STATUS_IGNORE);
}

int main(int argc, char **argv)
{
    start(argc, argv, MPI_THREAD_SINGLE);
    const int rounds = number_option("--rounds", 30);
    int round = 0;
    while (round < rounds)
        exchange(round++);

    MPI_Barrier(WORLD);
    FILE *command = rank == 0 ? popen(option("--command"), "r") : NULL;
    CHECK(rank != 0 || command, "the command did not start");
    for (int ended = 0; !ended; share(&ended)) {
        exchange(round++);
        ended = command && has_ended(command);
    }
    CHECK(!command || pclose(command) == 0, "the command failed");

    for (int last = round + rounds; round < last;)
        exchange(round++);
    return finish("disturbed");
}
