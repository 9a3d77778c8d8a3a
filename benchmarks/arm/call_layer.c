/* call_layer BYTES...: calls the exported FUNCTION on arrays of zeros, between count.c's two markers. */
#include <stdlib.h>
#include <unistd.h>

/* A function with fewer arrays ignores the other registers. */
int FUNCTION(void *, void *, void *, void *, void *, void *, void *, void *);
void kernels_set_num_threads(int);

int main(int argc, char **argv) {
    void *a[8] = {0};
    if (argc > 9) return 2;
    for (int i = 1; i < argc; i++) a[i - 1] = calloc(atol(argv[i]), 1);
    kernels_set_num_threads(1);
    getppid();
    int status = FUNCTION(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7]);
    getppid();
    return status;
}
