/* What the many-rank programs share: steps, buffers, their contents, and the neighbours of a halo. */
#pragma once
#include "common.h"

#include <pthread.h>

enum { INCAST_WINDOW = 8 };

static int rank, ranks;
static char *out, *in;
/* Counts the steps of the whole job, so that stale data never passes a check. */
static uint64_t step;
/* Whether this step checks every word. */
static bool whole;

struct figure {
    const char *name;
    void (*run)(size_t size);
};

static inline void take_steps(const struct figure *figure, size_t size, long count)
{
    for (; count > 0; count--, step++)
        figure->run(size);
}

static inline void init_shared_barrier(pthread_barrier_t *barrier, int processes)
{
    pthread_barrierattr_t between_processes;
    pthread_barrierattr_init(&between_processes);
    pthread_barrierattr_setpshared(&between_processes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(barrier, &between_processes, processes);
}

/* The buffers for sending and receiving only grow, so that their pages are new to a stack once. */
static inline void reserve_buffers(size_t out_size, size_t in_size)
{
    static size_t reserved[2];
    if (out_size > reserved[0])
        free(out), out = resident(reserved[0] = out_size);
    if (in_size > reserved[1])
        free(in), in = resident(reserved[1] = in_size);
}

typedef uint64_t two_words __attribute__((vector_size(16), aligned(8), may_alias));

/* The first word of a message. Each further word is one more. */
static inline uint64_t seed_of(uint64_t step, int source, int slot)
{
    return (step << 44) + ((uint64_t)source << 33) + ((uint64_t)slot << 22);
}

/* Writes the whole message, as an application does, so that the data has to cross between cores. */
static inline void write_message(void *bytes, size_t size, uint64_t seed)
{
    two_words next = {seed, seed + 1}, *to = bytes;
    for (size_t i = 0; i < size / 16; i++, next += 2)
        to[i] = next;
    ((uint64_t *)bytes)[size / 8 - 1] = seed + size / 8 - 1;
}

/* Checks that word `i` is `seed + i * stride`: every word if `whole`, and else the first and last. */
static inline void check_message(const void *bytes, size_t size, uint64_t seed, uint64_t stride)
{
    const uint64_t *words = bytes;
    size_t last = size / 8 - 1;
    uint64_t wrong = (words[0] ^ seed) | (words[last] ^ (seed + last * stride));
    for (size_t i = 1; whole && i < last; i++)
        wrong |= words[i] ^ (seed + i * stride);
    REQUIRE(!wrong, "wrong data in a message of %zu bytes that should start with %#lx", size, seed);
}

/* Checks the message that `source` sent in this step. */
static inline void check(const char *bytes, size_t size, int source, int slot)
{
    check_message(bytes, size, seed_of(step, source, slot), 1);
}

/* Directions count from (-1, -1, -1) to (1, 1, 1), so the opposite of `d` is `NEIGHBOURS - 1 - d`. */
enum { NEIGHBOURS = 26 };

struct neighbour {
    int rank;
    /* The message to or from it, and its place in a buffer that holds all of them. */
    size_t size, offset;
};

/* Lays the ranks out in a periodic grid that is as near to a cube as their number allows. An edge is
 * a sixteenth of a face, and a corner one word. Returns the bytes of all the messages. */
static inline size_t find_neighbours(struct neighbour *all, size_t face)
{
    int sides[3] = {1, 1, ranks};
    for (int x = 1; x * x * x <= ranks; x++)
        for (int y = x; x * y * y <= ranks; y++)
            if (ranks % (x * y) == 0 && ranks / (x * y) <= sides[2])
                sides[0] = x, sides[1] = y, sides[2] = ranks / (x * y);
    size_t sizes[] = {0, face, (face / 16 & ~(size_t)7) ?: 8, 8}, offset = 0;
    for (int d = 0; d < NEIGHBOURS; d++) {
        int steps = d + (d >= NEIGHBOURS / 2), other = 0, axes = 0;
        for (int axis = 0, below = 1; axis < 3; below *= sides[axis++], steps /= 3) {
            int move = steps % 3 - 1;
            other += (rank / below + move + sides[axis]) % sides[axis] * below;
            axes += move != 0;
        }
        all[d] = (struct neighbour){other, sizes[axes], offset};
        offset += sizes[axes];
    }
    return offset;
}

/* Returns the neighbours for faces of this size, with room in both buffers for their messages. */
static inline const struct neighbour *prepare_halo(size_t face)
{
    static struct neighbour around[NEIGHBOURS];
    static size_t laid_out, total;
    if (laid_out != face)
        total = find_neighbours(around, laid_out = face);
    reserve_buffers(total, total);
    return around;
}
