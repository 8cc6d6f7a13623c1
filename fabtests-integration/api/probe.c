/* Peek, claim and discard. */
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
