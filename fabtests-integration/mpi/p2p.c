/* Sends and receives: every length, order across lengths, wildcards and datatypes. */
#include "check.h"

static void pass_round_the_ring(int length, int number)
{
    char *out = make_message(length, seed(rank, next_rank(), number)), *in = allocate(length);
    MPI_Status status;
    MPI_Sendrecv(out, length, MPI_BYTE, next_rank(), 1, in, length, MPI_BYTE, previous_rank(), 1, WORLD, &status);
    CHECK_RECEIVED(in, length, seed(previous_rank(), rank, number), &status);
    free(out);
    free(in);
}

/* Each small length, then either side of each power of two, where protocols change. */
static void every_length(void)
{
    for (int length = 0; length <= 72 + scaled(256); length++)
        pass_round_the_ring(length, length);
    for (int power = 128; power <= 256 * KIB + scaled(8 * MIB); power *= 2)
        for (int length = power - 1; length <= power + 1; length++)
            pass_round_the_ring(length, length);
}

/* Messages with one tag must match in the order sent, though a short one could overtake a long one. */
static void in_order(int posted_first)
{
    enum { MESSAGES = 3 * PROTOCOLS };
    const int room = protocol_length(PROTOCOLS - 1);
    char *out[MESSAGES], *in[MESSAGES];
    MPI_Request sends[MESSAGES], receives[MESSAGES];
    MPI_Status statuses[MESSAGES];

    for (int phase = 0; phase < 2; phase++) {
        for (int i = 0; i < MESSAGES; i++) {
            int length = protocol_length(5 * i + 5);
            if (phase == posted_first) {
                out[i] = make_message(length, seed(rank, next_rank(), i));
                MPI_Isend(out[i], length, MPI_BYTE, next_rank(), 2, WORLD, &sends[i]);
            } else {
                in[i] = allocate(room);
                MPI_Irecv(in[i], room, MPI_BYTE, previous_rank(), 2, WORLD, &receives[i]);
            }
        }
        MPI_Barrier(WORLD);
    }
    MPI_Waitall(MESSAGES, sends, statuses);
    MPI_Waitall(MESSAGES, receives, statuses);
    for (int i = 0; i < MESSAGES; i++) {
        CHECK_RECEIVED(in[i], protocol_length(5 * i + 5), seed(previous_rank(), rank, i), &statuses[i]);
        free(out[i]);
        free(in[i]);
    }
}

static void order_when_posted_first(void) { in_order(1); }
static void order_when_sent_first(void) { in_order(0); }

/* More messages than any ring or window holds, taken last first. */
static void deep_queue_in_reverse(void)
{
    const int depth = 100 + scaled(3000);
    uint32_t *out = allocate(depth * sizeof *out), in;
    MPI_Request *sends = allocate(depth * sizeof *sends);
    for (int i = 0; i < depth; i++) {
        out[i] = seed(rank, next_rank(), i);
        MPI_Isend(&out[i], 1, MPI_UINT32_T, next_rank(), i, WORLD, &sends[i]);
    }
    for (int i = depth - 1; i >= 0; i--) {
        MPI_Recv(&in, 1, MPI_UINT32_T, previous_rank(), i, WORLD, MPI_STATUS_IGNORE);
        CHECK(in == seed(previous_rank(), rank, i), "tag %d carried another message", i);
    }
    for (int i = 0; i < depth; i++)
        MPI_Wait(&sends[i], MPI_STATUS_IGNORE);
    free(out);
    free(sends);
}

