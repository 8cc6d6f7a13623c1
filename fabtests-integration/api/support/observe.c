/* What a process can see of itself: /proc, its stderr and its lines of statistics. */
#include "support.h"

#include <dirent.h>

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
