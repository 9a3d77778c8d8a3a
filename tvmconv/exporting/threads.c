/* Initialises the thread pool of runtime/pool.ll, and defines the public functions for its thread count. */
#define _GNU_SOURCE
#include "call.h"

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>

enum { MAX_THREADS = 1024 };

void TVMCONV_PRIVATE(set_num_threads)(int);
int TVMCONV_PRIVATE(get_num_threads)(void);
void TVMCONV_PRIVATE(after_fork)(void);
int TVMCONV_PRIVATE(count_cpus)(void);
void TVMCONV_PRIVATE(set_worker_affinity)(const cpu_set_t *);

/* Null unless the program links an OpenMP runtime. */
int omp_get_num_places(void) __attribute__((weak));
int omp_get_place_num_procs(int place) __attribute__((weak));
void omp_get_place_proc_ids(int place, int *cpus) __attribute__((weak));

static pthread_once_t initialized = PTHREAD_ONCE_INIT;

/* With OMP_PROC_BIND or OMP_PLACES, OpenMP binds the calling thread to one place. Workers may use every place. */
static void use_openmp_places(void) {
    int place_count = omp_get_num_places ? omp_get_num_places() : 0, cpus[CPU_SETSIZE];
    cpu_set_t mask;
    CPU_ZERO(&mask);
    for (int place = 0; place < place_count; place++) {
        int cpu_count = omp_get_place_num_procs(place);
        if (cpu_count > CPU_SETSIZE) return;
        omp_get_place_proc_ids(place, cpus);
        for (int i = 0; i < cpu_count; i++) CPU_SET(cpus[i], &mask);
    }
    TVMCONV_PRIVATE(set_worker_affinity)(&mask);
}

static int get_default_thread_count(void) {
    const char *text = getenv("TVMCONV_NUM_THREADS");
    long requested = text ? strtol(text, NULL, 10) : 0;
    if (requested > 0) return requested < MAX_THREADS ? (int)requested : MAX_THREADS;
    return TVMCONV_PRIVATE(count_cpus)();
}

static void initialize_pool(void) {
    use_openmp_places();
    TVMCONV_PRIVATE(set_num_threads)(get_default_thread_count());
    pthread_atfork(NULL, NULL, TVMCONV_PRIVATE(after_fork));
}

void TVMCONV_PUBLIC(set_num_threads)(int threads) {
    pthread_once(&initialized, initialize_pool);
    TVMCONV_PRIVATE(set_num_threads)(threads);
}

int TVMCONV_PUBLIC(get_num_threads)(void) {
    pthread_once(&initialized, initialize_pool);
    return TVMCONV_PRIVATE(get_num_threads)();
}
