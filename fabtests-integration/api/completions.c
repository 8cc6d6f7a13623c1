/* Completion queues, counters, and what each completion level promises. */
#include "support/support.h"

/* Polls `a`, and reads one entry from `b`, which is manual, into a blank buffer. */
static ssize_t read_one(void *entry)
{
    return RETRY(fi_cq_read(b->cq, entry, 1));
}

static void open_with_manual_b(struct spec spec)
{
    spec.manual = true;
    a = OPEN(), b = open_node(spec);
    meet(a, a->name);
    EQ(meet(a, b->name), B);
}

CASE(each_format_fills_its_own_fields_and_no_more)
{
    size_t sizes[] = {
        [FI_CQ_FORMAT_CONTEXT] = sizeof(struct fi_cq_entry),
        [FI_CQ_FORMAT_MSG] = sizeof(struct fi_cq_msg_entry),
        [FI_CQ_FORMAT_DATA] = sizeof(struct fi_cq_data_entry),
        [FI_CQ_FORMAT_TAGGED] = sizeof(struct fi_cq_tagged_entry),
    };
    for (int format = FI_CQ_FORMAT_CONTEXT; format <= FI_CQ_FORMAT_TAGGED; format++) {
        open_with_manual_b((struct spec){.format = format});
        struct op *ops[3];
        for (int i = 0; i < 3; i++) ops[i] = receive(b, ANY, blank(9), 9, 7);
        for (int i = 0; i < 3; i++) POST(fi_tinjectdata(a->ep, "hello", 5, 40 + i, B, 7));
        char *entries = blank(3 * sizes[format]);
        for (ssize_t got = 0, more; got < 3; got += more) {
            more = RETRY(fi_cq_read(b->cq, entries + got * sizes[format], 3 - got));
            COMPARE(more, >, 0);
        }
        UNTOUCHED(entries + 3 * sizes[format], BLANK_MARGIN);
        for (int i = 0; i < 3; i++) {
            struct fi_cq_tagged_entry *entry = (void *)(entries + i * sizes[format]);
            CHECK(entry->op_context == ops[i]);
            if (format < FI_CQ_FORMAT_MSG) continue;
            EQ(entry->flags, FI_RECV | FI_TAGGED | FI_REMOTE_CQ_DATA);
            EQ(entry->len, 5);
            if (format >= FI_CQ_FORMAT_DATA) EQ(entry->data, 40 + i);
            if (format >= FI_CQ_FORMAT_TAGGED) EQ(entry->tag, 7);
        }
        EQ(fi_cq_read(b->cq, entries, 1), -FI_EAGAIN);
    }
}

CASE(a_queue_grows_past_the_size_asked_for_and_keeps_order)
{
    size_t count = scaled(20000, 300);
    open_with_manual_b((struct spec){.cq_size = 4});
    uint64_t *got = calloc(count, sizeof *got);
    for (size_t i = 0; i < count; i++) receive(b, ANY, &got[i], sizeof *got, i);
    /* Reading no entries drives progress. */
    for (uint64_t i = 0; i < count; i++)
        POST((fi_cq_read(b->cq, NULL, 0), fi_tinject(a->ep, &(uint64_t){i + 1}, 8, B, i)));
    AWAIT((fi_cq_read(b->cq, NULL, 0), got[count - 1]));
    for (size_t i = 0; i < count; i++) {
        struct fi_cq_tagged_entry entry;
        EQ(read_one(&entry), 1);
        EQ(entry.tag, i);
        EQ(got[i], i + 1);
    }
}

