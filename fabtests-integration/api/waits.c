/* Sleeping on a file descriptor. */
#include "support/support.h"

#include <poll.h>

CASE(a_counter_that_moved_since_it_was_read_is_not_slept_on)
{
    a = OPEN();
    struct fid_cntr *counter;
    OK(fi_cntr_open(a->domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_FD}, &counter, NULL));
    struct fid *waited = &counter->fid;
    struct pollfd descriptor = {.events = POLLIN};
    OK(fi_control(waited, FI_GETWAIT, &descriptor.fd));
    for (int errors = 0; errors < 2; errors++) {
        int (*add)(struct fid_cntr *, uint64_t) = errors ? fi_cntr_adderr : fi_cntr_add;
        OK(fi_trywait(a->fabric, &waited, 1));
        OK(add(counter, 1));
        EQ(poll(&descriptor, 1, 0), 1);
        EQ(errors ? fi_cntr_readerr(counter) : fi_cntr_read(counter), 1);
        OK(add(counter, 1));
        EQ(fi_trywait(a->fabric, &waited, 1), -FI_EAGAIN);
    }
    OK(fi_close(waited));
}
