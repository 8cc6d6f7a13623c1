/* One-sided communication under fence and lock, on static and dynamic windows.
 *
 * Windows are made over our own memory: MPI_Win_allocate would let the MPI map it
 * between local ranks and bypass the provider.
 */
#include "check.h"

struct window {
    MPI_Win handle;
    char *memory;
    /* For each rank, the displacement at which its memory starts. */
    MPI_Aint *start;
    int dynamic, native_atomics;
};

enum { STATIC, DYNAMIC };

/* MPICH and Intel MPI emulate accumulates with messages unless these hints allow the provider's atomics. */
static struct window open_window(size_t length, int dynamic, int native_atomics)
{
    struct window window = {MPI_WIN_NULL, calloc(length, 1), calloc(ranks, sizeof(MPI_Aint)), dynamic, native_atomics};
    MPI_Info hints;
    MPI_Info_create(&hints);
    if (native_atomics) {
        MPI_Info_set(hints, "disable_shm_accumulate", "true");
        MPI_Info_set(hints, "which_accumulate_ops", "sum,replace,no_op,cswap");
    }
    if (dynamic) {
        MPI_Aint mine;
        MPI_Win_create_dynamic(hints, WORLD, &window.handle);
        MPI_Win_attach(window.handle, window.memory, length);
        MPI_Get_address(window.memory, &mine);
        MPI_Allgather(&mine, 1, MPI_AINT, window.start, 1, MPI_AINT, WORLD);
    } else {
        MPI_Win_create(window.memory, length, 1, hints, WORLD, &window.handle);
    }
    MPI_Info_free(&hints);
    return window;
}

static void close_window(struct window *window)
{
    MPI_Barrier(WORLD);
    if (window->dynamic)
        MPI_Win_detach(window->handle, window->memory);
    MPI_Win_free(&window->handle);
    free(window->memory);
    free(window->start);
}

/* An access epoch on the next rank, by fence or by lock. Afterwards every rank's access is over. */
static void begin(struct window *window, int locked)
{
    if (locked) {
        MPI_Barrier(WORLD);
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, next_rank(), 0, window->handle);
    } else {
        MPI_Win_fence(0, window->handle);
    }
}

static void end(struct window *window, int locked)
{
    if (locked) {
        MPI_Win_unlock(next_rank(), window->handle);
        MPI_Barrier(WORLD);
    } else {
        MPI_Win_fence(MPI_MODE_NOSUCCEED, window->handle);
    }
}

static void put_and_get(int dynamic, int locked)
{
    enum { OFFSET = 3 };
    struct window window = open_window(OFFSET + protocol_length(PROTOCOLS - 1) + 1, dynamic, 0);
    const MPI_Aint there = window.start[next_rank()] + OFFSET;
    for (int i = 0; i < PROTOCOLS; i++) {
        int length = protocol_length(i);
        unsigned char *out = make_message(length, seed(rank, next_rank(), i)), *in = allocate(length);

        begin(&window, locked);
        MPI_Put(out, length, MPI_BYTE, next_rank(), there, length, MPI_BYTE, window.handle);
        end(&window, locked);
        CHECK_BYTES(window.memory + OFFSET, length, seed(previous_rank(), rank, i));
        CHECK(!window.memory[OFFSET - 1] && !window.memory[OFFSET + length], "a put of %d bytes spilled", length);

        fill(window.memory + OFFSET, length, seed(rank, previous_rank(), -i));
        begin(&window, locked);
        MPI_Get(in, length, MPI_BYTE, next_rank(), there, length, MPI_BYTE, window.handle);
        end(&window, locked);
        CHECK_BYTES(in, length, seed(next_rank(), rank, -i));
        CHECK(in[length] == UNTOUCHED, "a get of %d bytes spilled", length);
        free(out);
        free(in);
    }
    close_window(&window);
}

static void put_and_get_under_fence(void) { put_and_get(STATIC, 0); }
static void put_and_get_under_lock(void) { put_and_get(STATIC, 1); }
static void put_and_get_in_a_dynamic_window(void) { put_and_get(DYNAMIC, 1); }

