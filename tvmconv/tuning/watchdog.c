/* Ends an RPC session's process on a board when a kernel hangs or crashes.
 *
 * The exit status is 0, because TVM's server stops serving after a session that ends with any other. */

#include <signal.h>
#include <stdint.h>
#include <sys/time.h>
#include <unistd.h>

/* TVMFFIAny, holding an integer. */
typedef struct {
    int64_t type_index, value;
} Integer;

static void end_session(int signal_number) {
    (void)signal_number;
    _exit(0);
}

/* set_watchdog(microseconds) replaces any earlier deadline. */
int __tvm_ffi_set_watchdog(void *self, const Integer *arguments, int32_t count, void *result) {
    (void)self, (void)count, (void)result;
    static const int signal_numbers[] = {SIGALRM, SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGABRT, SIGPIPE};
    for (unsigned i = 0; i < sizeof signal_numbers / sizeof *signal_numbers; i++) {
        signal(signal_numbers[i], end_session);
    }
    struct itimerval timer = {.it_value = {arguments[0].value / 1000000, arguments[0].value % 1000000}};
    setitimer(ITIMER_REAL, &timer, 0);
    return 0;
}