/* Whole messages may complete straight into the reader's array. */
static void read_bursts(struct spec spec)
{
    enum { BURST = 40 };
    open_with_manual_b(spec);
    size_t received = 0;
    for (size_t round = 0; round < scaled(300, 6); round++) {
        struct { struct op *op; char *data; size_t len, room; bool shown, has_data; } all[BURST];
        /* One cache line, several, or a bounce buffer. */
        size_t room = round % 5 < 3 ? 48 : round % 5 == 3 ? 600 : 2000;
        for (int i = 0; i < BURST; i++) {
            bool odd = round % 3 == 2 && random_below(8) == 0;
            all[i].len = random_below(odd ? 2 * room : room - 15);
            all[i].room = odd ? random_below(room) : room;
            all[i].shown = !spec.selective || random_below(4) || i == BURST - 1;
            all[i].has_data = random_below(2);
        }
        /* Last first needs the matcher; in order does not. */
        for (int n = 0, i; n < BURST; n++) {
            i = round % 2 ? BURST - 1 - n : n;
            all[i].data = blank(all[i].room);
            struct iovec piece = {all[i].data, all[i].room};
            all[i].op = START(fi_trecvmsg(b->ep, &(struct fi_msg_tagged){&piece, NULL, 1, ANY, i, 0, op, 0},
                                          all[i].shown ? FI_COMPLETION : 0));
        }
        for (int i = 0; i < BURST; i++) {
            char *data = patterned(all[i].len, round + i);
            POST(all[i].has_data ? fi_tinjectdata(a->ep, data, all[i].len, 90 + i, B, i)
                                 : fi_tinject(a->ep, data, all[i].len, B, i));
            free(data);
        }
        struct fi_cq_tagged_entry entries[9];
        for (ssize_t i = 0, at = 0, got = 0; i < BURST; i++) {
            if (all[i].len > all[i].room) {
                event error = {0};
                EQ(at, got);
                EQ(read_one(entries), -FI_EAVAIL);
                EQ(fi_cq_readerr(b->cq, &error, 0), 1);
                CHECK(error.op_context == all[i].op && error.err == FI_ETRUNC);
                all[i].len = all[i].room;
                continue;
            }
            received++;
            if (!all[i].shown) continue;
            if (at == got) {
                ssize_t count = 1 + random_below(8);
                entries[count].tag = -1;
                at = 0, got = RETRY(fi_cq_read(b->cq, entries, count));
                CHECK(got > 0 && got <= count && entries[count].tag == (uint64_t)-1);
            }
            struct fi_cq_tagged_entry entry = entries[at++];
            CHECK(entry.op_context == all[i].op);
            EQ(entry.flags, FI_RECV | FI_TAGGED | (all[i].has_data ? FI_REMOTE_CQ_DATA : 0));
            EQ(entry.len, all[i].len);
            EQ(entry.tag, i);
            if (all[i].has_data) EQ(entry.data, 90 + i);
        }
        EQ(fi_cq_read(b->cq, entries, 8), -FI_EAGAIN);
        for (int i = 0; i < BURST; i++) {
            VERIFY(all[i].data, all[i].len, round + i);
            UNTOUCHED(all[i].data + all[i].len, BLANK_MARGIN);
            free(all[i].data), free(all[i].op);
        }
    }
    if (!spec.counters) return;
    EQ(fi_cntr_read(b->counters[RECEIVES]), received);
}

CASE(bursts_of_short_messages_are_reported_in_order_and_only_as_asked)
{
    read_bursts((struct spec){0});
    read_bursts((struct spec){.selective = true});
    read_bursts((struct spec){.counters = true});
}

CASE(an_error_blocks_the_queue_until_it_is_read_and_loses_nothing)
{
    open_with_manual_b((struct spec){0});
    struct fi_cq_tagged_entry entry;
    event error = {0};
    EQ(fi_cq_readerr(b->cq, &error, 0), -FI_EAGAIN);
    for (int tag = 0; tag < 3; tag++) receive(b, ANY, blank(8), tag == 1 ? 2 : 8, tag);
    for (int tag = 0; tag < 3; tag++) POST(fi_tinject(a->ep, "message", 8, B, tag));
    for (int good = 0, bad = 0; good < 2 || !bad;) {
        if (read_one(&entry) == 1) {
            EQ(entry.tag, 2 * good++);
            continue;
        }
        EQ(fi_cq_read(b->cq, &entry, 1), -FI_EAVAIL);
        EQ(fi_cq_readerr(b->cq, &error, 0), 1);
        EQ(error.tag, 1);
        EQ(bad++, 0);
    }
    EQ(fi_cq_read(b->cq, &entry, 1), -FI_EAGAIN);
}

/* Leaves a truncation at the head of b's queue, and reads it into `error`. */
static void read_truncation(uint32_t version, event *error)
{
    open_with_manual_b((struct spec){.version = version});
    struct op *op = receive(b, ANY, blank(3), 3, 7);
    POST(fi_tinjectdata(a->ep, "message", 8, 99, B, 7));
    EQ(read_one(&(struct fi_cq_tagged_entry){0}), -FI_EAVAIL);
    /* Not by fi_cq_readerr, which in these headers writes the newest field itself. */
    EQ(b->cq->ops->readerr(b->cq, error, 0), 1);
    CHECK(error->op_context == op);
    CHECK(error->err == FI_ETRUNC && error->len == 3 && error->olen == 5);
    CHECK(error->tag == 7 && error->data == 99);
    EQ(error->flags, FI_RECV | FI_TAGGED | FI_REMOTE_CQ_DATA);
}

