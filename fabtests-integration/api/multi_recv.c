/* Buffers that take many messages. */
#include "support/support.h"

static struct op *post_multi(char *data, size_t size, size_t minimum)
{
    /* MPICH and Intel MPI set this after fi_enable. */
    OK(fi_setopt(&b->ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &minimum, sizeof minimum));
    struct op *op = new_op();
    op->state = REPEATING;
    struct fi_msg message = {&(struct iovec){data, size}, NULL, 1, ANY, op, 0};
    POST(fi_recvmsg(b->ep, &message, FI_MULTI_RECV));
    return op;
}

/* Streams numbered messages through buffers that are posted again as they are released. */
static void stream(size_t longest, size_t count, bool posted_first)
{
    size_t room = 4 * longest, got = 0;
    char *buffers[2] = {blank(room), blank(room)};
    struct op *ops[2] = {0}, *departures[count];
    bool seen[count];
    for (int i = 0; i < 2 && posted_first; i++) ops[i] = post_multi(buffers[i], room, longest);
    for (size_t i = 0; i < count; i++) {
        size_t size = i % 3 ? i % 61 : longest - i % 7;
        char *out = patterned(size, i);
        seen[i] = false;
        departures[i] = START(fi_senddata(a->ep, out, size, NULL, i, B, op));
    }
    if (!posted_first) SETTLE();
    for (int i = 0; i < 2 && !posted_first; i++) ops[i] = post_multi(buffers[i], room, longest);
    while (got < count) {
        event entry = next_stray(b);
        int which = entry.op_context == ops[1];
        CHECK(!entry.err && entry.op_context == ops[which]);
        if (entry.flags & FI_RECV) {
            size_t i = entry.data;
            CHECK(i < count && !seen[i]);
            seen[i] = true, got++;
            EQ(entry.len, i % 3 ? i % 61 : longest - i % 7);
            char *at = entry.buf;
            CHECK(at >= buffers[which] && at + entry.len <= buffers[which] + room);
            VERIFY(at, entry.len, i);
        }
        if (entry.flags & FI_MULTI_RECV) {
            /* Whatever is still on its way into a released buffer will be found wrong. */
            memset(buffers[which], 0, room);
            ops[which] = post_multi(buffers[which], room, longest);
        }
    }
    for (size_t i = 0; i < count; i++) DONE(departures[i]);
}

CASE(multi_recv_packs_messages_and_releases_full_buffers)
{
    PAIR();
    stream(1000, 300, true);
}

CASE(multi_recv_takes_messages_that_were_waiting)
{
    PAIR();
    stream(1000, 300, false);
}

CASE(multi_recv_is_released_only_after_its_large_messages_land)
{
    for (int posted_first = 0; posted_first < 2; posted_first++) {
        PAIR();
        stream(200 * KiB, scaled(100, 30), posted_first);
    }
}

CASE(multi_recv_reports_its_release_under_selective_completion)
{
    PAIR(.selective = true);
    struct op *op = post_multi(blank(128), 128, 64);
    for (int i = 0; i < 2; i++) POST(fi_inject(a->ep, blank(64), 64, B));
    event entry = next_stray(b);
    CHECK(entry.op_context == op && entry.flags & FI_MULTI_RECV);
}

CASE(multi_recv_can_be_cancelled_when_partly_used)
{
    PAIR();
    struct op *op = post_multi(blank(1000), 1000, 100);
    size_t minimum;
    OK(fi_getopt(&b->ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &minimum, &(size_t){sizeof minimum}));
    EQ(minimum, 100);
    POST(fi_inject(a->ep, "first", 5, B));
    EQ(next_stray(b).flags, FI_RECV | FI_MSG);
    POST(fi_cancel(&b->ep->fid, op));
    EQ(next_stray(b).err, FI_ECANCELED);
    POST(fi_inject(a->ep, "second", 6, B));
    EQ(DONE(START(fi_recv(b->ep, blank(8), 8, NULL, ANY, op))).len, 6);
}
