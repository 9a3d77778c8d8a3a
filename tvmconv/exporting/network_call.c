/* Keeps a network's arenas between calls: one for each concurrent call. It takes no lock, so it survives a fork. */
#include <stdatomic.h>
#include <stdlib.h>

#include "call.h"

enum { MAX_IDLE_ARENAS = 1024, ALIGNMENT = 64 };

void TVMCONV_PRIVATE(add_warm_up_calls)(int);

static void *_Atomic idle_arenas[MAX_IDLE_ARENAS];
/* The thread count for which each worker has allocated its scratch memory. */
static atomic_int warm_thread_count;

static void *acquire_arena(uint64_t bytes) {
    void *arena;
    for (int i = 0; i < MAX_IDLE_ARENAS; i++)
        if (atomic_load(&idle_arenas[i]) && (arena = atomic_exchange(&idle_arenas[i], NULL))) return arena;
    return posix_memalign(&arena, ALIGNMENT, bytes) ? NULL : arena;
}

static void release_arena(void *arena) {
    for (int i = 0; i < MAX_IDLE_ARENAS; i++) {
        void *expected = NULL;
        if (atomic_compare_exchange_strong(&idle_arenas[i], &expected, arena)) return;
    }
    free(arena);
}

tvmconv_network_call TVMCONV_PRIVATE(begin_network_call)(uint64_t arena_bytes) {
    int thread_count = TVMCONV_PUBLIC(get_num_threads)(); /* The first call initialises the thread pool. */
    tvmconv_network_call call = {acquire_arena(arena_bytes), 0};
    if (call.arena && thread_count != atomic_load(&warm_thread_count)) {
        call.warm_up_thread_count = thread_count;
        TVMCONV_PRIVATE(add_warm_up_calls)(1);
    }
    return call;
}

int TVMCONV_PRIVATE(end_network_call)(tvmconv_network_call call, int status) {
    if (call.warm_up_thread_count) {
        TVMCONV_PRIVATE(add_warm_up_calls)(-1);
        if (!status) atomic_store(&warm_thread_count, call.warm_up_thread_count);
    }
    release_arena(call.arena);
    return status ? -1 : 0;
}