CASE(an_error_entry_is_no_longer_than_the_callers_api_version_says)
{
    event *error = (event *)blank(sizeof *error);
    error->err_data_size = 0;
    read_truncation(FI_VERSION(1, 19), error);
    UNTOUCHED(&error->src_addr, sizeof error->src_addr + BLANK_MARGIN);

    error->err_data_size = 0;
    read_truncation(FI_VERSION(1, 20), error);
    EQ(error->src_addr, FI_ADDR_NOTAVAIL);
    UNTOUCHED(error + 1, BLANK_MARGIN);
}

CASE(error_data_stays_inside_the_callers_buffer_and_can_be_printed)
{
    char *room = blank(4), *text = blank(8);
    event error = {.err_data = room, .err_data_size = 4};
    read_truncation(FI_VERSION(1, 21), &error);
    CHECK(error.err_data == room && error.err_data_size <= 4);
    UNTOUCHED(room + 4, BLANK_MARGIN);
    CHECK(*fi_cq_strerror(b->cq, error.prov_errno, error.err_data, NULL, 0));
    CHECK(*fi_cq_strerror(b->cq, error.prov_errno, error.err_data, text, 8));
    COMPARE(strlen(text), <, 8);
    UNTOUCHED(text + 8, BLANK_MARGIN);
}

CASE(selective_completion_reports_only_what_is_asked_for_and_errors)
{
    PAIR(.selective = true, .counters = true);
    size_t sizes[] = {8, LARGE};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        char *out = patterned(sizes[i], i), *in = blank(sizes[i]);
        POST(fi_trecv(b->ep, in, sizes[i], NULL, ANY, 1, 0, NULL));
        POST(fi_tsend(a->ep, out, sizes[i], NULL, B, 1, NULL));
        AWAIT(fi_cntr_read(a->counters[SENDS]) == 2 * i + 1);
        AWAIT(fi_cntr_read(b->counters[RECEIVES]) == 2 * i + 1);
        VERIFY(in, sizes[i], i);
        struct op *asked = receive_with(b, new_op(), in, sizes[i], 2, 0);
        DONE(send_with(a, B, out, sizes[i], 2, 0));
        DONE(asked);
    }
    SETTLE();
    NO_STRAYS(a);
    NO_STRAYS(b);
    POST(fi_trecv(b->ep, blank(1), 1, NULL, ANY, 3, 0, NULL));
    POST(fi_tinject(a->ep, "long", 4, B, 3));
    EQ(next_stray(b).err, FI_ETRUNC);
}

CASE(short_forms_follow_op_flags_and_msg_forms_their_own)
{
    PAIR(.selective = true, .op_flags = FI_COMPLETION | FI_DELIVERY_COMPLETE);
    transfer(a, B, b, A, 8, 1);
    struct iovec piece = {patterned(8, 2), 8};
    struct fi_msg_tagged quiet = {.msg_iov = &piece, .iov_count = 1, .addr = B, .tag = 2};
    POST(fi_tsendmsg(a->ep, &quiet, 0));
    POST(fi_tinject(a->ep, piece.iov_base, 8, B, 2));
    hear(b, A, 8, 2);
    hear(b, A, 8, 2);
    SETTLE();
    NO_STRAYS(a);
}

CASE(sends_and_receives_may_have_queues_of_their_own)
{
    a = OPEN();
    struct fid_ep *ep;
    struct fid_cq *queues[2];
    uint64_t sides[] = {FI_SEND, FI_RECV};
    OK(fi_endpoint(a->domain, a->info, &ep, NULL));
    OK(fi_ep_bind(ep, &a->av->fid, 0));
    for (int i = 0; i < 2; i++) {
        OK(fi_cq_open(a->domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_MSG}, &queues[i], NULL));
        OK(fi_ep_bind(ep, &queues[i]->fid, sides[i]));
    }
    OK(fi_enable(ep));
    char name[NAME_SIZE];
    OK(fi_getname(&ep->fid, name, &(size_t){NAME_SIZE}));
    fi_addr_t self = meet(a, name);
    POST(fi_recv(ep, blank(LARGE), LARGE, NULL, ANY, new_op()));
    POST(fi_send(ep, blank(LARGE), LARGE, NULL, self, new_op()));
    for (int i = 0; i < 2; i++) {
        struct fi_cq_msg_entry entry;
        EQ(RETRY(fi_cq_read(queues[i], &entry, 1)), 1);
        EQ(entry.flags, FI_MSG | sides[i]);
    }
    OK(fi_close(&ep->fid));
    for (int i = 0; i < 2; i++) OK(fi_close(&queues[i]->fid));
}

