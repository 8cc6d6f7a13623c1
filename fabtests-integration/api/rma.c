/* Memory regions, reads and writes. */
#include "support/support.h"

static struct op *write_with(void *data, size_t size, uint64_t address, uint64_t key, uint64_t flags)
{
    struct iovec piece = {data, size};
    struct fi_rma_iov target = {address, size, key};
    return START(fi_writemsg(a->ep, &(struct fi_msg_rma){&piece, NULL, 1, B, &target, 1, op, 0}, flags));
}

static struct op *put(void *data, size_t size, uint64_t address, uint64_t key)
{
    return write_with(data, size, address, key, FI_DELIVERY_COMPLETE);
}

static struct op *get(void *data, size_t size, uint64_t address, uint64_t key)
{
    return START(fi_read(a->ep, data, size, NULL, B, address, key, op));
}

static void move_every_size(struct node *target, fi_addr_t to)
{
    EACH_SIZE(size) {
        char *window = blank(size + 3), *back = blank(size);
        struct region r = register_region(target, window, size + 3, READ_WRITE);
        uint64_t at = r.address + 3;
        for (int form = 0; form < 3; form++) {
            char *out = patterned(size, form);
            struct iovec pieces[4];
            split(pieces, 4, out, size);
            if (form == 2 && size <= a->info->tx_attr->inject_size) {
                POST(fi_inject_write(a->ep, out, size, to, at, r.key));
                memset(out, 0, size);
                AWAIT(first_wrong(window + 3, size, form) < 0);
            } else {
                struct op *write = START(form ? fi_writev(a->ep, pieces, NULL, 4, to, at, r.key, op)
                                              : fi_write(a->ep, out, size, NULL, to, at, r.key, op));
                EQ(DONE(write).flags, FI_RMA | FI_WRITE);
            }
            VERIFY(window + 3, size, form);
            split(pieces, 3, back, size);
            struct op *read = START(form ? fi_readv(a->ep, pieces, NULL, 3, to, at, r.key, op)
                                         : fi_read(a->ep, back, size, NULL, to, at, r.key, op));
            EQ(DONE(read).flags, FI_RMA | FI_READ);
            VERIFY(back, size, form);
            free(out);
        }
        UNTOUCHED(window, 3);
        UNTOUCHED(window + 3 + size, BLANK_MARGIN);
        UNTOUCHED(back + size, BLANK_MARGIN);
        OK(fi_close(&r.mr->fid));
    }
    NO_STRAYS(a);
    NO_STRAYS(target);
}

CASE(every_form_reads_and_writes_every_size)
{
    PAIR(.op_flags = FI_DELIVERY_COMPLETE);
    move_every_size(b, B);
}

CASE(an_endpoint_can_read_and_write_its_own_regions)
{
    PAIR(.op_flags = FI_DELIVERY_COMPLETE);
    move_every_size(a, A);
}

CASE(one_operation_spans_several_regions)
{
    PAIR();
    size_t sizes[] = {40, 30000, LARGE};
    for (size_t s = 0; s < COUNT(sizes); s++) {
        size_t size = sizes[s];
        char *out = patterned(size, s), *back = blank(size), *windows[4];
        struct iovec local[3], cuts[4];
        struct fi_rma_iov remote[4];
        struct region regions[4];
        split(cuts, 4, out, size);
        for (int i = 0; i < 4; i++) {
            windows[i] = blank(cuts[i].iov_len);
            regions[i] = register_region(b, windows[i], cuts[i].iov_len + 1, READ_WRITE);
            remote[i] = (struct fi_rma_iov){regions[i].address, cuts[i].iov_len, regions[i].key};
        }
        split(local, 3, out, size);
        DONE(START(fi_writemsg(a->ep, &(struct fi_msg_rma){local, NULL, 3, B, remote, 4, op, 0},
                               FI_DELIVERY_COMPLETE)));
        split(local, 2, back, size);
        DONE(START(fi_readmsg(a->ep, &(struct fi_msg_rma){local, NULL, 2, B, remote, 4, op, 0}, 0)));
        VERIFY(back, size, s);
        for (int i = 0; i < 4; i++) {
            OK(memcmp(windows[i], cuts[i].iov_base, cuts[i].iov_len));
            UNTOUCHED(windows[i] + cuts[i].iov_len, BLANK_MARGIN);
            OK(fi_close(&regions[i].mr->fid));
        }
    }
}

