/* What one process pays for many of something: fabric_scale CASE:COUNT
 *
 * Reports `seconds`, and `bytes` of resident memory gained. A process runs one case, so that no
 * case reuses what another freed. Both ends of every transfer are here, and both are counted.
 */
#include "fabric.h"

#include <malloc.h>
#include <sys/prctl.h>

static struct domain domain;
static struct endpoint *sender, *receiver;
static fi_addr_t to_receiver, to_sender;
static double start, bytes_before;

/* Heap and shared memory, without the code that a first use pages in. */
static double resident_bytes(void)
{
    const char *path = "/proc/self/smaps_rollup";
    return proc_bytes(path, "Pss_Anon:") + proc_bytes(path, "Pss_Shmem:");
}

static void begin(void)
{
    /* Otherwise heap that start-up freed would be reused without showing. */
    malloc_trim(0);
    bytes_before = resident_bytes();
    start = now();
}

/* Call where the most is held. The clock stops meanwhile. */
static void report_bytes(void)
{
    double paused = now();
    report("bytes", resident_bytes() - bytes_before);
    start += now() - paused;
}

static void progress(void) { poll_both(sender, receiver); }

static void addresses(size_t count)
{
    size_t length = sender->name_length;
    char *names = made_up_names(sender, count), found[sizeof sender->name];
    fi_addr_t *inserted = resident(count * sizeof *inserted);
    begin();
    int accepted = fi_av_insert(sender->av, names, count, inserted, 0, NULL);
    report_bytes();
    report("seconds", now() - start);
    REQUIRE(accepted == (int)count, "fi_av_insert returned %d", accepted);
    for (size_t i = 0; i < count; i++) {
        MUST(fi_av_lookup(sender->av, inserted[i], found, &(size_t){sizeof found}));
        REQUIRE(!memcmp(found, names + i * length, length), "address %zu came back changed", i);
    }
}

/* The size of every SysV segment in this IPC namespace. */
static double segment_bytes(void)
{
    FILE *table = fopen("/proc/sysvipc/shm", "r");
    REQUIRE(table, "/proc/sysvipc/shm: %s", strerror(errno));
    char line[512];
    double total = 0, size;
    while (fgets(line, sizeof line, table))
        if (sscanf(line, "%*d %*d %*o %lf", &size) == 1)
            total += size;
    fclose(table);
    return total;
}

/* Also reports the hub's `segments`: what opening it created, and all that the traffic added. */
static void peers(size_t count)
{
    struct endpoint *others = open_endpoints(&domain, count);
    double without_hub = segment_bytes();
    struct endpoint *hub = open_endpoints(&domain, 1);
    begin();
    greet_all(hub, others, count);
    report_bytes();
    report("seconds", now() - start);
    report("segments", segment_bytes() - without_hub);
    close_endpoints(hub, 1);
    close_endpoints(others, count);
}

/* Message `i` holds i + 1, and has a tag of its own whose low byte a receive may ignore. */
static void send_word(size_t i)
{
    uint64_t word = i + 1;
    INSIST(fi_tinject(sender->ep, &word, 8, to_receiver, word << 8 | (i & 0xff)), progress());
}

enum wildcard { EXACT, ANY_SOURCE, MASKED_TAG };

static void post_word(uint64_t *words, size_t i, enum wildcard wildcard)
{
    fi_addr_t source = wildcard == ANY_SOURCE ? FI_ADDR_UNSPEC : to_sender;
    uint64_t ignore = wildcard == MASKED_TAG ? 0xff : 0, tag = (i + 1) << 8 | (i & 0xff & ~ignore);
    INSIST(fi_trecv(receiver->ep, &words[i], 8, NULL, source, tag, ignore, &words[i]), progress());
}

/* Fills the queue of posted receives or of unexpected messages, and empties it last first. */
static void queue(size_t depth, bool unexpected, enum wildcard wildcard)
{
    uint64_t *words = resident(depth * sizeof *words);
    begin();
    for (size_t i = 0; i < depth; i++)
        unexpected ? send_word(i) : post_word(words, i, wildcard);
    if (unexpected)
        deliver(sender, to_receiver, receiver);
    report_bytes();
    for (size_t i = depth; i--;) {
        size_t goal = receiver->done + 1;
        unexpected ? post_word(words, i, wildcard) : send_word(i);
        for (poll_once(receiver); receiver->done < goal;)
            progress();
        REQUIRE(words[i] == i + 1, "receive %zu matched the wrong message", i);
    }
    report("seconds", now() - start);
}

/* Registers regions of one word, writes to each from the other endpoint, and closes them. */
static void regions(size_t count)
{
    uint64_t *words = resident(count * sizeof *words);
    struct fid_mr **all = resident(count * sizeof *all);
    bool by_address = domain.info->domain_attr->mr_mode & FI_MR_VIRT_ADDR;
    begin();
    for (size_t i = 0; i < count; i++)
        MUST(fi_mr_reg(domain.fid, &words[i], 8, FI_REMOTE_WRITE, 0, i, 0, &all[i], NULL));
    report_bytes();
    for (size_t i = 0; i < count; i++) {
        uint64_t word = i + 1, where = by_address ? (uintptr_t)&words[i] : 0;
        INSIST(fi_inject_write(sender->ep, &word, 8, to_receiver, where, fi_mr_key(all[i])),
               progress());
        while (words[i] != word)
            progress();
    }
    for (size_t i = 0; i < count; i++)
        MUST(fi_close(&all[i]->fid));
    report("seconds", now() - start);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        bool unexpected;
        enum wildcard wildcard;
    } queues[] = {
        {"posted", false, EXACT},
        {"posted-any-source", false, ANY_SOURCE},
        {"posted-masked-tag", false, MASKED_TAG},
        {"unexpected", true, EXACT},
        {"unexpected-any-source", true, ANY_SOURCE},
        {"unexpected-masked-tag", true, MASKED_TAG},
    };
    REQUIRE(argc == 2, "usage: %s CASE:COUNT", argv[0]);
    const char *name = argv[1];
    size_t count = split_case(argv[1]), kind = 0;

    pin(0, 1);
    /* Huge pages would round every gain to 2 MiB. */
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
    domain = open_domain(FI_THREAD_DOMAIN, FI_RMA);
    sender = open_endpoints(&domain, 2);
    receiver = sender + 1;
    to_receiver = insert(sender, receiver->name);
    to_sender = insert(receiver, sender->name);
    enum { WARM_UP = 2048 };
    for (int i = 0; i < WARM_UP; i++)
        deliver(sender, to_receiver, receiver);

    if (!strcmp(name, "addresses")) {
        addresses(count);
    } else if (!strcmp(name, "peers")) {
        peers(count);
    } else if (!strcmp(name, "regions")) {
        regions(count);
    } else {
        while (strcmp(queues[kind].name, name))
            REQUIRE(++kind < COUNT(queues), "there is no case named %s", name);
        queue(count, queues[kind].unexpected, queues[kind].wildcard);
    }
    report("sent", WARM_UP);
    close_endpoints(sender, 2);
    close_domain(&domain);
}
