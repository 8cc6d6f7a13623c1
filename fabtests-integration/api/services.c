/* Clients that know a server by its node and service. */
#include "support/support.h"

#include <arpa/inet.h>

#define SERVICE "7611"

static struct node *open_at_service(uint64_t flags)
{
    return OPEN(.node = "127.0.0.1", .service = SERVICE, .flags = flags);
}

/* Answers each message with its number in the case, and closes after one with the tag 0. */
static void serve(void)
{
    struct node *me = open_at_service(FI_SOURCE);
    board->step = rank;
    for (event got = {.tag = 1}; got.tag;) {
        char name[NAME_SIZE];
        got = DONE(START(fi_trecv(me->ep, name, sizeof name, NULL, ANY, 0, ~0ul, op)));
        POST(fi_tinject(me->ep, &rank, sizeof rank, meet(me, name), got.tag));
    }
}

static pid_t start_server(int number)
{
    pid_t child = spawn(number, serve);
    DOZE_UNTIL(board->step == number);
    return child;
}

/* Which server answers, or 0 if the question fails. The receive is posted first. */
static int ask(fi_addr_t server, uint64_t tag)
{
    int number = 0;
    struct op *answer = receive(a, server, &number, sizeof number, tag);
    if (OUTCOME(send_with(a, server, a->name, NAME_SIZE, tag, FI_DELIVERY_COMPLETE)).err)
        OK(fi_cancel(&a->ep->fid, answer));
    OUTCOME(answer);
    return number;
}

HOST_CASE(a_server_that_restarts_on_its_port_is_reached_by_the_second_try)
{
    pid_t child = start_server(1);
    a = open_at_service(0);
    fi_addr_t server = meet(a, a->info->dest_addr);
    EQ(ask(server, 1), 1);
    for (int number = 2; number <= 5; number++) {
        if (number % 2) {
            kill_and_reap(child);
        } else {
            EQ(ask(server, 0), number - 1);
            REAP(child);
        }
        child = start_server(number);
        EQ(ask(server, 1) ?: ask(server, 1), number);
    }
    kill_and_reap(child);
}

HOST_CASE(a_server_that_starts_late_costs_one_line_of_log_and_is_then_reached)
{
    SET("PEER_TIMEOUT", "100ms");
    a = open_at_service(0);
    fi_addr_t server = meet(a, a->info->dest_addr);
    start_capture();
    for (int i = 0; i < 50; i++) FAILS(send_to(a, server, "x", 1, 1), FI_EHOSTUNREACH), usleep(1000);
    const char *said = end_capture();
    MENTIONS(said, "no rsmlx endpoint answers at 127.0.0.1:" SERVICE);
    EQ(strchr(said, '\n') - said + 1, strlen(said));
    pid_t child = start_server(1);
    AWAIT(ask(server, 0) == 1);
    REAP(child);
}

HOST_CASE(any_error_that_is_retried_in_a_loop_is_logged_once)
{
    a = OPEN();
    start_capture();
    for (int i = 0; i < 50; i++) EQ(fi_av_insert(a->av, (char[NAME_SIZE]){0}, 1, NULL, 0, NULL), 0);
    const char *said = end_capture();
    EQ(strchr(said, '\n') - said + 1, strlen(said));
}

HOST_CASE(a_name_that_cannot_be_had_leaves_the_present_one)
{
    a = OPEN(.node = "127.0.0.1", .service = SERVICE, .flags = FI_SOURCE, .disabled = true);
    b = OPEN(.node = "127.0.0.1", .service = "7613", .flags = FI_SOURCE);
    OK(fi_setname(&a->ep->fid, a->info->src_addr, a->info->src_addrlen));
    EQ(fi_setname(&a->ep->fid, b->info->src_addr, b->info->src_addrlen), -FI_EADDRINUSE);
    struct sockaddr_in ours = {AF_INET, htons(atoi(SERVICE)), {htonl(INADDR_LOOPBACK)}, {0}};
    int client = socket(AF_INET, SOCK_STREAM, 0);
    OK(connect(client, (struct sockaddr *)&ours, sizeof ours));
    OK(close(client));
}
