/* Operations beside a million entries. A pass over the table for each would take 10^11 steps, far
 * beyond the hang limit. `make bench-scale` has their costs. */
#include "support/support.h"

enum { MILLION = 1000 * 1000, TIMES = 200 * 1000 };

#define REPEAT(step) for (int i = 0, once = 1; once; once = 0) UNTIL(i == TIMES, ((step), i++))

/* Each is another endpoint's address if they are `distinct`. */
static void fill_address_vector(struct node *node, bool distinct)
{
    char name[NAME_SIZE];
    memcpy(name, node->name, NAME_SIZE);
    for (uint64_t id = 1; id <= MILLION; id++) {
        memcpy(name + ID_AT, &(uint64_t){distinct ? id : 1}, 8);
        meet(node, name);
    }
}

static void insert_send_and_remove(void)
{
    fi_addr_t to = meet(a, b->name);
    transfer(a, to, b, ANY, 8, 1);
    OK(fi_av_remove(a->av, &to, 1, 0));
}

HOST_CASE(an_address_is_inserted_used_and_removed_beside_a_million)
{
    a = OPEN(), b = OPEN();
    fill_address_vector(a, true);
    REPEAT(insert_send_and_remove());
}

HOST_CASE(an_address_that_is_there_a_million_times_is_removed_one_by_one)
{
    a = OPEN();
    fill_address_vector(a, false);
    transfer(a, meet(a, a->name), a, ANY, 8, 1); /* naming a source builds the index */
    REPEAT(OK(fi_av_remove(a->av, &(fi_addr_t){i}, 1, 0)));
}

static struct op *posted[MILLION];

static void post_a_million(fi_addr_t from)
{
    for (int i = 0; i < MILLION; i++) posted[i] = receive(a, from, NULL, 0, i);
}

static void cancel(int index)
{
    OK(fi_cancel(&a->ep->fid, posted[index]));
    FAILS(posted[index], FI_ECANCELED);
}

HOST_CASE(receives_are_cancelled_from_anywhere_among_a_million)
{
    PAIR();
    post_a_million(B);
    REPEAT((cancel(MILLION - 1 - i), cancel(MILLION / 2 + i), cancel(i)));
    REPEAT(OK(fi_cancel(&a->ep->fid, &i))); /* finds nothing */
    POST(fi_tinject(b->ep, NULL, 0, A, TIMES));
    DONE(posted[TIMES]);
}

static void come_and_go(void)
{
    b = OPEN(.beside = c);
    transfer(b, 0, a, ANY, 8, MILLION);
    close_node(b);
}

HOST_CASE(peers_come_and_go_beside_a_million_sends_that_wait)
{
    SET("CLOSE_TIMEOUT", "0");
    SET("UNEXPECTED_LIMIT", "0");
    a = OPEN(), c = OPEN();
    EQ(meet(c, a->name), 0);
    fi_addr_t to = meet(a, c->name);
    static char data[70 * KiB];
    for (int i = 0; i < MILLION; i++) send_to(a, to, data, sizeof data, 1), progress();
    int visits = 0;
    UNTIL(visits++ == 20 * 1000, come_and_go());
}