CASE(cq_data_reaches_the_target_after_the_written_bytes)
{
    PAIR();
    struct op *bystander = START(fi_recv(b->ep, blank(8), 8, NULL, ANY, op));
    EACH_SIZE(size) {
        char *window = blank(size), *out = patterned(size, size);
        struct region r = register_region(b, window, size + 1, FI_REMOTE_WRITE);
        struct op *write = NULL;
        if (size % 2 && size < 4096) POST(fi_inject_writedata(a->ep, out, size, ~size, B, r.address, r.key));
        else write = START(fi_writedata(a->ep, out, size, NULL, ~size, B, r.address, r.key, op));
        event got = next_stray(b);
        VERIFY(window, size, size);
        EQ(got.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
        EQ(got.data, ~size);
        EQ(got.len, size);
        if (write) DONE(write);
        OK(fi_close(&r.mr->fid));
    }
    EQ(bystander->state, PENDING);
}

CASE(a_fenced_operation_sees_all_that_went_before)
{
    PAIR();
    char *window = blank(LARGE), *back = blank(LARGE), *last = patterned(8, 9);
    struct region r = register_region(b, window, LARGE, READ_WRITE);
    struct op *write = write_with(patterned(LARGE, 1), LARGE, r.address, r.key, 0);
    struct op *send = send_with(a, B, patterned(8, 5), 8, 5, FI_FENCE);
    hear(b, A, 8, 5);
    VERIFY(window, LARGE, 1);
    DONE(write), DONE(send);

    /* Neither the read nor the long write may be overtaken by the short writes at the end. */
    uint64_t end = r.address + LARGE - 8;
    struct op *ops[] = {get(back, LARGE, r.address, r.key),
                        write_with(last, 8, end, r.key, FI_FENCE),
                        write_with(patterned(LARGE, 2), LARGE, r.address, r.key, FI_FENCE),
                        write_with(last, 8, end, r.key, FI_FENCE | FI_DELIVERY_COMPLETE)};
    for (size_t i = 0; i < COUNT(ops); i++) DONE(ops[i]);
    VERIFY(back, LARGE, 1);
    VERIFY(window, LARGE - 8, 2);
    VERIFY(window + LARGE - 8, 8, 9);
    OK(fi_close(&r.mr->fid));
}

/* Both directions fail with `error`, at each protocol's size, and change nothing at either end. */
static void check_refused(char *window, uint64_t address, uint64_t key, int write_error, int read_error)
{
    size_t sizes[] = {8, 30000, LARGE};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        size_t size = sizes[i];
        char *local = patterned(size, 1);
        /* `address` is where the transfer ends, so that every size crosses the same edge. */
        if (write_error) FAILS(put(local, size, address - size, key), write_error);
        if (write_error)
            FAILS(START(fi_write(a->ep, local, size, NULL, B, address - size, key, op)), write_error);
        if (read_error) FAILS(get(local, size, address - size, key), read_error);
        VERIFY(local, size, 1);
        UNTOUCHED(window, LARGE + BLANK_MARGIN);
        transfer(a, B, b, A, 8, i);
        free(local);
    }
}

CASE(a_wrong_or_closed_key_fails_and_changes_nothing)
{
    PAIR();
    char *window = blank(LARGE);
    struct region r = register_region(b, window, LARGE, READ_WRITE);
    uint64_t end = r.address + LARGE;
    check_refused(window, end, r.key ^ 1, FI_EKEYREJECTED, FI_EKEYREJECTED);
    check_refused(window, end, r.key ^ 1ul << 63, FI_EKEYREJECTED, FI_EKEYREJECTED);
    DONE(get(blank(LARGE), LARGE, r.address, r.key));
    OK(fi_close(&r.mr->fid));
    check_refused(window, end, r.key, FI_EKEYREJECTED, FI_EKEYREJECTED);
}

CASE(a_range_outside_the_region_fails_and_changes_nothing)
{
    PAIR();
    char *window = blank(LARGE);
    struct region r = register_region(b, window, LARGE, READ_WRITE);
    check_refused(window, r.address + LARGE + 1, r.key, FI_EACCES, FI_EACCES);
    check_refused(window, r.address + 7, r.key, FI_EACCES, FI_EACCES);
    check_refused(window, 4, r.key, FI_EACCES, FI_EACCES); /* wraps around */
    OK(fi_close(&r.mr->fid));
}