/* Everyone sends to rank 0, whose wildcard must report source and tag, and keep each sender's order. */
static void wildcards(void)
{
    const int each = PROTOCOLS + scaled(30);
    if (rank != 0) {
        for (int i = 0; i < each; i++) {
            char *out = make_message(protocol_length(i), seed(rank, 0, i));
            MPI_Send(out, protocol_length(i), MPI_BYTE, 0, i, WORLD);
            free(out);
        }
        return;
    }
    const int room = protocol_length(PROTOCOLS - 1);
    int *expected = calloc(ranks, sizeof *expected);
    for (int i = 0; i < each * (ranks - 1); i++) {
        char *in = allocate(room);
        MPI_Status status;
        MPI_Recv(in, room, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        int from = status.MPI_SOURCE, number = expected[from]++;
        CHECK(status.MPI_TAG == number, "from rank %d, tag %d came before %d", from, status.MPI_TAG, number);
        CHECK_RECEIVED(in, protocol_length(number), seed(from, 0, number), &status);
        free(in);
    }
    free(expected);
}

/* All of these receives fit every message, so they must fill in the order posted. */
static void oldest_receive_wins(void)
{
    enum { RECEIVES = 64 };
    int in[RECEIVES];
    MPI_Request receives[RECEIVES];
    MPI_Status statuses[RECEIVES];
    MPI_Comm quiet;
    MPI_Comm_dup(WORLD, &quiet);
    for (int i = 0; i < RECEIVES; i++)
        MPI_Irecv(&in[i], 1, MPI_INT, i % 2 ? MPI_ANY_SOURCE : previous_rank(), i % 3 ? 7 : MPI_ANY_TAG, quiet,
                  &receives[i]);
    MPI_Barrier(WORLD);
    for (int i = 0; i < RECEIVES; i++)
        MPI_Send(&i, 1, MPI_INT, next_rank(), 7, quiet);
    MPI_Waitall(RECEIVES, receives, statuses);
    for (int i = 0; i < RECEIVES; i++)
        CHECK(in[i] == i, "receive %d took message %d", i, in[i]);
    MPI_Comm_free(&quiet);
}

/* Blocks with gaps between them, and different gaps at the two ends. */
static void strided(int blocks, int block)
{
    const int out_stride = block + 3, in_stride = block + 16;
    unsigned char *out = allocate((size_t)blocks * out_stride), *in = allocate((size_t)blocks * in_stride);
    MPI_Datatype out_type, in_type;
    MPI_Type_vector(blocks, block, out_stride, MPI_BYTE, &out_type);
    MPI_Type_vector(blocks, block, in_stride, MPI_BYTE, &in_type);
    MPI_Type_commit(&out_type);
    MPI_Type_commit(&in_type);
    for (int i = 0; i < blocks; i++)
        fill(out + i * out_stride, block, seed(rank, next_rank(), i));
    MPI_Sendrecv(out, 1, out_type, next_rank(), 3, in, 1, in_type, previous_rank(), 3, WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < blocks; i++) {
        CHECK_BYTES(in + i * in_stride, block, seed(previous_rank(), rank, i));
        for (int gap = block; gap < in_stride; gap++)
            CHECK(in[i * in_stride + gap] == UNTOUCHED, "the gap after block %d was written", i);
    }
    MPI_Type_free(&out_type);
    MPI_Type_free(&in_type);
    free(out);
    free(in);
}

/* MPICH hands a few large blocks over as an iovec, and packs many small ones. */
static void non_contiguous(void)
{
    for (int blocks = 2; blocks <= 5; blocks++) {
        strided(blocks, 5);
        strided(blocks, 3000);
        strided(blocks, 40 * KIB + scaled(300 * KIB));
    }
    strided(scaled(20000), 24);
}

static void to_self(void)
{
    for (int i = 0; i < PROTOCOLS; i++) {
        int length = protocol_length(i);
        char *out = make_message(length, seed(rank, rank, i)), *in = allocate(length);
        MPI_Request send;
        MPI_Status status;
        MPI_Isend(out, length, MPI_BYTE, rank, 4, WORLD, &send);
        MPI_Recv(in, length, MPI_BYTE, rank, 4, WORLD, &status);
        MPI_Wait(&send, MPI_STATUS_IGNORE);
        CHECK_RECEIVED(in, length, seed(rank, rank, i), &status);
        free(out);
        free(in);
    }
}

int main(int argc, char **argv)
{
    const struct step steps[] = {
        STEP(every_length), STEP(order_when_posted_first), STEP(order_when_sent_first), STEP(deep_queue_in_reverse),
        STEP(wildcards),    STEP(oldest_receive_wins),     STEP(non_contiguous),        STEP(to_self),
    };
    start(argc, argv, MPI_THREAD_SINGLE);
    run_steps(steps, COUNT(steps));
    return finish("p2p");
}
