/* Sending and receiving: every call form, matching, order, truncation and cancellation. */
#include "support/support.h"

enum send_form { PLAIN, VECTOR, MESSAGE, WITH_DATA, INJECT, INJECT_WITH_DATA, MESSAGE_INJECT, FORMS };
static const uint64_t cq_data = 0xfedcba9876543210, tag = 0x8123456789abcdef;

/* Returns NULL for the forms that have no completion. */
static struct op *send_as(enum send_form form, bool tagged, fi_addr_t to, char *data, size_t size)
{
    struct fid_ep *ep = a->ep;
    struct iovec v[4];
    split(v, 4, data, size);
    uint64_t flags = FI_REMOTE_CQ_DATA | (form == MESSAGE_INJECT ? FI_INJECT : 0);
    switch (form) {
    case PLAIN:
        return START(tagged ? fi_tsend(ep, data, size, NULL, to, tag, op)
                            : fi_send(ep, data, size, NULL, to, op));
    case VECTOR:
        return START(tagged ? fi_tsendv(ep, v, NULL, 4, to, tag, op) : fi_sendv(ep, v, NULL, 4, to, op));
    case WITH_DATA:
        return START(tagged ? fi_tsenddata(ep, data, size, NULL, cq_data, to, tag, op)
                            : fi_senddata(ep, data, size, NULL, cq_data, to, op));
    case INJECT:
        POST(tagged ? fi_tinject(ep, data, size, to, tag) : fi_inject(ep, data, size, to));
        return NULL;
    case INJECT_WITH_DATA:
        POST(tagged ? fi_tinjectdata(ep, data, size, cq_data, to, tag)
                    : fi_injectdata(ep, data, size, cq_data, to));
        return NULL;
    default:
        return START(
            tagged ? fi_tsendmsg(ep, &(struct fi_msg_tagged){v, NULL, 4, to, tag, 0, op, cq_data}, flags)
                   : fi_sendmsg(ep, &(struct fi_msg){v, NULL, 4, to, op, cq_data}, flags));
    }
}

static struct op *receive_as(struct node *node, enum send_form form, bool tagged, char *data, size_t size)
{
    struct fid_ep *ep = node->ep;
    struct iovec v[3];
    split(v, 3, data, size);
    if (form == PLAIN)
        return START(tagged ? fi_trecv(ep, data, size, NULL, A, tag, 0, op)
                            : fi_recv(ep, data, size, NULL, A, op));
    if (form == VECTOR)
        return START(tagged ? fi_trecvv(ep, v, NULL, 3, ANY, tag, 0, op) : fi_recvv(ep, v, NULL, 3, ANY, op));
    return START(tagged ? fi_trecvmsg(ep, &(struct fi_msg_tagged){v, NULL, 3, A, 0, -1, op, 0}, 0)
                        : fi_recvmsg(ep, &(struct fi_msg){v, NULL, 3, A, op, 0}, 0));
}

static void try_form(struct node *target, enum send_form form, bool tagged, size_t size, bool expected)
{
    static int turn;
    int seed = ++turn;
    size_t room = size + turn / 3 % 2 * 11;
    char *out = size ? patterned(size, seed) : NULL, *in = blank(room);
    struct op *arrival = expected ? receive_as(target, turn % 3, tagged, in, room) : NULL;
    fi_addr_t to = target == a ? A : B;
    struct op *departure = send_as(form, tagged, to, out, size);
    if (form >= INJECT && out) memset(out, 0, size);
    if (!expected) {
        transfer(a, to, target, A, 1, 0); /* once this is through, the message is waiting */
        arrival = receive_as(target, turn % 3, tagged, in, room);
    }
    uint64_t kind = tagged ? FI_TAGGED : FI_MSG;
    bool has_data = form != PLAIN && form != VECTOR && form != INJECT;
    event got = DONE(arrival);
    EQ(got.flags, FI_RECV | kind | (has_data ? FI_REMOTE_CQ_DATA : 0));
    EQ(got.len, size);
    EQ(got.src_addr, A);
    if (tagged) EQ(got.tag, tag);
    if (has_data) EQ(got.data, cq_data);
    VERIFY(in, size, seed);
    UNTOUCHED(in + size, BLANK_MARGIN);
    if (departure) EQ(DONE(departure).flags & ~FI_REMOTE_CQ_DATA, FI_SEND | kind);
    free(out), free(in);
}

static void try_every_form(struct node *target, bool tagged)
{
    EACH_SIZE(size)
        for (int form = 0; form < (size > a->info->tx_attr->inject_size ? INJECT : FORMS); form++)
            for (int expected = 0; expected < 2; expected++)
                try_form(target, form, tagged, size, expected);
    NO_STRAYS(a);
    NO_STRAYS(target);
}

CASE(every_tagged_form_carries_every_size)
{
    PAIR();
    try_every_form(b, true);
}

CASE(every_untagged_form_carries_every_size)
{
    PAIR();
    try_every_form(b, false);
}

CASE(every_form_can_send_to_itself)
{
    PAIR();
    try_every_form(a, true);
}

