/* What the data-checked MPI programs share: start-up, failure, and byte patterns.
 *
 * A program prints "PASS name" from rank 0 once every rank has passed, and ends the job
 * at the first wrong byte. `--scale PERCENT` shrinks its rounds and largest message,
 * for emulated hosts; `--only NAME` runs one of its steps.
 */
#ifndef CHECK_H
#define CHECK_H

#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define WORLD MPI_COMM_WORLD
#define KIB 1024
#define MIB (1024 * KIB)
#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

static int rank, ranks;
static int arg_count;
static char **args;

#define CHECK(condition, ...)                                                              \
    do {                                                                                   \
        if (!(condition)) {                                                                \
            char why[256];                                                                 \
            snprintf(why, sizeof why, __VA_ARGS__);                                        \
            fprintf(stderr, "FAIL rank %d, %s:%d: %s\n", rank, __func__, __LINE__, why);   \
            MPI_Abort(WORLD, 1);                                                           \
            exit(1);                                                                       \
        }                                                                                  \
    } while (0)

/* The word after `name` on the command line, or NULL. */
static inline const char *option(const char *name)
{
    for (int i = 1; i + 1 < arg_count; i++)
        if (!strcmp(args[i], name))
            return args[i + 1];
    return NULL;
}

static inline int number_option(const char *name, int fallback)
{
    return option(name) ? atoi(option(name)) : fallback;
}

/* `full` at the chosen scale, and at least 1. */
static inline int scaled(int full)
{
    long value = (long)full * number_option("--scale", 100) / 100;
    return value > 0 ? (int)value : 1;
}

static inline void start(int argc, char **argv, int threading)
{
    int provided;
    arg_count = argc;
    args = argv;
    MPI_Init_thread(NULL, NULL, threading, &provided);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    CHECK(provided >= threading, "asked for thread level %d, got %d", threading, provided);
}

static inline int finish(const char *name)
{
    MPI_Barrier(WORLD);
    MPI_Finalize();
    if (rank == 0)
        printf("PASS %s\n", name);
    return 0;
}

struct step {
    const char *name;
    void (*run)(void);
};
#define STEP(function) {#function, function}

/* Barriers keep one step's wildcard receives from taking the next step's messages. */
static inline void run_steps(const struct step *steps, int count)
{
    const char *only = option("--only");
    int ran = 0;
    CHECK(ranks >= 2, "needs at least 2 ranks");
    for (int i = 0; i < count; i++) {
        if (only && strcmp(only, steps[i].name))
            continue;
        steps[i].run();
        MPI_Barrier(WORLD);
        if (rank == 0)
            fprintf(stderr, "done: %s\n", steps[i].name);
        ran++;
    }
    CHECK(ran, "there is no step named %s", only);
}

/* In a ring of ranks split between two hosts, some links are local and some are not. */
static inline int next_rank(void) { return (rank + 1) % ranks; }
static inline int previous_rank(void) { return (rank + ranks - 1) % ranks; }

static inline double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* Memory filled with UNTOUCHED, so that a write beyond a message shows. */
#define UNTOUCHED 0xEE
static inline void *allocate(size_t length)
{
    void *memory = malloc(length + 1);
    CHECK(memory, "no memory for %zu bytes", length);
    return memset(memory, UNTOUCHED, length + 1);
}

/* Names one message, so that no other message's bytes can pass for it. */
static inline uint32_t seed(int from, int to, int number)
{
    return (uint32_t)from * 0x9E3779B1u + (uint32_t)to * 0x85EBCA77u + (uint32_t)number * 0xC2B2AE3Du + 1;
}

/* Has no short period, so a chunk in the wrong place shows too. */
static inline unsigned char pattern(uint32_t message, size_t offset)
{
    uint32_t mixed = (message + (uint32_t)offset) * 0x9E3779B1u;
    return (unsigned char)(((mixed ^ (mixed >> 15)) * 0x85EBCA77u) >> 24);
}

static inline void *fill(void *buffer, size_t length, uint32_t message)
{
    for (size_t i = 0; i < length; i++)
        ((unsigned char *)buffer)[i] = pattern(message, i);
    return buffer;
}

static inline void *make_message(size_t length, uint32_t message)
{
    return fill(allocate(length), length, message);
}

static inline size_t first_difference(const void *buffer, size_t length, uint32_t message)
{
    size_t i = 0;
    while (i < length && ((const unsigned char *)buffer)[i] == pattern(message, i))
        i++;
    return i;
}

#define CHECK_BYTES(buffer, length, message)                                               \
    do {                                                                                   \
        size_t wrong = first_difference(buffer, length, message);                          \
        CHECK(wrong == (size_t)(length), "byte %zu of %zu is wrong", wrong, (size_t)(length)); \
    } while (0)

/* For a buffer from allocate(): the bytes, the reported length, and nothing after them. */
#define CHECK_RECEIVED(buffer, length, message, status)                                    \
    do {                                                                                   \
        int received;                                                                      \
        MPI_Get_count(status, MPI_BYTE, &received);                                        \
        CHECK(received == (length), "got %d bytes, not %d", received, (int)(length));      \
        CHECK_BYTES(buffer, length, message);                                              \
        CHECK(((unsigned char *)(buffer))[length] == UNTOUCHED, "written past byte %d", (int)(length)); \
    } while (0)

/* One length for each way that a message can travel: inline, eager, in pieces, by rendezvous. */
#define PROTOCOLS 6
static inline int protocol_length(int index)
{
    const int lengths[PROTOCOLS] = {0, 8, 1000, 9 * KIB + 1, 70 * KIB, 128 * KIB + scaled(2 * MIB)};
    return lengths[index % PROTOCOLS];
}

#endif
