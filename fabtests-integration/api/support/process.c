/* Child processes, the board on which they meet, and what a process can see of itself. */
#include "support.h"

#include <dirent.h>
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

long status_field(const char *name)
{
    FILE *file = fopen("/proc/self/status", "r");
    CHECK(file);
    size_t length = strlen(name);
    for (char line[256]; fgets(line, sizeof line, file);)
        if (!strncmp(line, name, length) && line[length] == ':')
            return fclose(file), atol(line + length + 1);
    FAIL("/proc/self/status has no %s", name);
}

long count_lines(const char *path)
{
    FILE *file = fopen(path, "r");
    CHECK(file);
    long lines = 0;
    for (int letter; (letter = getc(file)) != EOF;) lines += letter == '\n';
    fclose(file);
    return lines;
}

long count_entries(const char *folder)
{
    DIR *listing = opendir(folder);
    CHECK(listing);
    long entries = -2;
    while (readdir(listing)) entries++;
    closedir(listing);
    return entries;
}

static int real_stderr = -1;

void start_capture(void)
{
    int file = memfd_create("stderr", 0), saved = dup(STDERR_FILENO);
    CHECK(file >= 0 && saved >= 0 && dup2(file, STDERR_FILENO) >= 0);
    real_stderr = saved;
    close(file);
}

const char *end_capture(void)
{
    static char text[16 * KiB];
    if (real_stderr < 0) return "";
    ssize_t length = pread(STDERR_FILENO, text, sizeof text - 1, 0);
    text[length < 0 ? 0 : length] = 0;
    dup2(real_stderr, STDERR_FILENO);
    close(real_stderr);
    real_stderr = -1;
    fputs(text, stderr);
    return text;
}

const char *close_for_statistics(struct node *node)
{
    start_capture();
    close_node(node);
    return end_capture();
}

long statistic(const char *line, const char *name)
{
    char key[64];
    int length = snprintf(key, sizeof key, " %s=", name);
    MENTIONS(line, key);
    return atol(strstr(line, key) + length);
}
