/* Child processes, the board on which they meet, and how they are confined. */
#include "support.h"

#include <fcntl.h>
#include <grp.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>

int rank, ranks;
struct board *board;

pid_t spawn(int number, void (*body)(void))
{
    pid_t child = fork();
    COMPARE(child, >=, 0);
    if (child) return child;
    OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
    rank = number;
    disown_nodes();
    body();
    close_all();
    exit(0);
}

int wait_for(pid_t child)
{
    int status;
    AWAIT(waitpid(child, &status, WNOHANG) == child);
    return status;
}

void kill_and_reap(pid_t child)
{
    OK(kill(child, SIGKILL));
    EQ(wait_for(child), SIGKILL);
}

void run_ranks(int count, void (*body)(void))
{
    ranks = count;
    memset(board, 0, sizeof *board);
    for (int i = 0; i < count; i++) spawn(i, body);
    for (int i = 0, status; i < count; i++) {
        COMPARE(wait(&status), >, 0);
        OK(status);
    }
}

void publish(struct node *node, int slot)
{
    memcpy(board->slots[slot].name, node->name, NAME_SIZE);
    board->slots[slot].published = true;
}

fi_addr_t meet_slot(struct node *node, int slot)
{
    DOZE_UNTIL(board->slots[slot].published);
    return meet(node, board->slots[slot].name);
}

struct region share_region(struct node *node, void *data, size_t size, uint64_t access)
{
    struct region region = register_region(node, data, size, access);
    board->values[ADDRESS] = region.address;
    board->values[KEY] = region.key;
    return region;
}

struct node *join(struct spec spec)
{
    struct node *node = open_node(spec);
    publish(node, rank);
    for (int i = 0; i < ranks; i++) EQ(meet_slot(node, i), i);
    return node;
}

void barrier(void)
{
    int goal = (board->arrivals++ / ranks + 1) * ranks;
    UNTIL(board->arrivals >= goal, (progress(), usleep(200)));
}

void all_to_all(struct node *node, size_t size)
{
    struct op *sends[ranks];
    char *data = patterned(size, rank);
    for (int i = 1; i < ranks; i++) sends[i] = send_to(node, (rank + i) % ranks, data, size, rank);
    for (int i = 1; i < ranks; i++) {
        int from = (rank + ranks - i) % ranks;
        hear(node, from, size, from);
    }
    for (int i = 1; i < ranks; i++) DONE(sends[i]);
    free(data);
}

void enter_namespaces(int flags)
{
    OK(unshare(flags));
    if (!(flags & CLONE_NEWPID)) return;
    pid_t child = fork();
    if (child) _exit(wait_for(child) != 0);
    OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
    EQ(getpid(), 1);
}

void become_user(uid_t user)
{
    /* Load the plugin first: the new user may not be able to read the build tree. */
    struct fi_info *providers;
    OK(fi_getinfo(FI_VERSION(1, 21), NULL, NULL, FI_PROV_ATTR_ONLY, NULL, &providers));
    fi_freeinfo(providers);
    if (setgroups(0, NULL) || setgid(user) || setuid(user)) FAIL("this case must start as root");
    /* Changing user cleared both; a program that the user started would have them. */
    OK(prctl(PR_SET_DUMPABLE, 1));
    OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
}

void stay_on_this_core(void)
{
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    OK(sched_setaffinity(0, sizeof one, &one));
}

void write_file(const char *path, const char *text)
{
    int file = open(path, O_WRONLY);
    EQ(write(file, text, strlen(text)), strlen(text));
    close(file);
}
