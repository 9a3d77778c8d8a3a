/* Classifies one preprocessed image with an exported network. This is both C and C++.
 *
 *   on the laptop:  python examples/classify.py photo.jpg --target raspberry-pi-4 --out pi
 *   on the board:   cc classify.c -Ipi pi/libmodel.a -pthread -lm -o classify && ./classify pi/input.bin
 */
#include <stdio.h>

#include "model.h"

static float image[model_input0_element_count], logits[model_output0_element_count];

int main(int argc, char **argv) {
    FILE *file = argc == 2 ? fopen(argv[1], "rb") : NULL;
    if (!file || fread(image, sizeof image, 1, file) != 1) {
        fprintf(stderr, "usage: classify FILE, where FILE holds %d float32 values\n", model_input0_element_count);
        return 2;
    }
    fclose(file);
    if (model_run(image, logits)) {
        fputs("out of memory\n", stderr);
        return 1;
    }
    int top_index = 0;
    for (int index = 1; index < model_output0_element_count; index++)
        if (logits[index] > logits[top_index]) top_index = index;
    printf("class %d\n", top_index);
    return 0;
}
