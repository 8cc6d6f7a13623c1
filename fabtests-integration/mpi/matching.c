/* What happens around a match: probe, matched probe, cancel, truncation and synchronous send. */
#include "check.h"

struct outgoing {
    char *bytes;
    MPI_Request request;
};

static struct outgoing send_next(int length, int tag, int number)
{
    struct outgoing out = {make_message(length, seed(rank, next_rank(), number)), MPI_REQUEST_NULL};
    MPI_Isend(out.bytes, length, MPI_BYTE, next_rank(), tag, WORLD, &out.request);
    return out;
}

static void wait_sent(struct outgoing *out)
{
    MPI_Wait(&out->request, MPI_STATUS_IGNORE);
    free(out->bytes);
}

static void receive_previous(int length, int tag, int number)
{
    char *in = allocate(length);
    MPI_Status status;
    int error = MPI_Recv(in, length, MPI_BYTE, previous_rank(), tag, WORLD, &status);
    CHECK(error == MPI_SUCCESS, "the receive of message %d failed with error %d", number, error);
    CHECK_RECEIVED(in, length, seed(previous_rank(), rank, number), &status);
    free(in);
}

static void check_envelope(const MPI_Status *status, int length, int tag)
{
    int found;
    MPI_Get_count(status, MPI_BYTE, &found);
    CHECK(found == length && status->MPI_TAG == tag && status->MPI_SOURCE == previous_rank(),
          "found %d bytes, tag %d, from %d; expected %d bytes, tag %d, from %d", found, status->MPI_TAG,
          status->MPI_SOURCE, length, tag, previous_rank());
}

static void probe_leaves_the_message(void)
{
    for (int i = 0; i < PROTOCOLS; i++) {
        int length = protocol_length(i), found;
        struct outgoing out = send_next(length, i, i);
        MPI_Status status;
        MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        check_envelope(&status, length, i);
        MPI_Iprobe(previous_rank(), i, WORLD, &found, &status);
        CHECK(found, "a second probe missed the message");
        check_envelope(&status, length, i);
        MPI_Iprobe(MPI_ANY_SOURCE, 999, WORLD, &found, &status);
        CHECK(!found, "found a tag that nobody sent");
        receive_previous(length, i, i);
        wait_sent(&out);
    }
}

/* Of two like messages the first is claimed, so a plain receive must get the second. */
static void matched_probe_claims_the_message(void)
{
    for (int i = 0; i < PROTOCOLS; i++) {
        int length = protocol_length(i);
        struct outgoing first = send_next(length, 1, 2 * i), second = send_next(length, 1, 2 * i + 1);
        char *in = allocate(length);
        MPI_Message claimed;
        MPI_Status status;
        MPI_Mprobe(i % 2 ? MPI_ANY_SOURCE : previous_rank(), 1, WORLD, &claimed, &status);
        check_envelope(&status, length, 1);
        receive_previous(length, 1, 2 * i + 1);
        MPI_Mrecv(in, length, MPI_BYTE, &claimed, &status);
        CHECK_RECEIVED(in, length, seed(previous_rank(), rank, 2 * i), &status);
        wait_sent(&first);
        wait_sent(&second);
        free(in);
    }
}

static void cancelled_receive_takes_nothing(void)
{
    for (int i = 1; i < PROTOCOLS; i++) {
        int length = protocol_length(i), cancelled;
        unsigned char *in = allocate(length);
        MPI_Request receive;
        MPI_Status status;
        MPI_Irecv(in, length, MPI_BYTE, i % 2 ? MPI_ANY_SOURCE : previous_rank(), i, WORLD, &receive);
        MPI_Cancel(&receive);
        MPI_Wait(&receive, &status);
        MPI_Test_cancelled(&status, &cancelled);
        CHECK(cancelled, "an unmatched receive was not cancelled");
        MPI_Barrier(WORLD);
        struct outgoing out = send_next(length, i, i);
        receive_previous(length, i, i);
        wait_sent(&out);
        for (int at = 0; at < length; at++)
            CHECK(in[at] == UNTOUCHED, "byte %d of a cancelled receive was written", at);
        free(in);
    }
}

/* The receive fails, nothing lands beyond its buffer, and the next message is unharmed. */
static void truncation_is_reported(void)
{
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int i = 1; i < PROTOCOLS; i++) {
        int length = protocol_length(i), room = length / 2, class;
        struct outgoing large = send_next(length, 1, i), after = send_next(8, 1, -i);
        unsigned char *in = allocate(length);
        MPI_Error_class(MPI_Recv(in, room, MPI_BYTE, previous_rank(), 1, WORLD, MPI_STATUS_IGNORE), &class);
        CHECK(class == MPI_ERR_TRUNCATE, "%d bytes into %d gave error class %d", length, room, class);
        for (int at = room; at < length; at++)
            CHECK(in[at] == UNTOUCHED, "byte %d was written, past a buffer of %d", at, room);
        receive_previous(8, 1, -i);
        wait_sent(&large);
        wait_sent(&after);
        free(in);
    }
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
}

/* No receive is posted before the second barrier, yet the message has arrived: the probe saw it. */
static void synchronous_send_waits_for_the_receive(void)
{
    for (int i = 0; i < PROTOCOLS; i++) {
        int length = protocol_length(i), done;
        struct outgoing out = {make_message(length, seed(rank, next_rank(), i)), MPI_REQUEST_NULL};
        MPI_Issend(out.bytes, length, MPI_BYTE, next_rank(), i, WORLD, &out.request);
        MPI_Probe(previous_rank(), i, WORLD, MPI_STATUS_IGNORE);
        MPI_Barrier(WORLD);
        for (double end = seconds() + 0.03; seconds() < end;) {
            MPI_Test(&out.request, &done, MPI_STATUS_IGNORE);
            CHECK(!done, "a synchronous send of %d bytes completed before its receive was posted", length);
        }
        MPI_Barrier(WORLD);
        receive_previous(length, i, i);
        wait_sent(&out);
    }
}

int main(int argc, char **argv)
{
    const struct step steps[] = {
        STEP(probe_leaves_the_message), STEP(matched_probe_claims_the_message),
        STEP(cancelled_receive_takes_nothing), STEP(truncation_is_reported),
        STEP(synchronous_send_waits_for_the_receive),
    };
    start(argc, argv, MPI_THREAD_SINGLE);
    run_steps(steps, COUNT(steps));
    return finish("matching");
}
