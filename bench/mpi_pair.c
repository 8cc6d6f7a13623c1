/* Two-rank figures at the MPI interface: mpi_pair PASSES FIGURE:SIZE...
 *
 * A rank only ever sends bytes that it has just received or written, so they cross between the
 * cores each time. A benchmark that resends an untouched buffer measures a copy within one cache.
 */
#include "pair.h"

enum { WINDOW = 64, BURST = 1000 };
#define WORLD MPI_COMM_WORLD

static unsigned char *front, *back;
/* Changes with each sample, so that stale data never passes a check. */
static uint64_t salt;

static void reserve(size_t size)
{
    static size_t reserved;
    if (front && size <= reserved)
        return;
    free(front);
    free(back);
    reserved = size;
    front = resident(size + 8);
    back = resident(size + 8);
}

static uint64_t pattern(uint64_t seed, size_t offset)
{
    return (seed + (offset << 20)) * 0x9e3779b97f4a7c15;
}

static void fill(unsigned char *bytes, size_t size, uint64_t seed)
{
    for (size_t at = 0; at < size; at += 8)
        *(uint64_t *)(bytes + at) = pattern(seed, at);
}

/* Each receiver adds one at both ends of a message, which proves every trip and not only the last. */
static inline void stamp(unsigned char *bytes, size_t size, long trips)
{
    if (size) {
        bytes[0] += trips;
        bytes[size - 1] += trips;
    }
}

static void verify(unsigned char *bytes, size_t size, uint64_t seed, long trips)
{
    size_t whole = size & ~(size_t)7;
    uint64_t wrong = 0, last = pattern(seed, whole);
    stamp(bytes, size, -trips);
    for (size_t at = 0; at < whole; at += 8)
        wrong |= *(uint64_t *)(bytes + at) ^ pattern(seed, at);
    REQUIRE(!wrong && !memcmp(bytes + whole, &last, size - whole),
            "rank %d received wrong data in a message of %zu bytes", rank, size);
}

static inline void put_out(const void *bytes, size_t size, int tag)
{
    MPI_Send(bytes, size, MPI_BYTE, peer, tag, WORLD);
    sent++;
}

static inline void take_in(void *bytes, size_t size)
{
    MPI_Recv(bytes, size, MPI_BYTE, peer, 0, WORLD, MPI_STATUS_IGNORE);
    stamp(bytes, size, 1);
}

/* echo: one message goes back and forth. The result is half a round trip. */

static void prepare_echo(size_t size)
{
    reserve(size);
    salt += 2;
    if (rank == 0) {
        fill(front, size, salt);
        put_out(front, size, 0);
        memset(front, 0, size);
    }
    take_in(front, size);
    if (rank == 1)
        put_out(front, size, 0);
}

static double run_echo(size_t size, long repeats)
{
    double start = now();
    for (long i = 0; i < repeats; i++) {
        if (rank == 0)
            put_out(front, size, 0);
        take_in(front, size);
        if (rank == 1)
            put_out(front, size, 0);
    }
    return (now() - start) / (2 * repeats);
}

static void check_echo(size_t size, long repeats)
{
    verify(front, size, salt, 2 * repeats + 2 - rank);
}

/* exchange: both ranks send at once what they last received. The result is one such step. */

static double run_exchange(size_t size, long repeats)
{
    double start = now();
    for (long i = 0; i < repeats; i++) {
        unsigned char *incoming = back;
        MPI_Sendrecv(front, size, MPI_BYTE, peer, 0, incoming, size, MPI_BYTE, peer, 0, WORLD,
                     MPI_STATUS_IGNORE);
        stamp(incoming, size, 1);
        back = front;
        front = incoming;
    }
    sent += repeats;
    return (now() - start) / repeats;
}

static void prepare_exchange(size_t size)
{
    reserve(size);
    salt += 2;
    fill(front, size, salt + rank);
    run_exchange(size, 1);
    memset(back, 0, size);
}

static void check_exchange(size_t size, long repeats)
{
    verify(front, size, salt + (repeats % 2 ? rank : peer), repeats + 1);
}

/* stream: bursts of numbered messages with blocking calls, each burst answered by an empty one. */

static double run_stream(size_t size, long repeats)
{
    REQUIRE(size >= sizeof salt, "a stream's messages have to hold their numbers");
    uint64_t *words = (uint64_t *)front, *last = &words[size / sizeof salt - 1];
    double start = now();
    for (long i = 0; i < repeats; i++) {
        for (int left = BURST; left; left--, salt++)
            if (rank == 0) {
                *words = *last = salt;
                put_out(front, size, 0);
            } else {
                MPI_Recv(front, size, MPI_BYTE, peer, 0, WORLD, MPI_STATUS_IGNORE);
                REQUIRE(*words == salt && *last == salt, "a message of the stream is wrong");
            }
        if (rank == 0)
            take_in(NULL, 0);
        else
            put_out(NULL, 0, 0);
    }
    return (now() - start) / (repeats * BURST);
}

/* rate: windows of numbered 8 B messages, each window answered by an empty one. */

static void wait_for_all(int count, MPI_Request *requests)
{
    /* Through a variable, or GCC takes MPICH's constant for an array of no length. */
    MPI_Status *volatile ignore = MPI_STATUSES_IGNORE;
    MPI_Waitall(count, requests, ignore);
}