CASE(counters_can_be_set_added_to_and_waited_for)
{
    a = OPEN(.counters = true);
    struct fid_cntr *counter = a->counters[SENDS];
    OK(fi_cntr_set(counter, 40));
    OK(fi_cntr_add(counter, 2));
    OK(fi_cntr_seterr(counter, 5));
    OK(fi_cntr_adderr(counter, 1));
    EQ(fi_cntr_read(counter), 42);
    EQ(fi_cntr_readerr(counter), 6);
    OK(fi_cntr_wait(counter, 42, 0));
    EQ(fi_cntr_wait(counter, 43, 0), -FI_ETIMEDOUT);
    EQ(fi_cntr_wait(counter, 43, 20), -FI_ETIMEDOUT);
}

/* As Sandia OpenSHMEM does, which then waits on the counter and on nothing else. */
CASE(a_counter_bound_to_an_enabled_endpoint_counts_and_drives_it)
{
    SET("ASYNC_PROGRESS", "0");
    PAIR();
    struct fi_cntr_attr attr = {.events = FI_CNTR_EVENTS_COMP, .wait_obj = FI_WAIT_UNSPEC};
    OK(fi_cntr_open(a->domain, &attr, &a->counters[WRITES], NULL));
    OK(fi_ep_bind(a->ep, &a->counters[WRITES]->fid, FI_WRITE));
    EQ(fi_close(&a->counters[WRITES]->fid), -FI_EBUSY);
    char *window = blank(8);
    struct region r = register_region(b, window, 8, READ_WRITE);
    POST(fi_inject_write(a->ep, patterned(8, 1), 8, B, r.address, r.key));
    UNTIL(fi_cntr_read(a->counters[WRITES]) == 1, poll_node(b));
    VERIFY(window, 8, 1);
    OK(fi_close(&r.mr->fid));
}

CASE(each_operation_counts_once_on_its_own_counter)
{
    PAIR(.counters = true);
    char *window = blank(LARGE), *local = patterned(LARGE, 1);
    struct region r = register_region(b, window, LARGE, READ_WRITE);
    uint64_t one = 1, old;
    transfer(a, B, b, A, LARGE, 1);
    POST(fi_tinject(a->ep, local, 8, B, 1));
    hear(b, A, 8, 1);
    DONE(START(fi_write(a->ep, local, LARGE, NULL, B, r.address, r.key, op)));
    POST(fi_inject_write(a->ep, local, 8, B, r.address, r.key));
    POST(fi_inject_atomic(a->ep, &one, 1, B, r.address, r.key, FI_UINT64, FI_SUM));
    DONE(START(fi_read(a->ep, local, LARGE, NULL, B, r.address, r.key, op)));
    DONE(START(fi_fetch_atomic(a->ep, &one, 1, NULL, &old, NULL, B, r.address, r.key, FI_UINT64,
                               FI_SUM, op)));
    uint64_t at_a[] = {[SENDS] = 2, [READS] = 2, [WRITES] = 3}, at_b[COUNTERS] = {[RECEIVES] = 2};
    for (int i = 0; i < COUNTERS; i++) AWAIT(fi_cntr_read(a->counters[i]) >= at_a[i]);
    SETTLE();
    for (int i = 0; i < COUNTERS; i++) {
        EQ(fi_cntr_read(a->counters[i]), at_a[i]);
        EQ(fi_cntr_read(b->counters[i]), at_b[i]);
    }
    OK(fi_close(&r.mr->fid));
}

CASE(waiting_on_a_counter_drives_progress_and_ends_on_an_error)
{
    a = OPEN(.counters = true);
    fi_addr_t self = meet(a, a->name);
    receive(a, ANY, blank(LARGE), LARGE, 1);
    send_to(a, self, blank(LARGE), LARGE, 1);
    OK(fi_cntr_wait(a->counters[RECEIVES], 1, -1));
    receive(a, ANY, blank(1), 1, 2);
    send_to(a, self, "long", 4, 2);
    EQ(fi_cntr_wait(a->counters[RECEIVES], 2, 60 * 1000), -FI_EAVAIL);
    EQ(fi_cntr_read(a->counters[RECEIVES]), 1);
    EQ(fi_cntr_readerr(a->counters[RECEIVES]), 1);
}

