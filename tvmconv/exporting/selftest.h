/* The table of functions that selftest.py writes and selftest.c runs. It declares no name that a layer could have. */
#include <stdint.h>

typedef enum {
    tvmconv_float32, tvmconv_float64, tvmconv_float16, tvmconv_bfloat16, tvmconv_bool,
    tvmconv_int8, tvmconv_int16, tvmconv_int32, tvmconv_int64,
    tvmconv_uint8, tvmconv_uint16, tvmconv_uint32, tvmconv_uint64
} tvmconv_dtype;

/* An input is its `data`, repeated.
 *
 * If `is_checksums`, an output's `data` is pairs of doubles: with n pairs, pair i holds the expected sum of the
 * elements i, i + n, i + 2n and so on, and its absolute tolerance.
 *
 * Otherwise it is the expected elements. At most `max_outlier_count` may differ by more than `outlier_threshold`, and
 * the L2 norm of the other differences is at most `l2_tolerance`. */
typedef struct {
    const char *name;
    tvmconv_dtype dtype;
    uint64_t element_count, bytes, data_bytes;
    const char *data;
    int is_checksums;
    double l2_tolerance, outlier_threshold;
    uint64_t max_outlier_count;
} tvmconv_array;

typedef struct {
    const char *name;
    int (*run)(void **arrays);
    int input_count, array_count;
    const tvmconv_array *arrays;
} tvmconv_function;

typedef struct {
    const unsigned char *data;
    uint64_t bytes;
    uint32_t crc32;
} tvmconv_checked_data;

extern const tvmconv_function tvmconv_functions[]; /* Ends with a null name. */
extern const tvmconv_checked_data tvmconv_weights; /* Empty for layers. */
extern const char tvmconv_title[], tvmconv_subject[];
extern const double tvmconv_nan_sentinel;
