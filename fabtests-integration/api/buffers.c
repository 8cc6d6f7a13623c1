/* Buffers that are huge, unusual, or not the pages that they were a moment ago. */
#include "support/support.h"

#include <sys/syscall.h>

/* A buffer of any size from little memory: one stretch of pages over and over, apart from an
 * island of private pages at every 256 MiB and at the end. Sender and receiver repeat alike. */
static const size_t period = 257 * 64 * KiB, island = 64 * KiB, spacing = 256 * MiB;

static char *map_repeating(size_t size)
{
    int file = memfd_create("period", 0);
    OK(ftruncate(file, period));
    char *data = mmap(NULL, size + period, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int both = PROT_READ | PROT_WRITE;
    for (size_t at = 0; at < size; at += period)
        CHECK(mmap(data + at, period, both, MAP_SHARED | MAP_FIXED | MAP_POPULATE, file, 0) == data + at);
    for (size_t at = spacing; at <= size + 1; at += spacing)
        CHECK(mmap(data + at - island, 2 * island, both, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED);
    close(file);
    return data;
}

static char *huge_message(size_t size)
{
    char *data = map_repeating(size);
    fill(data, period, 0);
    for (size_t at = spacing; at <= size + 1; at += spacing) fill(data + at - island, 2 * island, at);
    return data;
}

static size_t huge_size;
static bool with_cma;

static void pass_huge_message(void)
{
    SET("STATS", "1");
    SET("CMA", with_cma ? "yes" : "no");
    size_t size = huge_size;
    char *message = huge_message(size);
    struct node *me = JOIN();
    all_to_all(me, 8);
    if (rank == 1) {
        struct op *departure = send_to(me, 0, message, size, 1);
        if (with_cma) DOZE_UNTIL(board->step); /* leaves the receiver no other way */
        DONE(departure);
        return;
    }
    /* With real memory every byte is checked, but the first touch of it is slow. */
    char *in = knob("RSMLX_TEST_REAL_MEMORY", 0) ? map_pages(size + 1) : map_repeating(size);
    EQ(DONE(receive(me, 1, in, size + 1, 1)).len, size);
    board->step = 1;
    OK(memcmp(in, message, size));
    EQ(in[size], 0);
    EQ(statistic(close_for_statistics(me), "cma_copies") > 0, with_cma);
}

static void try_huge(size_t size, bool cma)
{
    huge_size = size, with_cma = cma;
    run_ranks(2, pass_huge_message);
}

HOST_CASE(four_gib_and_one_byte_arrive_by_cma)
{
    try_huge(4 * GiB + 1, true);
}

HOST_CASE(four_gib_and_one_byte_arrive_without_cma)
{
    try_huge(4 * GiB + 1, false);
}

HOST_CASE(a_byte_either_side_of_two_gib_arrives)
{
    for (int i = 0; i < 4; i++) try_huge(i % 2 ? 2 * GiB + 1 : 2 * GiB - 1, i / 2);
}

static void send_and_compare(const char *out, char *in, size_t size)
{
    struct op *arrival = receive(b, A, in, size, 1);
    DONE(send_to(a, B, out, size, 1));
    DONE(arrival);
    OK(memcmp(out, in, size));
}

CASE(untouched_read_only_and_file_backed_pages_can_be_sent)
{
    PAIR();
    size_t size = LARGE;
    send_and_compare(map_pages(size), blank(size), size);
    send_and_compare(patterned(size, 1), map_pages(size), size);
    FILE *source = tmpfile(), *sink = tmpfile();
    CHECK(fwrite(patterned(size, 2), size, 1, source) && !fflush(source));
    OK(ftruncate(fileno(sink), size));
    for (int shared = 0; shared < 2; shared++) {
        int kind = shared ? MAP_SHARED : MAP_PRIVATE;
        char *out = mmap(NULL, size, PROT_READ, kind, fileno(source), 0);
        char *in = mmap(NULL, size, PROT_READ | PROT_WRITE, kind, fileno(sink), 0);
        send_and_compare(out, in, size);
        VERIFY(in, size, 2);
    }
}

enum replacement { UNMAP, RAW_UNMAP, MAP_OVER, MOVE_ONTO, DONTNEED, ONE_PAGE, WAYS };

static void replace_pages(char *data, size_t size, enum replacement way)
{
    if (way == ONE_PAGE) data += size / 2, size = getpagesize();
    if (way == UNMAP || way == ONE_PAGE) OK(munmap(data, size));
    if (way == RAW_UNMAP) OK(syscall(SYS_munmap, data, size));
    if (way == DONTNEED) OK(madvise(data, size, MADV_DONTNEED));
    else if (way == MOVE_ONTO) CHECK(mremap(map_pages(size), size, size, MREMAP_MAYMOVE | MREMAP_FIXED, data) == data);
    else CHECK(mmap(data, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == data);
}

/* Bulk traffic, for long enough that a network peer is given its fastest path. */
static void warm_up(char *out, char *in, size_t size)
{
    for (int i = 0; i < 5; i++) {
        fill(out, size, i);
        send_and_compare(out, in, size);
        SETTLE();
    }
}

/* Under FI_MR_ALLOCATED, fi_mr(3) wants a region closed while its pages are replaced. */
static void replace_in_every_way(bool keeps_region)
{
    PAIR(.op_flags = FI_DELIVERY_COMPLETE, .movable_pages = keeps_region);
    size_t size = MiB;
    char *out = map_pages(size), *in = map_pages(size);
    warm_up(out, in, size);
    struct region r = register_region(b, in, size, READ_WRITE);
    for (int turn = 0; turn < 2 * WAYS; turn++) {
        if (!keeps_region) OK(fi_close(&r.mr->fid));
        replace_pages(turn % 2 ? in : out, size, turn / 2);
        fill(out, size, 100 + turn);
        send_and_compare(out, in, size);
        replace_pages(turn % 2 ? in : out, size, turn / 2);
        if (!keeps_region) r = register_region(b, in, size, READ_WRITE);
        /* The first write asks for a grant, and the second can use it. */
        for (int seed = 200 + turn; seed < 400; seed += 100) {
            fill(out, size, seed);
            DONE(START(fi_write(a->ep, out, size, NULL, B, r.address, r.key, op)));
            VERIFY(in, size, seed);
        }
    }
    OK(fi_close(&r.mr->fid));
}

CASE(replaced_pages_are_never_sent_or_filled_stale) { replace_in_every_way(true); }
CASE(a_region_that_is_registered_again_has_the_new_pages) { replace_in_every_way(false); }

CASE(a_heap_that_shrank_and_grew_is_never_sent_stale)
{
    PAIR();
    size_t size = MiB;
    char *in = map_pages(size);
    warm_up(map_pages(size), in, size);
    int shrunk = 0;
    for (int turn = 0; turn < 6; turn++) {
        char *out = sbrk(size);
        CHECK(out != (void *)-1);
        fill(out, size, turn);
        send_and_compare(out, in, size);
        if (sbrk(0) == out + size) sbrk(-size), shrunk++; /* unless malloc has built on top */
    }
    COMPARE(shrunk, >, 1);
}