CASE(a_missing_access_right_fails_and_changes_nothing)
{
    PAIR();
    char *window = blank(LARGE);
    uint64_t rights[] = {FI_REMOTE_READ, FI_REMOTE_WRITE, FI_SEND | FI_RECV | FI_READ | FI_WRITE};
    for (size_t i = 0; i < COUNT(rights); i++) {
        struct region r = register_region(b, window, LARGE, rights[i]);
        check_refused(window, r.address + LARGE, r.key, i == 1 ? 0 : FI_EACCES, i == 0 ? 0 : FI_EACCES);
        OK(fi_close(&r.mr->fid));
    }
}

CASE(one_bad_piece_fails_the_whole_write)
{
    PAIR();
    char *window = blank(16);
    struct region r = register_region(b, window, 16, READ_WRITE);
    struct iovec local = {patterned(16, 1), 16};
    struct fi_rma_iov remote[] = {{r.address, 8, r.key}, {r.address + 9, 8, r.key}};
    struct op *write = START(fi_writemsg(a->ep, &(struct fi_msg_rma){&local, NULL, 1, B, remote, 2, op, 7},
                                         FI_DELIVERY_COMPLETE | FI_REMOTE_CQ_DATA));
    FAILS(write, FI_EACCES);
    UNTOUCHED(window, 16);
    NO_STRAYS(b);
    OK(fi_close(&r.mr->fid));
}

CASE(a_refused_write_is_reported_even_if_no_completion_was_wanted)
{
    PAIR(.counters = true);
    struct region r = register_region(b, blank(8), 8, READ_WRITE);
    FAILS(START(fi_write(a->ep, "message", 8, NULL, B, r.address, ~r.key, op)), FI_EKEYREJECTED);
    POST(fi_inject_write(a->ep, "message", 8, B, r.address, ~r.key));
    EQ(next_stray(a).err, FI_EKEYREJECTED);
    EQ(fi_cntr_readerr(a->counters[WRITES]), 2);
    EQ(fi_cntr_read(a->counters[WRITES]), 0);
    OK(fi_close(&r.mr->fid));
}

CASE(a_region_closed_during_a_transfer_is_not_touched_again)
{
    PAIR();
    for (int turns = 0; turns < 12; turns++) {
        char *window = map_pages(LARGE), *local = patterned(LARGE, 1);
        fill(window, LARGE, 1);
        struct region r = register_region(b, window, LARGE, READ_WRITE);
        struct op *op = (turns % 2 ? put : get)(local, LARGE, r.address, r.key);
        for (int i = 0; i < turns / 2; i++) progress();
        int closed;
        AWAIT((closed = fi_close(&r.mr->fid)) != -FI_EBUSY);
        OK(closed);
        memset(window, 0, LARGE);
        int error = OUTCOME(op).err;
        if (!error) VERIFY(local, LARGE, 1);
        for (size_t i = 0; i < LARGE; i++) OK(window[i]);
        OK(munmap(window, LARGE));
        transfer(a, B, b, A, 8, turns);
    }
}

CASE(a_key_tells_nothing_about_the_next)
{
    a = OPEN();
    enum { KEYS = 2000 };
    int flips[64] = {0};
    uint64_t previous = 0;
    for (int i = 0; i < KEYS; i++) {
        struct region r = register_region(a, flips, sizeof flips, READ_WRITE);
        for (int bit = 0; bit < 64; bit++) flips[bit] += (r.key ^ previous) >> bit & 1;
        previous = r.key;
        OK(fi_close(&r.mr->fid));
    }
    /* Nine standard deviations. */
    for (int bit = 0; bit < 64; bit++) COMPARE(abs(flips[bit] - KEYS / 2), <, KEYS / 10);
}

CASE(regv_and_regattr_register_like_reg)
{
    PAIR();
    struct iovec piece = {patterned(64, 1), 64};
    struct fi_mr_attr attr = {.mr_iov = &piece, .iov_count = 1, .access = FI_REMOTE_READ, .context = &piece};
    struct fid_mr *regions[2];
    OK(fi_mr_regv(b->domain, &piece, 1, FI_REMOTE_READ, 0, 0, 0, &regions[0], &piece));
    OK(fi_mr_regattr(b->domain, &attr, 0, &regions[1]));
    for (int i = 0; i < 2; i++) {
        char *back = blank(64);
        CHECK(regions[i]->fid.context == &piece);
        DONE(get(back, 64, (uintptr_t)piece.iov_base, fi_mr_key(regions[i])));
        VERIFY(back, 64, 1);
        OK(fi_close(&regions[i]->fid));
    }
}
