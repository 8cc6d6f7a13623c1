/* What a program sees of its node, and each kind of window, at the thread level of `--threads`.
 *
 * The ranks must be spread evenly over `--nodes` nodes (default 1). Lines that start with "view:" are
 * what the MPI tells the program, for comparison with the same job without rsmlx.
 */
#include <stddef.h>

#include "check.h"

static int thread_level(int argc, char **argv)
{
    const char *names[] = {"single", "funneled", "serialized", "multiple"};
    const int levels[] = {MPI_THREAD_SINGLE, MPI_THREAD_FUNNELED, MPI_THREAD_SERIALIZED, MPI_THREAD_MULTIPLE};
    arg_count = argc;
    args = argv;
    for (int i = 0; option("--threads") && i < COUNT(names); i++)
        if (!strcmp(option("--threads"), names[i]))
            return levels[i];
    return MPI_THREAD_MULTIPLE;
}

static void attributes(void)
{
    int *tag_limit, found, level;
    MPI_Comm_get_attr(WORLD, MPI_TAG_UB, &tag_limit, &found);
    MPI_Query_thread(&level);
    if (rank == 0)
        printf("view: thread level %d\nview: largest tag %d\n", level, *tag_limit);
}

static MPI_Comm this_node(void)
{
    MPI_Comm node;
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    return node;
}

static void ranks_share_a_node(void)
{
    MPI_Comm node = this_node();
    int size;
    MPI_Comm_size(node, &size);
    CHECK(size == ranks / number_option("--nodes", 1), "its node has %d of the %d ranks", size, ranks);
    MPI_Comm_free(&node);
}

static void shared_window(void)
{
    MPI_Comm node = this_node();
    MPI_Win window;
    MPI_Aint length;
    char *mine, *theirs;
    int unit, here, size;
    MPI_Comm_rank(node, &here);
    MPI_Comm_size(node, &size);
    const int next = (here + 1) % size;
    MPI_Win_allocate_shared(KIB, 1, MPI_INFO_NULL, node, &mine, &window);
    MPI_Win_shared_query(window, next, &length, &unit, &theirs);
    CHECK(theirs && length >= KIB, "the next rank's part has %ld bytes at %p", (long)length, theirs);
    MPI_Win_fence(0, window);
    fill(mine, KIB, seed(here, 0, 0));
    MPI_Win_fence(0, window);
    CHECK_BYTES(theirs, KIB, seed(next, 0, 0));
    MPI_Win_free(&window);
    MPI_Comm_free(&node);
}

struct contents {
    int64_t sum, swapped;
    char bytes[9 * KIB];
};

/* Puts, adds and swaps in the next rank's `struct contents` at `there`, and frees the window. */
static void use_window(MPI_Win window, struct contents *mine, MPI_Aint there)
{
    const int length = sizeof mine->bytes, to = next_rank();
    const int64_t zero = 0, mark = rank + 1;
    int64_t sum = -1, swapped = -1;
    char *out = make_message(length, seed(rank, to, 1));
    memset(mine, 0, sizeof *mine);
    MPI_Barrier(WORLD);

    MPI_Win_lock(MPI_LOCK_SHARED, to, 0, window);
    MPI_Put(out, length, MPI_BYTE, to, there + offsetof(struct contents, bytes), length, MPI_BYTE, window);
    MPI_Fetch_and_op(&mark, &sum, MPI_INT64_T, to, there + offsetof(struct contents, sum), MPI_SUM, window);
    MPI_Compare_and_swap(&mark, &zero, &swapped, MPI_INT64_T, to, there + offsetof(struct contents, swapped), window);
    MPI_Win_unlock(to, window);
    CHECK(sum == 0 && swapped == 0, "fetched %lld and %lld", (long long)sum, (long long)swapped);
    MPI_Barrier(WORLD);

    MPI_Win_lock(MPI_LOCK_SHARED, rank, 0, window);
    CHECK_BYTES(mine->bytes, length, seed(previous_rank(), rank, 1));
    CHECK(mine->sum == previous_rank() + 1 && mine->swapped == mine->sum, "holds %lld and %lld",
          (long long)mine->sum, (long long)mine->swapped);
    MPI_Win_unlock(rank, window);
    MPI_Win_free(&window);
    free(out);
}

static void created_window(void)
{
    static struct contents mine;
    MPI_Win window;
    MPI_Win_create(&mine, sizeof mine, 1, MPI_INFO_NULL, WORLD, &window);
    use_window(window, &mine, 0);
}

static void allocated_window(void)
{
    struct contents *mine;
    MPI_Win window;
    MPI_Win_allocate(sizeof *mine, 1, MPI_INFO_NULL, WORLD, &mine, &window);
    use_window(window, mine, 0);
}

static void dynamic_window(void)
{
    static struct contents mine;
    MPI_Win window;
    MPI_Aint here, there;
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
    MPI_Win_attach(window, &mine, sizeof mine);
    MPI_Get_address(&mine, &here);
    MPI_Sendrecv(&here, 1, MPI_AINT, previous_rank(), 0, &there, 1, MPI_AINT, next_rank(), 0, WORLD, MPI_STATUS_IGNORE);
    use_window(window, &mine, there);
}

int main(int argc, char **argv)
{
    const struct step steps[] = {
        STEP(attributes),     STEP(ranks_share_a_node), STEP(shared_window),
        STEP(created_window), STEP(allocated_window),   STEP(dynamic_window),
    };
    start(argc, argv, thread_level(argc, argv));
    run_steps(steps, COUNT(steps));
    return finish("node");
}
