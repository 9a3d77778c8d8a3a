/* Uses two exported networks: unaligned, from several threads, after a fork, and while allocations fail.
 * It is linked with --wrap=posix_memalign, and with the static libraries. */
#include <assert.h>
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "model.h"
#include "other.h"

enum { CALLER_COUNT = 4 };
static float x[1 + model_input0_element_count], expected[model_output0_element_count];
static atomic_int allocation_count, allocation_limit;

int __real_posix_memalign(void **memory, size_t alignment, size_t bytes);

int __wrap_posix_memalign(void **memory, size_t alignment, size_t bytes) {
    return allocation_count++ < allocation_limit ? __real_posix_memalign(memory, alignment, bytes) : ENOMEM;
}

static void *check_results(void *unused) {
    float *y = malloc(sizeof(float) + sizeof expected);
    for (int iteration = 0; iteration < 10; iteration++) {
        memset(y + 1, 0xff, sizeof expected);
        assert(model_run(x + 1, y + 1) == 0 && memcmp(y + 1, expected, sizeof expected) == 0);
    }
    free(y);
    return unused;
}

int main(void) {
    for (int i = 0; i <= model_input0_element_count; i++) x[i] = (float)(i % 101) / 50;
    model_set_num_threads(1);
    /* Each allocation fails in turn: the arena's, then those of the scratch memory. */
    for (int status; (status = model_run(x + 1, expected)); allocation_limit++) {
        assert(status == -1 && allocation_limit < 100);
        allocation_count = 0;
    }
    assert(allocation_limit > 1);
    allocation_limit = 1 << 30;
    assert(model_run(NULL, expected) == -1 && model_run(x, NULL) == -1);

    model_set_num_threads(7);
    assert(model_run(x + 1, expected) == 0);
    allocation_count = 0;
    for (int iteration = 0; iteration < 300; iteration++) check_results(NULL); /* Every worker runs some task. */
    assert(allocation_count == 0);

    static float negated[other_output0_element_count];
    assert(other_run(x + 1, negated) == 0);
    for (int i = 0; i < other_output0_element_count; i++) assert(negated[i] == -expected[i]);

    pthread_t callers[CALLER_COUNT];
    for (int i = 0; i < CALLER_COUNT; i++) pthread_create(&callers[i], NULL, check_results, NULL);
    if (fork() == 0) _exit(check_results(NULL) != NULL);
    for (int i = 0; i < CALLER_COUNT; i++) pthread_join(callers[i], NULL);
    int status;
    wait(&status);
    return status != 0;
}
