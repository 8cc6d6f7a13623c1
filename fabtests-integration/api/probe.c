/* Peek, claim and discard, and buffers that take many messages. */
#include "support/support.h"

/* Empty, short, a little more than a frame, and long enough to wait for a match. */
#define EACH_PROTOCOL(size) \
    for (size_t sizes_[] = {0, 8, 40000, LARGE}, at_ = 0, size; at_ < 4 && (size = sizes_[at_], 1); at_++)

static struct op *peek(uint64_t tag, uint64_t flags)
{
    return receive_with(b, new_op(), NULL, 0, tag, FI_PEEK | flags);
}

/* Sends a message, and claims it at b. Returns the claim's context. */
static struct op *send_and_claim(size_t size, uint64_t seed, struct op **departure)
{
    *departure = send_to(a, B, patterned(size, seed), size, 1);
    await_arrival(b, 1);
    struct op *claim = peek(1, FI_CLAIM);
    AWAIT(claim->state == ENDED);
    OK(claim->event.err);
    EQ(claim->event.len, size);
    return claim;
}

CASE(a_peek_that_misses_leaves_no_receive_behind)
{
    PAIR();
    FAILS(peek(1, 0), FI_ENOMSG);
    FAILS(peek(1, FI_CLAIM), FI_ENOMSG);
    FAILS(peek(1, FI_DISCARD), FI_ENOMSG);
    transfer(a, B, b, A, 8, 1);
}

CASE(a_peek_describes_the_message_and_leaves_it)
{
    PAIR();
    EACH_PROTOCOL(size) {
        char *out = patterned(size, 7);
        struct op *departure = START(fi_tsenddata(a->ep, out, size, NULL, 99, B, 7, op));
        for (int i = 0; i < 2; i++) {
            event seen = await_arrival(b, 7);
            EQ(seen.len, size);
            CHECK(seen.tag == 7 && seen.data == 99 && seen.src_addr == A);
            EQ(seen.flags & ~(FI_PEEK | FI_CLAIM), FI_RECV | FI_TAGGED | FI_REMOTE_CQ_DATA);
        }
        hear(b, A, size, 7);
        DONE(departure);
        FAILS(peek(7, 0), FI_ENOMSG);
    }
}

CASE(a_peek_honours_source_and_wildcards)
{
    TRIO();
    say(a, B, 1, 0x11);
    await_arrival(b, 0x11);
    say(c, B, 2, 0x12);
    await_arrival(b, 0x12);
#define PEEK_FROM(source) \
    START(fi_trecvmsg(b->ep, &(struct fi_msg_tagged){NULL, NULL, 0, source, 0x10, 0xf, op, 0}, FI_PEEK))
    EQ(DONE(PEEK_FROM(ANY)).tag, 0x11);
    EQ(DONE(PEEK_FROM(C)).tag, 0x12);
    FAILS(PEEK_FROM(B), FI_ENOMSG);
}

CASE(a_claimed_message_goes_only_to_its_claimant)
{
    PAIR();
    EACH_PROTOCOL(size) {
        struct op *departures[2], *claims[2];
        for (int i = 0; i < 2; i++) claims[i] = send_and_claim(size, 10 + i, &departures[i]);
        FAILS(peek(1, 0), FI_ENOMSG);
        transfer(a, B, b, A, 9, 1);
        for (int i = 1; i >= 0; i--) {
            char *in = blank(size);
            EQ(DONE(receive_with(b, claims[i], in, size, 1, FI_CLAIM)).len, size);
            VERIFY(in, size, 10 + i);
            DONE(departures[i]);
        }
    }
}

CASE(a_claimed_message_can_be_truncated)
{
    PAIR();
    struct op *departure, *claim = send_and_claim(LARGE, 1, &departure);
    char *in = blank(100);
    EQ(FAILS(receive_with(b, claim, in, 100, 1, FI_CLAIM), FI_ETRUNC).olen, LARGE - 100);
    VERIFY(in, 100, 1);
    UNTOUCHED(in + 100, BLANK_MARGIN);
    DONE(departure);
}

CASE(a_discarded_message_is_gone_and_its_send_completes)
{
    PAIR();
    EACH_PROTOCOL(size) {
        struct op *departure = send_with(a, B, blank(size), size, 1, FI_DELIVERY_COMPLETE);
        await_arrival(b, 1);
        DONE(peek(1, FI_DISCARD));
        DONE(departure);

        struct op *claim = send_and_claim(size, 2, &departure);
        char *ignored = blank(size);
        DONE(receive_with(b, claim, ignored, size, 1, FI_CLAIM | FI_DISCARD));
        DONE(departure);
        UNTOUCHED(ignored, size);
        transfer(a, B, b, A, 9, 1);
    }
}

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
