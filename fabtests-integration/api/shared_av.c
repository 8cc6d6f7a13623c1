/* Named address vectors, which the processes of one user share. */
#include "support/support.h"

static char name[64];

static int try_named(struct node *node, uint64_t flags, struct fid_av **av, fi_addr_t **map)
{
    struct fi_av_attr attr = {.type = FI_AV_TABLE, .name = name, .flags = flags};
    int error = fi_av_open(node->domain, &attr, av, NULL);
    if (map) *map = attr.map_addr;
    return error;
}

static struct node *open_domain(void)
{
    if (!*name) snprintf(name, sizeof name, "/any name/%d %f", getpid(), now());
    return OPEN(.more_caps = FI_SHARED_AV, .disabled = true);
}

/* A node whose endpoint uses the named vector. */
static struct node *open_sharer(uint64_t flags, fi_addr_t **map)
{
    struct node *node = open_domain();
    OK(fi_close(&node->ep->fid));
    OK(fi_close(&node->av->fid));
    OK(try_named(node, flags, &node->av, map));
    OK(fi_endpoint(node->domain, node->info, &node->ep, NULL));
    OK(fi_ep_bind(node->ep, &node->av->fid, 0));
    OK(fi_ep_bind(node->ep, &node->cq->fid, FI_TRANSMIT | FI_RECV));
    OK(fi_enable(node->ep));
    OK(fi_getname(&node->ep->fid, node->name, &(size_t){NAME_SIZE}));
    node->manual = false;
    return node;
}

static bool exists(void)
{
    struct node *node = open_domain();
    struct fid_av *av;
    int error = try_named(node, FI_READ, &av, NULL);
    EQ(error ?: fi_close(&av->fid), error ? -FI_ENOENT : 0);
    close_node(node);
    return !error;
}

static void read_along(void)
{
    fi_addr_t *map;
    struct node *reader = open_sharer(FI_READ, &map);
    EQ(fi_av_insert(reader->av, reader->name, 1, NULL, 0, NULL), -FI_EACCES);
    EQ(fi_av_remove(reader->av, &map[0], 1, 0), -FI_EACCES);
    say(reader, map[0], 8, 1);
    AWAIT(board->step == 1);
    say(reader, 0, 8, 2);
    struct op *op = receive(reader, ANY, NULL, 0, 3);
    publish(reader, 1);
    EQ(DONE(op).src_addr, 1);
    EQ(map[1], 1);
}

CASE(a_reader_sees_insertions_and_removals_at_once)
{
    a = open_sharer(0, NULL), b = OPEN(0), c = OPEN(0);
    fi_addr_t first = meet(a, b->name);
    pid_t child = spawn(1, read_along);
    hear(b, ANY, 8, 1);
    OK(fi_av_remove(a->av, &first, 1, 0));
    EQ(meet(a, c->name), 0);
    board->step = 1;
    hear(c, ANY, 8, 2);
    EQ(meet(a, a->name), 1);
    DONE(send_to(a, meet_slot(a, 1), NULL, 0, 3));
    REAP(child);
}

static void enter_myself(void)
{
    barrier();
    struct node *node = open_sharer(0, NULL);
    fi_addr_t mine = meet(node, node->name);
    COMPARE(mine, <, ranks);
    EQ(board->values[mine]++, 0);
    barrier();
    rank = mine;
    all_to_all(node, 100);
    barrier();
}

CASE(processes_that_create_one_name_at_once_get_one_vector)
{
    CHECK(!exists());
    run_ranks(scaled(12, 4), enter_myself);
}

static void hold(void)
{
    struct node *node = open_sharer(0, NULL);
    EQ(meet(node, node->name), board->step);
    board->step++;
    for (;;) pause();
}

HOST_CASE(a_vector_outlives_its_creator_and_no_more_than_its_last_holder)
{
    CHECK(!exists());
    long segments = SEGMENTS(), files = count_entries("/dev/shm");
    pid_t creator = spawn(1, hold);
    AWAIT(board->step == 1);
    pid_t second = spawn(2, hold);
    AWAIT(board->step == 2);
    kill_and_reap(creator);
    pid_t third = spawn(3, hold);
    AWAIT(board->step == 3);
    kill_and_reap(second);
    CHECK(exists());
    kill_and_reap(third);
    EQ(SEGMENTS(), segments);
    EQ(count_entries("/dev/shm"), files);
    CHECK(!exists());
}

static void be_somebody_else(void)
{
    become_user(12345);
    CHECK(!exists());
    struct node *node = open_sharer(0, NULL);
    EQ(meet(node, node->name), 0);
}

HOST_CASE(other_names_and_other_users_have_vectors_of_their_own)
{
    a = open_sharer(0, NULL);
    EQ(meet(a, a->name), 0);
    REAP(spawn(1, be_somebody_else));
    strcat(name, "2");
    CHECK(!exists());
    b = open_sharer(0, NULL);
    EQ(meet(b, b->name), 0);
}

CASE(a_missing_or_overlong_name_is_refused)
{
    a = open_domain();
    struct fid_av *av;
    EQ(fi_av_open(a->domain, &(struct fi_av_attr){.flags = FI_READ}, &av, NULL), -FI_EINVAL);
    char overlong[1000] = {0};
    memset(overlong, 'x', sizeof overlong - 1);
    EQ(fi_av_open(a->domain, &(struct fi_av_attr){.name = overlong}, &av, NULL), -FI_EINVAL);
}