HOST_CASE(every_form_works_with_locks)
{
    PAIR(.threading = FI_THREAD_SAFE);
    try_every_form(b, true);
    try_every_form(b, false);
}

HOST_CASE(every_form_works_without_cma)
{
    SET("CMA", "no");
    PAIR();
    try_every_form(b, true);
}

CASE(every_length_to_beyond_a_packet_arrives_whole)
{
    PAIR();
    for (size_t size = 0; size < 4300; size += size < 300 || size > 3950 ? 1 : scaled(1, 97))
        transfer(a, B, b, A, size, size);
}

CASE(no_iovs_at_all_make_an_empty_message)
{
    PAIR();
    struct op *arrivals[] = {START(fi_recvv(b->ep, NULL, NULL, 0, ANY, op)),
                             START(fi_trecvv(b->ep, NULL, NULL, 0, ANY, 1, 0, op)),
                             START(fi_recv(b->ep, NULL, 0, NULL, ANY, op))};
    DONE(START(fi_sendv(a->ep, NULL, NULL, 0, B, op)));
    DONE(START(fi_tsendv(a->ep, NULL, NULL, 0, B, 1, op)));
    DONE(START(fi_sendmsg(a->ep, &(struct fi_msg){.addr = B, .context = op}, 0)));
    for (size_t i = 0; i < COUNT(arrivals); i++) EQ(DONE(arrivals[i]).len, 0);
}

CASE(scattered_pieces_leave_the_gaps_between_them_alone)
{
    PAIR();
    size_t sizes[] = {3, 5000, LARGE};
    for (size_t s = 0; s < COUNT(sizes); s++) {
        size_t size = sizes[s];
        struct iovec out[4], in[4];
        for (int i = 0; i < 4; i++)
            out[i] = (struct iovec){patterned(size, i), size}, in[i] = (struct iovec){blank(size), size};
        struct op *arrival = START(fi_recvv(b->ep, in, NULL, 4, A, op));
        struct op *departure = START(fi_sendv(a->ep, out, NULL, 4, B, op));
        memset(out, 0, sizeof out); /* the array, unlike its buffers, is the caller's again */
        DONE(departure);
        EQ(DONE(arrival).len, 4 * size);
        for (int i = 0; i < 4; i++) {
            VERIFY(in[i].iov_base, size, i);
            UNTOUCHED((char *)in[i].iov_base + size, BLANK_MARGIN);
        }
    }
}

CASE(tagged_and_untagged_messages_never_match_each_other)
{
    PAIR();
    struct op *any_tag = START(fi_trecv(b->ep, blank(8), 8, NULL, ANY, 0, -1, op));
    POST(fi_inject(a->ep, "plain", 5, B));
    POST(fi_tinject(a->ep, "tagged", 6, B, 0));
    POST(fi_tinject(a->ep, "tagged", 6, B, 0));
    POST(fi_inject(a->ep, "last", 4, B));
    EQ(DONE(any_tag).len, 6);
    EQ(DONE(START(fi_recv(b->ep, blank(8), 8, NULL, ANY, op))).len, 5);
    EQ(DONE(START(fi_recv(b->ep, blank(8), 8, NULL, ANY, op))).len, 4);
}

CASE(only_ignored_tag_bits_may_differ)
{
    PAIR();
    struct op *masked = START(fi_trecv(b->ep, blank(8), 8, NULL, ANY, 0x12f0, 0x00ff, op));
    say(a, B, 8, 0x1334);
    say(a, B, 8, 0x1234 | 1ul << 63);
    say(a, B, 8, 0x1234);
    EQ(DONE(masked).tag, 0x1234);
    EQ(DONE(START(fi_trecv(b->ep, blank(8), 8, NULL, ANY, 0x1234, 1ul << 63, op))).tag, 0x1234 | 1ul << 63);
}

CASE(a_directed_receive_takes_only_its_peers_messages)
{
    TRIO();
    struct op *from_c = receive(b, C, blank(8), 8, 1);
    say(a, B, 1, 1);
    await_arrival(b, 1);
    say(c, B, 2, 1);
    say(c, B, 3, 1);
    event got = DONE(from_c);
    CHECK(got.len == 2 && got.src_addr == C);
    hear(b, C, 3, 1);
    got = DONE(receive(b, ANY, blank(8), 8, 1));
    CHECK(got.len == 1 && got.src_addr == A);
}

CASE(the_oldest_matching_receive_wins_whatever_its_wildcards)
{
    PAIR();
    enum { DEPTH = 200 };
    struct op *ops[DEPTH];
    uint64_t got[DEPTH];
    for (int i = 0; i < DEPTH; i++) {
        receive(b, A, blank(1), 1, 1000 + i); /* never matched: makes the queue deep */
        fi_addr_t from = random_below(2) ? A : ANY;
        uint64_t ignore = random_below(2) ? 0 : 0xf;
        ops[i] = START(fi_trecv(b->ep, &got[i], 8, NULL, from, 5, ignore, op));
    }
    for (uint64_t i = 0; i < DEPTH; i++) POST(fi_tinject(a->ep, &i, 8, B, 5));
    for (int i = 0; i < DEPTH; i++) {
        DONE(ops[i]);
        EQ(got[i], i);
    }
}

