/* Small tagged messages between two endpoints of one thread: budget send|receive BYTES [slept]
 *
 * After a warm-up, one side of each message runs with callgrind collecting, and both sides run
 * between two calls of getppid, which mark the stretch in a trace of system calls. The program
 * supplies the process's allocator entry points, and so counts the plugin's allocations.
 */
#include "../../bench/fabric.h"

#include <valgrind/callgrind.h>

/* Several times round any ring, so that returning credits is part of the mean. */
enum { MESSAGES = 4096, MOST_WORDS = 512 };

static _Thread_local long allocations;

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t),
    *__libc_memalign(size_t, size_t);

void *malloc(size_t size) { return allocations++, __libc_malloc(size); }
void *calloc(size_t count, size_t size) { return allocations++, __libc_calloc(count, size); }
void *realloc(void *old, size_t size) { return allocations++, __libc_realloc(old, size); }
void *aligned_alloc(size_t align, size_t size) { return allocations++, __libc_memalign(align, size); }

int posix_memalign(void **memory, size_t align, size_t size)
{
    return (*memory = aligned_alloc(align, size)) ? 0 : ENOMEM;
}

static struct endpoint *sender, *receiver;
static fi_addr_t to_receiver, to_sender;

#define COUNTED_IF(wanted, statement) \
    do {                              \
        if (wanted)                   \
            CALLGRIND_TOGGLE_COLLECT; \
        statement;                    \
        if (wanted)                   \
            CALLGRIND_TOGGLE_COLLECT; \
    } while (0)

static inline void transfer(bool count_send, bool count_receive, size_t size)
{
    static uint64_t out[MOST_WORDS], in[MOST_WORDS];
    size_t last = size / 8 - 1;
    for (uint64_t i = 1; i <= MESSAGES; i++) {
        out[last] = i;
        size_t goal = receiver->done + 1;
        COUNTED_IF(count_receive, INSIST(fi_trecv(receiver->ep, in, size, NULL, to_sender, 7, 0, in),
                                         poll_once(receiver)));
        COUNTED_IF(count_send, INSIST(fi_tinject(sender->ep, out, size, to_receiver, 7), poll_once(sender)));
        COUNTED_IF(count_receive, while (receiver->done < goal) poll_once(receiver));
        REQUIRE(in[last] == i, "message %lu arrived as %lu", i, in[last]);
    }
}

int main(int argc, char **argv)
{
    size_t size = argc >= 3 ? atol(argv[2]) : 0;
    REQUIRE(size && size % 8 == 0 && size <= 8 * MOST_WORDS, "usage: %s send|receive BYTES [slept]", argv[0]);
    bool count_send = !strcmp(argv[1], "send");
    struct domain domain = open_domain(FI_THREAD_DOMAIN, 0);

    /* Opening an endpoint does allocate, inside the plugin: proof that the count sees it. */
    allocations = 0;
    sender = open_endpoints(&domain, 2);
    receiver = sender + 1;
    report("allocations_to_open", allocations - 1);

    to_receiver = insert(sender, receiver->name);
    to_sender = insert(receiver, sender->name);
    if (argc == 4) {
        /* One blocking wait, and then long enough for the receiver to count as polling again. */
        REQUIRE(fi_cq_sread(receiver->cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, 20) == -FI_EAGAIN, "no wait");
        for (int i = 0; i < 4 * 300; i++) {
            deliver(sender, to_receiver, receiver);
            if (i % 300 == 0)
                usleep(110 * 1000);
        }
    }
    for (int i = 0; i < MESSAGES; i++)
        deliver(sender, to_receiver, receiver);
    transfer(false, false, size);

    allocations = 0;
    getppid();
    transfer(count_send, !count_send, size);
    getppid();
    report("allocations", allocations);
    report("messages", MESSAGES);
    close_endpoints(sender, 2);
    close_domain(&domain);
}
