/* Running out of things. The outcome is an error or a path that works, and then recovery. */
#include "support/support.h"

#include <fcntl.h>
#include <malloc.h>
#include <sys/resource.h>

static void set_limit(int resource, rlim_t value)
{
    struct rlimit limit;
    OK(getrlimit(resource, &limit));
    limit.rlim_cur = value < limit.rlim_max ? value : limit.rlim_max;
    OK(setrlimit(resource, &limit));
}

HOST_CASE(shared_memory_needs_no_free_descriptor)
{
    OPEN(); /* loading the plugin takes one */
    set_limit(RLIMIT_NOFILE, 0);
    CHECK(open("/", O_RDONLY) < 0 && errno == EMFILE);
    PAIR();
    transfer(a, B, b, A, 8, 1);
    transfer(b, A, a, B, LARGE, 2);
    set_limit(RLIMIT_NOFILE, RLIM_INFINITY);
}

HOST_CASE(running_out_of_segments_names_the_limit)
{
    SET("TRANSPORTS", "shm");
    write_file("/proc/sys/kernel/shmmni", "6");
    PAIR();
    struct node *last = NULL, *next;
    int error;
    start_capture();
    for (int opened = 0; !(error = try_open((struct spec){0}, &next)); last = next) COMPARE(++opened, <, 6);
    const char *said = end_capture();
    CHECK(error == -FI_ENOMEM || error == -FI_ENOSPC);
    MENTIONS(said, "shmmni");
    transfer(a, B, b, A, LARGE, 1);
    close_node(last);
    c = OPEN();
    transfer(a, meet(a, c->name), c, ANY, 8, 1);
}

static void greet_and_listen(void)
{
    b = JOIN();
    DOZE_UNTIL(board->step);
    say(b, A, 100, 1);
    hear(b, A, 8, 2);
}

