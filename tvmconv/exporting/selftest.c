/* Checks each exported function against the reference's values, and times it. */
#define _GNU_SOURCE
#include "selftest.h"

#include <getopt.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "call.h"

enum { POISON_BYTE = 0x6f, MIN_TIMED_CALLS = 5 };
static const uint32_t CRC32_POLYNOMIAL = 0xedb88320;
static const double TIMING_SECONDS = 0.1;

/* Whole pages between two guard pages, so that an out-of-bounds access faults. */
typedef struct {
    char *start;
    size_t bytes;
} Region;

static Region map_region(uint64_t bytes) {
    size_t page_size = sysconf(_SC_PAGESIZE), usable_bytes = (bytes + page_size - 1) / page_size * page_size;
    char *mapping = mmap(NULL, usable_bytes + 2 * page_size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED || (usable_bytes && mprotect(mapping + page_size, usable_bytes, PROT_READ | PROT_WRITE))) {
        perror("selftest: cannot allocate a function's arrays");
        exit(2);
    }
    return (Region){mapping + page_size, usable_bytes};
}

static void unmap_region(Region region) {
    size_t page_size = sysconf(_SC_PAGESIZE);
    munmap(region.start - page_size, region.bytes + 2 * page_size);
}

static double decode_float16(uint16_t bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double magnitude = exponent ? ldexp(fraction + 1024, exponent - 25) : ldexp(fraction, -24);
    if (exponent == 31) magnitude = fraction ? NAN : INFINITY;
    return bits >> 15 ? -magnitude : magnitude;
}

static double decode_bfloat16(uint16_t bits) {
    union { uint32_t bits; float value; } wide = {(uint32_t)bits << 16};
    return wide.value;
}

static double read_element(const void *array, tvmconv_dtype dtype, size_t i) {
    switch (dtype) {
    case tvmconv_float32: return ((const float *)array)[i];
    case tvmconv_float64: return ((const double *)array)[i];
    case tvmconv_float16: return decode_float16(((const uint16_t *)array)[i]);
    case tvmconv_bfloat16: return decode_bfloat16(((const uint16_t *)array)[i]);
    case tvmconv_int8: return ((const int8_t *)array)[i];
    case tvmconv_bool:
    case tvmconv_uint8: return ((const uint8_t *)array)[i];
    case tvmconv_int16: return ((const int16_t *)array)[i];
    case tvmconv_uint16: return ((const uint16_t *)array)[i];
    case tvmconv_uint32: return ((const uint32_t *)array)[i];
    case tvmconv_int32: return ((const int32_t *)array)[i];
    default: { /* A double cannot represent a 64-bit integer exactly, but it can represent the sum of its halves. */
        int64_t value = ((const int64_t *)array)[i];
        return (double)((value >> 32) + (value & 0xffffffff));
    }
    }
}

static int check_sums(const tvmconv_array *output, const void *array) {
    struct { double sum, tolerance; } expected;
    size_t sum_count = output->data_bytes / sizeof expected;
    for (size_t first = 0; first < sum_count; first++) {
        double sum = 0;
        for (size_t i = first; i < output->element_count; i += sum_count) {
            double value = read_element(array, output->dtype, i);
            sum += isnan(value) ? tvmconv_nan_sentinel : value;
        }
        memcpy(&expected, output->data + first * sizeof expected, sizeof expected);
        if (isnan(sum) && isnan(expected.sum)) continue; /* Infinities of both signs. */
        if (sum != expected.sum && !(fabs(sum - expected.sum) <= expected.tolerance)) {
            printf("FAILED: the elements %zu + %zu k of %s sum to %.9g, not %.9g\n", first, sum_count, output->name,
                   sum, expected.sum);
            return 0;
        }
    }
    return 1;
}

static int check_elements(const tvmconv_array *output, const void *array) {
    double squared_error = 0;
    size_t outlier_count = 0;
    for (size_t i = 0; i < output->element_count; i++) {
        double actual = read_element(array, output->dtype, i), expected = read_element(output->data, output->dtype, i);
        if (actual == expected || (isnan(actual) && isnan(expected))) continue;
        if (fabs(actual - expected) <= output->outlier_threshold) {
            double scaled_error = (actual - expected) / output->l2_tolerance;
            squared_error += scaled_error * scaled_error;
        } else if (++outlier_count > output->max_outlier_count) {
            printf("FAILED: element %zu of %s is %.9g, not %.9g\n", i, output->name, actual, expected);
            return 0;
        }
    }
    if (squared_error > 1)
        printf("FAILED: the L2 error of %s is %.3g times its tolerance\n", output->name, sqrt(squared_error));
    return squared_error <= 1;
}

