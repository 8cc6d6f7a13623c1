/* What one operation costs beside a table of COUNT entries: fabric_tables entries:COUNT
 *
 * Each case times an operation in batches, and restores the table between them with the clock
 * stopped. It reports the seconds for one operation: the median batch as NAME, and the first batch,
 * which pays for whatever is built on first use, as NAME-first. A case ends after a set time, so a
 * cost that grows with the table makes a large figure and not a long run.
 */
#include "fabric.h"

enum { BATCH = 32, FEWEST_BATCHES = 3, MOST_BATCHES = 2000 };
static const double CASE_SECONDS = 0.25;

static struct domain domain;
static struct endpoint *peer;
static size_t entries, sent;

static struct {
    double began, started, each[MOST_BATCHES];
    size_t count;
} batches;

static void start(void) { batches.started = now(); }

static void stop(size_t operations)
{
    batches.each[batches.count] = (now() - batches.started) / operations;
    if (!batches.count++)
        batches.began = now();
}

/* Whether the case needs another batch. If it does not, this reports it. */
static bool measuring(const char *name)
{
    if (batches.count < FEWEST_BATCHES ||
        (batches.count < MOST_BATCHES && now() - batches.began < CASE_SECONDS))
        return true;
    char first[64];
    snprintf(first, sizeof first, "%s-first", name);
    report(first, batches.each[0]);
    report(name, median(batches.each, batches.count));
    batches.count = 0;
    return false;
}

static void fill(struct fid_av *av, const char *names)
{
    int accepted = fi_av_insert(av, names, entries, NULL, 0, NULL);
    REQUIRE(accepted == (int)entries, "fi_av_insert returned %d", accepted);
}

static void send_to_peer(struct endpoint *from, fi_addr_t address)
{
    deliver(from, address, peer);
    sent++;
}

static void insert_and_remove(struct endpoint *e, const char *more_names)
{
    fi_addr_t added[BATCH];
    for (int removing = 0; removing < 2; removing++) {
        while (measuring(removing ? "remove" : "insert")) {
            start();
            for (int i = 0; i < BATCH; i++)
                added[i] = insert(e, more_names + i * e->name_length);
            removing ? start() : stop(BATCH);
            for (int i = 0; i < BATCH; i++)
                MUST(fi_av_remove(e->av, &added[i], 1, 0));
            if (removing)
                stop(BATCH);
        }
    }
}

/* The three are timed together, since a removal can leave its work to the next send. */
static void insert_send_and_remove(struct endpoint *e)
{
    while (measuring("remove-used")) {
        start();
        for (int i = 0; i < BATCH; i++) {
            fi_addr_t address = insert(e, peer->name);
            send_to_peer(e, address);
            MUST(fi_av_remove(e->av, &address, 1, 0));
        }
        stop(BATCH);
    }
}

/* Each endpoint that is closed has sent to the last address of the vector. */
static void close_beside_addresses(struct endpoint *owner)
{
    fi_addr_t address = insert(owner, peer->name);
    while (measuring("close-endpoint")) {
        struct endpoint e = {.av = owner->av, .cq = owner->cq};
        enable_endpoint(&domain, &e);
        send_to_peer(&e, address);
        start();
        MUST(fi_close(&e.ep->fid));
        stop(1);
    }
}

static void addresses(void)
{
    char *names = made_up_names(peer, entries + BATCH);
    struct endpoint *e = open_endpoints(&domain, 1);
    fill(e->av, names);
    insert_and_remove(e, names + entries * e->name_length);
    insert_send_and_remove(e);
    close_beside_addresses(e);
    close_endpoints(e, 1);

    while (measuring("close-addresses")) {
        struct fid_av *av;
        MUST(fi_av_open(domain.fid, &(struct fi_av_attr){.type = FI_AV_TABLE}, &av, NULL));
        fill(av, names);
        start();
        MUST(fi_close(&av->fid));
        stop(entries);
    }
    free(names);
}

/* Receive `i` has its own tag, and its own word as both buffer and context. */
static uint64_t *words;