HOST_CASE(running_out_of_mappings_fails_new_peers_only_while_it_lasts)
{
    SET("TRANSPORTS", "shm");
    ranks = 2;
    pid_t child = spawn(1, greet_and_listen);
    a = JOIN();
    transfer(a, A, a, A, 8, 1);
    mallopt(M_TRIM_THRESHOLD, 64 * MiB);
    mallopt(M_MMAP_THRESHOLD, 16 * MiB);
    free(blank(8 * MiB)); /* the heap is not what runs out here */
    start_capture();

    /* Pages of alternating protection are a mapping each. */
    size_t page = getpagesize(), span = 4 * MiB * page, at = 0;
    char *ballast = mmap(NULL, span, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    while (at < span && !mprotect(ballast + at, page, PROT_READ)) at += 2 * page;
    COMPARE(at, <, span);
    while (mmap(NULL, page, PROT_READ, MAP_SHARED | MAP_ANONYMOUS, -1, 0) != MAP_FAILED) continue;

    COMPARE(try_open((struct spec){0}, &c), <, 0);
    FAILS(send_to(a, B, "x", 1, 9), FI_ENOMEM);
    board->step = 1;
    progress_for(0.3); /* a first message comes in that cannot be answered yet */
    transfer(a, A, a, A, 8, 3);
    OK(munmap(ballast, span));
    const char *said = end_capture();
    MENTIONS(said, "max_map_count");
    hear(a, B, 100, 1);
    say(a, B, 8, 2);
    REAP(child);
}

#define REFUSAL(result) ((result) == -FI_ENOMEM || (result) == -FI_EAGAIN)

/* From here on the heap can grow by only so much. */
static void limit_heap(size_t more)
{
    set_limit(RLIMIT_DATA, status_field("VmData") * KiB + more);
}

HOST_CASE(an_address_vector_that_cannot_grow_refuses_and_keeps_what_it_has)
{
    PAIR();
    enum { BATCH = 1000 };
    static char names[BATCH][NAME_SIZE];
    limit_heap(16 * MiB);
    int inserted = BATCH;
    for (uint64_t id = 1; inserted == BATCH; COMPARE(id, <, 10 * 1000 * 1000)) {
        for (int i = 0; i < BATCH; i++, id++) memcpy(names[i], b->name, NAME_SIZE), memcpy(names[i] + ID_AT, &id, 8);
        inserted = fi_av_insert(a->av, names, BATCH, NULL, 0, NULL);
    }
    CHECK(inserted >= 0 || inserted == -FI_ENOMEM);
    set_limit(RLIMIT_DATA, RLIM_INFINITY);
    transfer(a, B, b, A, 8, 1);
}

HOST_CASE(receives_that_cannot_be_stored_are_refused)
{
    PAIR(.selective = true);
    static uint64_t got;
    limit_heap(16 * MiB);
    uint64_t posted = 0;
    ssize_t result;
    while (!(result = fi_trecv(b->ep, &got, 8, NULL, ANY, posted, 0, NULL))) COMPARE(++posted, <, 10 * 1000 * 1000);
    CHECK(REFUSAL(result));
    set_limit(RLIMIT_DATA, RLIM_INFINITY);
    POST(fi_tinject(a->ep, &posted, 8, B, posted - 1));
    AWAIT(got == posted);
}

/* Sender and receiver share this heap, so either may be the one that refuses. */
HOST_CASE(a_flood_that_exhausts_the_heap_is_held_back_and_nothing_is_lost)
{
    PAIR();
    static uint64_t data[512];
    size_t sizes[] = {8, 100, sizeof data};
    for (size_t s = 0; s < COUNT(sizes); s++) {
        uint64_t sent = 0;
        limit_heap(16 * MiB);
        for (int refusals = 0; refusals < 1000; progress()) {
            data[0] = sent;
            ssize_t result = fi_tinject(a->ep, data, sizes[s], B, sent);
            CHECK(!result || REFUSAL(result));
            refusals = result ? refusals + 1 : 0;
            COMPARE(sent += !result, <, 10 * 1000 * 1000);
        }
        set_limit(RLIMIT_DATA, RLIM_INFINITY);
        for (uint64_t i = 0; i < sent; i++) {
            DONE(receive(b, A, data, sizes[s], i));
            EQ(data[0], i);
        }
    }
}

HOST_CASE(a_completion_queue_that_cannot_grow_loses_no_entry)
{
    PAIR(.manual = true);
    limit_heap(16 * MiB);
    uint64_t sent = 0;
    for (; !fi_trecv(b->ep, NULL, 0, NULL, ANY, sent, 0, NULL) && !fi_tinject(a->ep, NULL, 0, B, sent); sent++) {
        fi_cq_read(b->cq, NULL, 0);
        COMPARE(sent, <, 10 * 1000 * 1000);
    }
    for (uint64_t i = 0; i < sent; i++) {
        struct fi_cq_tagged_entry entry;
        EQ(RETRY(fi_cq_read(b->cq, &entry, 1)), 1);
        EQ(entry.tag, i);
    }
}

HOST_CASE(a_heap_that_the_application_has_used_up_causes_no_abort)
{
    PAIR();
    char *out = patterned(LARGE, 1), *in = blank(LARGE);
    struct op *ops[] = {receive(b, A, in, LARGE, 1), send_to(a, B, out, LARGE, 1), new_op()};
    limit_heap(MiB);
    static void *volatile taken;
    for (size_t size = 64 * KiB; size; size /= 2)
        while ((taken = malloc(size))) continue;
    progress_for(1.1); /* through a turn of all periodic work */
    ssize_t result = fi_tsend(a->ep, out, LARGE, NULL, B, 2, ops[2]);
    CHECK(REFUSAL(result));
    set_limit(RLIMIT_DATA, RLIM_INFINITY);
    DONE(ops[0]), DONE(ops[1]);
    VERIFY(in, LARGE, 1);
    transfer(a, B, b, A, LARGE, 2);
}
