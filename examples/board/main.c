/* Blurs an image and halves it, with two exported layers. This is both C and C++.
 *
 *   on the laptop:  tvmconv export layers.toml --target raspberry-pi-4 --out pi
 *   on the board:   cc main.c -Ipi pi/libkernels.a -pthread -lm -o main && ./main
 */
#include <stdio.h>

#include "kernels.h"

enum { SIZE = 56, CHANNELS = 32 };

static float image[SIZE][SIZE][CHANNELS], blurred[SIZE][SIZE][CHANNELS], halved[SIZE / 2][SIZE / 2][CHANNELS];
static float weights[3][3][CHANNELS], bias[CHANNELS];

int main(void) {
    for (int channel = 0; channel < CHANNELS; channel++) {
        image[20][20][channel] = 9;
        bias[channel] = 0.5f;
        for (int tap = 0; tap < 9; tap++) weights[tap / 3][tap % 3][channel] = 1.0f / 9;
    }
    kernels_set_num_threads(4);
    if (block1(image[0][0], weights[0][0], bias, blurred[0][0]) || pool(blurred[0][0], halved[0][0])) {
        fputs("out of memory\n", stderr);
        return 1;
    }
    printf("at the impulse: %.2f, in the background: %.2f\n", halved[10][10][0], halved[0][0][0]);
    return 0;
}
