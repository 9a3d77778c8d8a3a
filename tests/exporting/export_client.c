/* Uses two exports that both have a layer `blur`: from several threads, at unaligned addresses, and after a fork. */
#include <assert.h>
#include <dirent.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "kernels.h"
#include "other.h"

enum { ELEMENT_COUNT = 64 * 64 * 32, CALLER_COUNT = 4 };
static float image[1 + ELEMENT_COUNT], w[1 + 9 * 32], expected[ELEMENT_COUNT];

static void *call_both_exports(void *unused) {
    float *y = (float *)malloc(sizeof image);
    for (int iteration = 0; iteration < 40; iteration++) {
        memset(y, 0xff, sizeof image);
        assert((iteration % 2 ? blur : other_blur)(image + 1, w + 1, y + 1) == 0);
        assert(memcmp(y + 1, expected, sizeof expected) == 0);
    }
    free(y);
    return unused;
}

static int count_threads(void) {
    DIR *tasks = opendir("/proc/self/task");
    int entry_count = 0;
    while (readdir(tasks)) entry_count++;
    closedir(tasks);
    return entry_count - 2;
}

int main(void) {
    for (int i = 0; i <= ELEMENT_COUNT; i++) image[i] = (float)(i % 101) / 7;
    for (int i = 0; i <= 9 * 32; i++) w[i] = (float)(i % 13) / 3;
    assert(kernels_get_num_threads() == 5); /* From the environment. */
    kernels_set_num_threads(-1);
    assert(kernels_get_num_threads() == 1 && other_get_num_threads() == 5);
    assert(blur(image + 1, w + 1, expected) == 0 && count_threads() == 1);
    assert(blur(NULL, w + 1, expected) == -1);

    kernels_set_num_threads(3);
    other_set_num_threads(2);
    call_both_exports(NULL);
    assert(count_threads() == 4);
    pthread_t callers[CALLER_COUNT];
    for (int i = 0; i < CALLER_COUNT; i++) pthread_create(&callers[i], NULL, call_both_exports, NULL);
    if (fork() == 0) {
        call_both_exports(NULL);
        _exit(count_threads() != 4);
    }
    for (int i = 0; i < CALLER_COUNT; i++) pthread_join(callers[i], NULL);
    int status;
    wait(&status);
    return status != 0;
}