static void post(struct endpoint *e, size_t i)
{
    MUST(fi_trecv(e->ep, &words[i], 8, NULL, FI_ADDR_UNSPEC, i, 0, &words[i]));
}

static struct endpoint *with_posted_receives(void)
{
    struct endpoint *e = open_endpoints(&domain, 1);
    for (size_t i = 0; i < entries; i++)
        post(e, i);
    return e;
}

static void cancel(struct endpoint *e, size_t i)
{
    struct fi_cq_err_entry error = {0};
    MUST(fi_cancel(&e->ep->fid, &words[i]));
    INSIST(fi_cq_readerr(e->cq, &error, 0), fi_cq_read(e->cq, NULL, 0));
    REQUIRE(error.err == FI_ECANCELED && error.op_context == &words[i],
            "receive %zu was not the one cancelled", i);
}

/* Cancels the batch that follows the `older` oldest receives. Posting it again makes it the
 * newest, so the receives after those take turns. */
static void cancel_after(const char *name, size_t older, bool newest_first)
{
    struct endpoint *e = with_posted_receives();
    size_t taking_turns = entries - older;
    for (size_t turn = 0; measuring(name); turn += BATCH) {
        start();
        for (int i = 0; i < BATCH; i++)
            cancel(e, older + (turn + (newest_first ? BATCH - 1 - i : i)) % taking_turns);
        stop(BATCH);
        for (int i = 0; i < BATCH; i++)
            post(e, older + (turn + i) % taking_turns);
    }
    close_endpoints(e, 1);
}

static struct endpoint *with_unexpected_messages(void)
{
    struct endpoint *e = open_endpoints(&domain, 1);
    fi_addr_t address = insert(peer, e->name);
    for (size_t i = 0; i < entries; i++)
        INSIST(fi_tinject(peer->ep, &i, 8, address, i), poll_both(peer, e));
    deliver(peer, address, e);
    MUST(fi_av_remove(peer->av, &address, 1, 0));
    sent += entries;
    return e;
}

static void close_full(const char *name, struct endpoint *(*open_full)(void))
{
    while (measuring(name)) {
        struct endpoint *e = open_full();
        start();
        close_endpoints(e, 1);
        stop(entries);
    }
}

static struct fid_mr *register_word(size_t i)
{
    struct fid_mr *region;
    MUST(fi_mr_reg(domain.fid, &words[i], 8, FI_REMOTE_WRITE, 0, i, 0, &region, NULL));
    return region;
}

/* Closes the oldest. */
static void regions(void)
{
    struct fid_mr **all = resident(entries * sizeof *all);
    for (size_t i = 0; i < entries; i++)
        all[i] = register_word(i);
    for (size_t turn = 0; measuring("close-region"); turn += BATCH) {
        start();
        for (size_t i = turn; i < turn + BATCH; i++)
            MUST(fi_close(&all[i % entries]->fid));
        stop(BATCH);
        for (size_t i = turn; i < turn + BATCH; i++)
            all[i % entries] = register_word(i % entries);
    }
    for (size_t i = 0; i < entries; i++)
        MUST(fi_close(&all[i]->fid));
    free(all);
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 2, "usage: %s entries:COUNT", argv[0]);
    entries = split_case(argv[1]);
    REQUIRE(entries >= 2 * BATCH, "a table needs at least %d entries", 2 * BATCH);
    pin(0, 1);
    domain = open_domain(FI_THREAD_DOMAIN, FI_RMA);
    peer = open_endpoints(&domain, 1);
    words = resident(entries * sizeof *words);

    addresses();
    cancel_after("cancel-newest", entries - BATCH, true);
    cancel_after("cancel-middle", entries / 2, false);
    cancel_after("cancel-oldest", 0, false);
    close_full("close-posted", with_posted_receives);
    close_full("close-unexpected", with_unexpected_messages);
    regions();

    report("sent", sent);
    close_endpoints(peer, 1);
    close_domain(&domain);
}