static void send_mixed_sizes(bool expected)
{
    PAIR();
    size_t count = scaled(300, 40), sizes[count], choices[] = {0, 8, 100, 4096, 20000, 70000, 300000};
    struct op *arrivals[count], *departures[count];
    char *in[count];
    for (size_t i = 0; i < count; i++) {
        sizes[i] = choices[random_below(COUNT(choices))];
        in[i] = blank(sizes[i]);
        if (expected) arrivals[i] = receive(b, A, in[i], sizes[i], 1);
    }
    for (size_t i = 0; i < count; i++) {
        char *out = patterned(sizes[i], i);
        bool inject = sizes[i] <= 100 && random_below(2);
        if (inject) POST(fi_tinject(a->ep, out, sizes[i], B, 1));
        departures[i] = inject ? NULL : send_to(a, B, out, sizes[i], 1);
    }
    if (!expected) SETTLE();
    for (size_t i = 0; i < count; i++) {
        EQ(DONE(expected ? arrivals[i] : receive(b, ANY, in[i], sizes[i], 1)).len, sizes[i]);
        VERIFY(in[i], sizes[i], i);
        if (departures[i]) DONE(departures[i]);
    }
}

CASE(expected_messages_match_in_order_across_sizes)
{
    send_mixed_sizes(true);
}

CASE(unexpected_messages_match_in_order_across_sizes)
{
    send_mixed_sizes(false);
}

HOST_CASE(a_full_peer_refuses_injects_but_queues_sends_in_order)
{
    PAIR();
    uint64_t sent = 0, queued[100];
    for (ssize_t result; (result = fi_tinject(a->ep, &sent, 8, B, 1)) != -FI_EAGAIN; sent++) {
        OK(result);
        COMPARE(sent, <, 1000 * 1000);
    }
    for (size_t i = 0; i < COUNT(queued); i++) {
        queued[i] = sent++;
        OK(fi_tsend(a->ep, &queued[i], 8, NULL, B, 1, new_op()));
    }
    poll_node(b); /* makes room, which a later inject must not use to overtake */
    POST(fi_tinject(a->ep, &sent, 8, B, 1));
    for (uint64_t i = 0, got; i <= sent; i++) {
        DONE(receive(b, A, &got, 8, 1));
        EQ(got, i);
    }
}

CASE(truncation_fills_the_buffer_reports_the_rest_and_spares_the_sender)
{
    PAIR();
    size_t sizes[] = {1, 100, 5000, 40000, LARGE};
    for (size_t s = 0; s < COUNT(sizes); s++) {
        size_t size = sizes[s], rooms[] = {0, size / 3, size - 1};
        for (size_t i = 0; i < 2 * COUNT(rooms); i++) {
            size_t room = rooms[i / 2];
            char *in = blank(size);
            struct op *arrival = i % 2 ? receive(b, A, in, room, 1) : NULL;
            struct op *departure = send_to(a, B, patterned(size, i), size, 1);
            if (!arrival) await_arrival(b, 1), arrival = receive(b, A, in, room, 1);
            event got = FAILS(arrival, FI_ETRUNC);
            EQ(got.len, room);
            EQ(got.olen, size - room);
            VERIFY(in, room, i);
            UNTOUCHED(in + room, size - room);
            DONE(departure);
            transfer(a, B, b, A, 8, 1);
        }
    }
}

CASE(a_cancelled_receive_fails_and_takes_no_message)
{
    PAIR();
    char *in = blank(8);
    for (int i = 0; i < 100; i++) receive(b, A, in, 8, 100 + i);
    struct op *ops[] = {receive(b, A, in, 8, 1), receive(b, ANY, in, 8, 1),
                        START(fi_trecv(b->ep, in, 8, NULL, ANY, 0, 1, op)),
                        START(fi_recv(b->ep, in, 8, NULL, ANY, op))};
    for (size_t i = 0; i < COUNT(ops); i++) {
        POST(fi_cancel(&b->ep->fid, ops[i]));
        EQ(FAILS(ops[i], FI_ECANCELED).flags, FI_RECV | (i < 3 ? FI_TAGGED : FI_MSG));
    }
    POST(fi_inject(a->ep, "plain", 5, B));
    transfer(a, B, b, A, 8, 1);
    UNTOUCHED(in, 8);
}

CASE(cancelling_too_late_leaves_the_one_completion)
{
    PAIR();
    char *in = blank(LARGE);
    struct op *departure = send_to(a, B, patterned(LARGE, 1), LARGE, 1);
    await_arrival(b, 1);
    struct op *arrival = receive(b, A, in, LARGE, 1);
    fi_cancel(&b->ep->fid, arrival);
    AWAIT(arrival->state == ENDED);
    fi_cancel(&b->ep->fid, arrival);
    SETTLE();
    DONE(arrival);
    DONE(departure);
    VERIFY(in, LARGE, 1);
    NO_STRAYS(b);
}