static int check_weights(void) {
    uint32_t table[256], crc = ~0u;
    for (uint32_t byte = 0; byte < 256; byte++) {
        table[byte] = byte;
        for (int bit = 0; bit < 8; bit++) table[byte] = table[byte] >> 1 ^ (table[byte] & 1 ? CRC32_POLYNOMIAL : 0);
    }
    for (size_t i = 0; i < tvmconv_weights.bytes; i++) crc = crc >> 8 ^ table[(crc ^ tvmconv_weights.data[i]) & 255];
    if (~crc != tvmconv_weights.crc32) puts("FAILED: the weights do not match their CRC-32");
    return ~crc == tvmconv_weights.crc32;
}

static void fill_input(const tvmconv_array *input, char *array) {
    for (size_t offset = 0; offset < input->bytes; offset += input->data_bytes) {
        size_t remaining = input->bytes - offset;
        memcpy(array + offset, input->data, remaining < input->data_bytes ? remaining : input->data_bytes);
    }
}

/* Runs a function with its arrays at the start or at the end of their regions. */
static int check_function(const tvmconv_function *function, const Region *regions, int at_end, int threads,
                          void **arrays) {
    for (int i = 0; i < function->array_count; i++) {
        const tvmconv_array *array = &function->arrays[i];
        arrays[i] = regions[i].start + (at_end ? regions[i].bytes - array->bytes : 0);
        if (i < function->input_count) fill_input(array, arrays[i]);
        else memset(arrays[i], POISON_BYTE, array->bytes);
    }
    TVMCONV_PUBLIC(set_num_threads)(threads);
    if (function->run(arrays)) {
        puts("FAILED: the call returned an error");
        return 0;
    }
    for (int i = function->input_count; i < function->array_count; i++) {
        const tvmconv_array *output = &function->arrays[i];
        if (!(output->is_checksums ? check_sums : check_elements)(output, arrays[i])) return 0;
    }
    return 1;
}

static double get_seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static double measure_min_seconds(const tvmconv_function *function, void **arrays) {
    double min_seconds = INFINITY, deadline = get_seconds() + TIMING_SECONDS, after;
    int call_count = 0;
    do {
        double before = get_seconds();
        function->run(arrays);
        after = get_seconds();
        if (after - before < min_seconds) min_seconds = after - before;
    } while (++call_count < MIN_TIMED_CALLS || after < deadline);
    return min_seconds;
}

static int test_function(const tvmconv_function *function, int threads, int is_timed) {
    Region regions[function->array_count];
    void *arrays[function->array_count];
    printf("%-40s ", function->name);
    fflush(stdout); /* The last line then names a function that crashes. */
    for (int i = 0; i < function->array_count; i++) regions[i] = map_region(function->arrays[i].bytes);
    int passed = check_weights() && check_function(function, regions, 1, 1, arrays) &&
                 check_function(function, regions, 0, threads, arrays);
    if (passed && is_timed) printf("ok %12.1f us\n", measure_min_seconds(function, arrays) * 1e6);
    else if (passed) puts("ok");
    for (int i = 0; i < function->array_count; i++) unmap_region(regions[i]);
    return passed;
}

static int print_usage(FILE *stream, int status) {
    fputs("usage: selftest [--threads N] [--no-timing]\nN is from 1 to 1024.\n", stream);
    return status;
}

int main(int argc, char **argv) {
    static const struct option options[] = {
        {"threads", required_argument, NULL, 't'}, {"no-timing", no_argument, NULL, 'n'},
        {"help", no_argument, NULL, 'h'}, {0}};
    long threads = TVMCONV_PUBLIC(get_num_threads)();
    int is_timed = 1, passed = 0, count = 0;
    char *suffix = "";
    for (int option; (option = getopt_long(argc, argv, "h", options, NULL)) != -1;) {
        if (option == 't') threads = strtol(optarg, &suffix, 10);
        else if (option == 'n') is_timed = 0;
        else return option == 'h' ? print_usage(stdout, 0) : print_usage(stderr, 2);
    }
    if (optind < argc || *suffix || threads < 1 || threads > 1024) return print_usage(stderr, 2);
    puts(tvmconv_title);
    for (; tvmconv_functions[count].name; count++)
        passed += test_function(&tvmconv_functions[count], threads, is_timed);
    printf("%d of %d %s passed. Threads: %ld.\n", passed, count, tvmconv_subject, threads);
    return passed != count;
}
