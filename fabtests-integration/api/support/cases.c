/* The list of cases, main(), and how a check fails. */
#include "support.h"

#include <stdarg.h>
#include <sys/wait.h>
#include <time.h>

static struct {
    const char *name;
    void (*body)(void);
    int venues;
} cases[64];
static size_t case_count;
static const char *running = "";

void add_case(const char *name, void (*body)(void), int venues)
{
    CHECK(case_count < COUNT(cases));
    cases[case_count++] = (typeof(*cases)){name, body, venues};
}

void fail_at(const char *file, int line, const char *format, ...)
{
    char message[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    end_capture();
    fprintf(stderr, "FAILED %s, rank %d, %s:%d: %s\n", running, rank, basename(file), line, message);
    _exit(1);
}

long knob(const char *name, long otherwise)
{
    const char *text = getenv(name);
    if (!text) return otherwise;
    char *end;
    long value = strtol(text, &end, 0);
    if (end == text || *end) FAIL("%s=%s is not a number", name, text);
    return value;
}

size_t scaled(size_t full, size_t small)
{
    return knob("RSMLX_TEST_SMALL", 0) ? small : full;
}

uint64_t random_below(uint64_t bound)
{
    static _Thread_local unsigned short state[3];
    static _Thread_local int seeded_for = -1;
    if (seeded_for != rank) {
        seeded_for = rank;
        state[0] = 0x330e, state[1] = rank, state[2] = knob("RSMLX_TEST_SEED", 1);
    }
    return ((uint64_t)nrand48(state) << 31 | nrand48(state)) % bound;
}

double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

void check_patience(double *since, const char *file, int line, const char *what)
{
    static _Thread_local long limit;
    if (!limit) limit = knob("RSMLX_TEST_PATIENCE", 90);
    if (!*since) *since = now();
    if (now() - *since > limit) fail_at(file, line, "waited %ld s for %s", limit, what);
}

static void run(size_t index)
{
    running = cases[index].name;
    board = mmap(NULL, sizeof *board, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(board != MAP_FAILED);
    cases[index].body();
    close_all();
}

/* Each case gets a process of its own, since it may change settings and limits. */
static int run_lab_cases(void)
{
    int failures = 0;
    for (size_t i = 0; i < case_count; i++) {
        if (!(cases[i].venues & LAB)) continue;
        double start = now();
        pid_t child = fork();
        if (!child) run(i), exit(0);
        int status = -1;
        waitpid(child, &status, 0);
        dprintf(STDOUT_FILENO, "%s %s (%.1f s)\n", status ? "failed" : "passed", cases[i].name,
                now() - start);
        failures += status != 0;
    }
    return failures != 0;
}

/* Weak, for programs in this folder that are not lists of cases. */
__attribute__((weak)) int main(int argc, char **argv)
{
    const char *wanted = argc == 2 ? argv[1] : "";
    if (!strcmp(wanted, "--lab")) return run_lab_cases();
    if (!strcmp(wanted, "--list")) {
        for (size_t i = 0; i < case_count; i++)
            if (cases[i].venues & HOST) puts(cases[i].name);
        return 0;
    }
    for (size_t i = 0; i < case_count; i++)
        if (!strcmp(wanted, cases[i].name)) return run(i), 0;
    fprintf(stderr,
            "usage: %1$s CASE\n"
            "       %1$s --list   name the cases that need no RDMA device\n"
            "       %1$s --lab    run the cases that suit the Soft-RoCE lab\n",
            argv[0]);
    return 2;
}