CASE(a_buffer_may_be_overwritten_once_its_send_completes)
{
    PAIR();
    uint64_t levels[] = {FI_INJECT_COMPLETE, FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE};
    for (size_t i = 0; i < COUNT(levels); i++) {
        EACH_SIZE(size) {
            char *out = patterned(size, size), *in = blank(size);
            struct op *arrival = receive(b, A, in, size, 1);
            struct op *departure = send_with(a, B, out, size, 1, levels[i]);
            UNTIL(departure->state == ENDED, (poll_node(a), poll_node(b)));
            memset(out, 0, size);
            DONE(departure);
            DONE(arrival);
            VERIFY(in, size, size);
        }
    }
}

CASE(transmit_complete_does_not_wait_for_the_receiver_to_poll)
{
    PAIR();
    b->manual = true;
    DONE(send_with(a, B, patterned(100, 1), 100, 1, FI_TRANSMIT_COMPLETE));
    close_node(a);
    b->manual = false;
    hear(b, ANY, 100, 1);
}

CASE(delivery_complete_means_that_the_data_is_in_the_posted_buffer)
{
    PAIR();
    EACH_SIZE(size) {
        char *in = blank(size);
        struct op *arrival = receive(b, A, in, size, 1);
        struct op *departure = send_with(a, B, patterned(size, size), size, 1, FI_DELIVERY_COMPLETE);
        /* The sender gets every chance to finish early. */
        for (int turn = 0; departure->state != ENDED; turn++) poll_node(turn % 50 == 49 ? b : a);
        VERIFY(in, size, size);
        DONE(departure);
        DONE(arrival);
    }
}

CASE(delivery_complete_needs_no_further_poll_by_the_receiver)
{
    PAIR();
    size_t sizes[] = {8, 20 * KiB, LARGE};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        struct op *departure = send_with(a, B, patterned(sizes[i], 1), sizes[i], 1, FI_DELIVERY_COMPLETE);
        hear(b, A, sizes[i], 1);
        b->manual = true;
        DONE(departure);
        b->manual = false;
    }
}

CASE(match_complete_waits_for_a_receive_at_every_size)
{
    PAIR(.op_flags = FI_MATCH_COMPLETE);
    EACH_SIZE(size) {
        struct op *departure = send_to(a, B, patterned(size, size), size, size);
        EQ(await_arrival(b, size).len, size);
        progress_for(scaled(2, 30) / 1000.0);
        EQ(departure->state, PENDING);
        hear(b, A, size, size);
        DONE(departure);
        transfer(a, B, b, A, size, size);
    }
}

CASE(match_complete_holds_for_injected_claimed_truncated_and_discarded_messages)
{
    PAIR();
    char *out = patterned(4096, 1), *in = blank(4096);
    struct op *departure = send_with(a, B, out, 4096, 1, FI_MATCH_COMPLETE | FI_INJECT), *claim = new_op();
    memset(out, 0, 4096);
    await_arrival(b, 1);
    receive_with(b, claim, NULL, 0, 1, FI_PEEK | FI_CLAIM);
    AWAIT(claim->state == ENDED);
    SETTLE();
    EQ(departure->state, PENDING);
    DONE(receive_with(b, claim, in, 4096, 1, FI_CLAIM));
    VERIFY(in, 4096, 1);
    DONE(departure);

    departure = send_with(a, B, out, 4096, 2, FI_MATCH_COMPLETE);
    FAILS(receive(b, A, in, 10, 2), FI_ETRUNC);
    DONE(departure);
    departure = send_with(a, B, out, 8, 3, FI_MATCH_COMPLETE);
    await_arrival(b, 3);
    DONE(receive_with(b, new_op(), NULL, 0, 3, FI_PEEK | FI_DISCARD));
    DONE(departure);

    departure = send_with(a, B, out, 8, 4, FI_MATCH_COMPLETE);
    await_arrival(b, 4);
    close_node(b);
    EQ(OUTCOME(departure).err, FI_ECONNRESET);
}

CASE(a_completion_level_that_cannot_be_met_is_refused)
{
    PAIR();
    FAILS(send_with(a, B, "x", 1, 1, FI_COMMIT_COMPLETE), FI_EBADFLAGS);
}