static double run_rate(size_t size, long repeats)
{
    uint64_t numbers[WINDOW];
    MPI_Request requests[WINDOW];
    REQUIRE(size == sizeof *numbers, "rate is measured at 8 bytes");
    double start = now();
    for (long i = 0; i < repeats; i++, salt += WINDOW) {
        for (int slot = 0; slot < WINDOW; slot++)
            if (rank == 0) {
                numbers[slot] = salt + slot;
                MPI_Isend(&numbers[slot], size, MPI_BYTE, peer, 1, WORLD, &requests[slot]);
            } else {
                MPI_Irecv(&numbers[slot], size, MPI_BYTE, peer, 1, WORLD, &requests[slot]);
            }
        wait_for_all(WINDOW, requests);
        if (rank == 0) {
            sent += WINDOW;
            take_in(NULL, 0);
        } else {
            put_out(NULL, 0, 0);
            for (int slot = 0; slot < WINDOW; slot++)
                REQUIRE(numbers[slot] == salt + slot, "a message of the window is wrong");
        }
    }
    return (now() - start) / (repeats * WINDOW);
}

/* match: `depth` receives with distinct tags are posted, untimed, and then matched last first. */

static double run_match(size_t depth, long repeats)
{
    reserve(depth * sizeof(uint64_t));
    uint64_t *numbers = (uint64_t *)front;
    MPI_Request *requests = (MPI_Request *)back;
    double seconds = 0;
    for (long i = 0; i < repeats; i++, salt += depth) {
        if (rank == 0) {
            take_in(NULL, 0);
            double start = now();
            for (size_t slot = depth; slot--;)
                put_out(&(uint64_t){salt + slot}, 8, 1 + slot);
            take_in(NULL, 0);
            seconds += now() - start;
            continue;
        }
        for (size_t slot = 0; slot < depth; slot++)
            MPI_Irecv(&numbers[slot], 8, MPI_BYTE, peer, 1 + slot, WORLD, &requests[slot]);
        put_out(NULL, 0, 0);
        wait_for_all(depth, requests);
        put_out(NULL, 0, 0);
        for (size_t slot = 0; slot < depth; slot++)
            REQUIRE(numbers[slot] == salt + slot, "tag %zu matched the wrong message", 1 + slot);
    }
    return seconds / (repeats * depth);
}

/* put, get, fetch-add: rank 0 works on a word of rank 1, which waits inside MPI, and flushes
 * each operation. The window is over the program's own memory, so MPI cannot simply map it. */

static MPI_Win window = MPI_WIN_NULL;
static uint64_t *word;

static void prepare_word(size_t size)
{
    REQUIRE(size == sizeof *word, "one-sided operations are measured at 8 bytes");
    if (window == MPI_WIN_NULL) {
        word = resident(4096);
        MPI_Win_create(word, 4096, 1, MPI_INFO_NULL, WORLD, &window);
        MPI_Win_lock_all(0, window);
    }
    *word = salt += 1 << 24;
    MPI_Win_sync(window);
}

static double run_put(size_t size, long repeats)
{
    double start = now();
    for (long i = 1; rank == 0 && i <= repeats; i++) {
        uint64_t value = salt + i;
        MPI_Put(&value, size, MPI_BYTE, peer, 0, size, MPI_BYTE, window);
        MPI_Win_flush(peer, window);
    }
    return (now() - start) / repeats;
}

static double run_get(size_t size, long repeats)
{
    double start = now();
    for (long i = 0; rank == 0 && i < repeats; i++) {
        uint64_t value = 0;
        MPI_Get(&value, size, MPI_BYTE, peer, 0, size, MPI_BYTE, window);
        MPI_Win_flush(peer, window);
        REQUIRE(value == salt, "a get returned the wrong value");
    }
    return (now() - start) / repeats;
}

static double run_fetch_add(size_t size, long repeats)
{
    (void)size;
    double start = now();
    for (long i = 0; rank == 0 && i < repeats; i++) {
        uint64_t one = 1, old = 0;
        MPI_Fetch_and_op(&one, &old, MPI_UINT64_T, peer, 0, MPI_SUM, window);
        MPI_Win_flush(peer, window);
        REQUIRE(old == salt + i, "a fetch-add returned the wrong value");
    }
    return (now() - start) / repeats;
}

static void check_word(size_t size, long repeats)
{
    (void)size;
    MPI_Win_sync(window);
    REQUIRE(rank == 0 || *word == salt + repeats, "the target's word is wrong");
}

/* memcpy: one copy within one core's cache, as far as it fits. No message is involved. */

static double run_memcpy(size_t size, long repeats)
{
    double start = now();
    for (long i = 0; rank == 0 && i < repeats; i++) {
        memcpy(back, front, size);
        __asm__ volatile("" ::: "memory");
    }
    return (now() - start) / repeats;
}

static void prepare_memcpy(size_t size)
{
    reserve(size);
    run_memcpy(size, 1);
}

int main(int argc, char **argv)
{
    static const struct figure figures[] = {
        {"echo", prepare_echo, run_echo, check_echo},
        {"exchange", prepare_exchange, run_exchange, check_exchange},
        {"stream", reserve, run_stream, NULL},
        {"rate", NULL, run_rate, NULL},
        {"match", NULL, run_match, NULL},
        {"put", prepare_word, run_put, check_word},
        {"get", prepare_word, run_get, NULL},
        {"fetch-add", prepare_word, run_fetch_add, check_word},
        {"memcpy", prepare_memcpy, run_memcpy, NULL},
    };
    start_pair(&argc, &argv);
    /* Stacks give a peer their fastest path only once it has proved busy. */
    run_echo(0, 256);
    run_cases(argc, argv, figures, COUNT(figures));
    if (window != MPI_WIN_NULL) {
        MPI_Win_unlock_all(window);
        MPI_Win_free(&window);
    }
    finish_pair();
}
