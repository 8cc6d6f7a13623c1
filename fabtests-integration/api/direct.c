/* Puts and gets that go straight to a region, on an adapter. */
#include "support/support.h"

#include <sys/wait.h>

enum { SIZE = 200 * KiB };

static struct op *get(struct node *node, fi_addr_t from, void *into, size_t size, size_t offset)
{
    return START(fi_read(node->ep, into, size, NULL, from, board->values[ADDRESS] + offset, board->values[KEY], op));
}

static struct op *put(struct node *node, fi_addr_t to, void *data, size_t size, size_t offset)
{
    return START(fi_write(node->ep, data, size, NULL, to, board->values[ADDRESS] + offset, board->values[KEY], op));
}

/* One get, and time enough for the connection and the grant that it brings about. */
static void use_once(struct node *node, fi_addr_t target)
{
    char byte;
    DONE(get(node, target, &byte, 1, 0));
    progress_for(3);
}

static void serve(void)
{
    struct node *node = OPEN();
    struct region region = share_region(node, patterned(SIZE, 1), SIZE, READ_WRITE);
    publish(node, 1);
    DOZE_UNTIL(board->step == 1);
    OK(fi_close(&region.mr->fid));
}

LAB_CASE(gets_and_puts_complete_while_their_target_is_stopped)
{
    SET("TRANSPORTS", "ud,rc");
    SET("STATS", "1");
    pid_t target = spawn(1, serve);
    a = OPEN();
    fi_addr_t there = meet_slot(a, 1);
    use_once(a, there);
    int status;
    OK(kill(target, SIGSTOP));
    CHECK(waitpid(target, &status, WUNTRACED) == target && WIFSTOPPED(status));
    char *back = blank(SIZE);
    DONE(get(a, there, back, SIZE, 0));
    VERIFY(back, SIZE, 1);
    long accesses = 1;
    for (size_t size = 1; size < SIZE; size = size * 8 + 3, accesses += 2) {
        DONE(put(a, there, patterned(size, size), size, SIZE - size));
        DONE(get(a, there, back, size, SIZE - size));
        VERIFY(back, size, size);
    }
    OK(kill(target, SIGCONT));
    board->step = 1;
    REAP(target);
    EQ(statistic(close_for_statistics(a), "rma_direct"), accesses);
}

LAB_CASE(a_granted_region_still_refuses_what_it_should_and_is_left_alone_once_closed)
{
    SET("TRANSPORTS", "ud,rc");
    SET("STATS", "1");
    PAIR();
    char *window = blank(SIZE), *data = patterned(SIZE, 2), *back = blank(SIZE);
    struct region region = share_region(b, window, SIZE, FI_REMOTE_READ);
    use_once(a, B);
    DONE(get(a, B, back, 8, SIZE - 8));
    FAILS(put(a, B, data, 8, 0), FI_EACCES);
    CHECK(OUTCOME(get(a, B, back, 9, SIZE - 8)).err != 0);
    OK(fi_close(&region.mr->fid));

    region = share_region(b, window, SIZE, READ_WRITE);
    use_once(a, B);
    DONE(get(a, B, back, 8, 0));
    CHECK(OUTCOME(put(a, B, data, 9, SIZE - 8)).err != 0);
    /* The initiator has not heard of the close, and so tries its grant first. */
    OK(fi_close(&region.mr->fid));
    FAILS(put(a, B, data, 8, 0), FI_EKEYREJECTED);
    UNTOUCHED(window, SIZE + BLANK_MARGIN);
    transfer(a, B, b, A, 100, 1);
    EQ(statistic(close_for_statistics(a), "rma_direct"), 3);
}

LAB_CASE(a_counter_bound_after_a_grant_counts_every_put)
{
    SET("TRANSPORTS", "ud,rc");
    SET("STATS", "1");
    PAIR();
    char *window = blank(SIZE);
    struct region region = share_region(b, window, SIZE, READ_WRITE);
    use_once(a, B);
    DONE(put(a, B, patterned(8, 1), 8, 0));
    struct fid_cntr *counter;
    OK(fi_cntr_open(b->domain, &(struct fi_cntr_attr){.events = FI_CNTR_EVENTS_COMP}, &counter, NULL));
    OK(fi_ep_bind(b->ep, &counter->fid, FI_REMOTE_WRITE));
    DONE(put(a, B, patterned(8, 2), 8, 0));
    VERIFY(window, 8, 2);
    EQ(fi_cntr_read(counter), 1);
    OK(fi_close(&region.mr->fid));
    /* The second put counts as well, if it tried its grant before word of the counter came. */
    COMPARE(statistic(close_for_statistics(a), "rma_direct"), >=, 1);
    OK(fi_close(&b->ep->fid));
    b->ep = NULL;
    OK(fi_close(&counter->fid));
}