/* Every rank adds into every rank at once. */
static void accumulate_in(struct window *window, int count)
{
#ifdef I_MPI_VERSION
    /* Intel MPI 2021.18 passes wild iovecs to any provider when it has to split a native
     * accumulate, so stay within the 4 KiB that one atomic operation carries. */
    if (window->native_atomics && count > 512)
        count = 512;
#endif
    int64_t *mine = allocate(count * 8), *sums = (int64_t *)window->memory;
    for (int i = 0; i < count; i++)
        mine[i] = (int64_t)(rank + 1) * (i + 1);
    MPI_Win_fence(0, window->handle);
    for (int to = 0; to < ranks; to++)
        MPI_Accumulate(mine, count, MPI_INT64_T, to, window->start[to], count, MPI_INT64_T, MPI_SUM, window->handle);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window->handle);
    for (int i = 0; i < count; i++)
        CHECK(sums[i] == (int64_t)(i + 1) * ranks * (ranks + 1) / 2, "element %d of %d is %lld (dynamic %d, native %d)",
              i, count, (long long)sums[i], window->dynamic, window->native_atomics);
    free(mine);
}

/* Draws `count` tickets from a counter at rank 0. No ticket may be lost or drawn twice. */
static void draw_tickets(struct window *window, int count, int64_t (*draw)(struct window *))
{
    int *drawn = calloc((size_t)count * ranks, sizeof *drawn);
    MPI_Win_lock_all(0, window->handle);
    for (int i = 0; i < count; i++) {
        int64_t ticket = draw(window);
        CHECK(ticket >= 0 && ticket < count * ranks, "drew ticket %lld", (long long)ticket);
        drawn[ticket]++;
    }
    MPI_Win_unlock_all(window->handle);
    MPI_Allreduce(MPI_IN_PLACE, drawn, count * ranks, MPI_INT, MPI_SUM, WORLD);
    for (int ticket = 0; ticket < count * ranks; ticket++)
        CHECK(drawn[ticket] == 1, "ticket %d was drawn %d times", ticket, drawn[ticket]);
    free(drawn);
}

static int64_t by_fetch_and_add(struct window *window)
{
    int64_t one = 1, ticket;
    MPI_Fetch_and_op(&one, &ticket, MPI_INT64_T, 0, window->start[0], MPI_SUM, window->handle);
    MPI_Win_flush(0, window->handle);
    return ticket;
}

static int64_t by_compare_and_swap(struct window *window)
{
    for (int64_t guess = 0, found;; guess = found) {
        int64_t next = guess + 1;
        MPI_Compare_and_swap(&next, &guess, &found, MPI_INT64_T, 0, window->start[0], window->handle);
        MPI_Win_flush(0, window->handle);
        if (found == guess)
            return found;
    }
}

static void fetch_and_add_in(struct window *window, int count) { draw_tickets(window, count, by_fetch_and_add); }
static void compare_and_swap_in(struct window *window, int count) { draw_tickets(window, count, by_compare_and_swap); }

static void in_each_kind_of_window(void (*check)(struct window *, int), int count)
{
    for (int dynamic = STATIC; dynamic <= DYNAMIC; dynamic++) {
        for (int native_atomics = 0; native_atomics < 2; native_atomics++) {
#ifdef I_MPI_VERSION
            /* Intel MPI 2021.18 exchanges no keys for a dynamic window. With these hints it still
             * issues atomics there, under uninitialised keys, which the target rightly refuses. */
            if (dynamic && native_atomics)
                continue;
#endif
            struct window window = open_window(count * 8, dynamic, native_atomics);
            check(&window, count);
            close_window(&window);
        }
    }
}

static void accumulate(void)
{
    in_each_kind_of_window(accumulate_in, 1);
    in_each_kind_of_window(accumulate_in, 600 + scaled(20000));
}

static void fetch_and_add(void) { in_each_kind_of_window(fetch_and_add_in, 4 + scaled(100)); }
static void compare_and_swap(void) { in_each_kind_of_window(compare_and_swap_in, 2 + scaled(20)); }

int main(int argc, char **argv)
{
    const struct step steps[] = {
        STEP(put_and_get_under_fence), STEP(put_and_get_under_lock), STEP(put_and_get_in_a_dynamic_window),
        STEP(accumulate),              STEP(fetch_and_add),          STEP(compare_and_swap),
    };
    start(argc, argv, MPI_THREAD_SINGLE);
    run_steps(steps, COUNT(steps));
    return finish("windows");
}
