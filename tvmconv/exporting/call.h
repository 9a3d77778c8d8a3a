/* What an export's wrappers call. It declares no name that a layer could have. */
#include <stdint.h>

#define TVMCONV_PASTE(a, b) a##b
#define TVMCONV_JOIN(a, b) TVMCONV_PASTE(a, b)
/* The compiler is given both prefixes. They keep the symbols of two exports distinct. */
#define TVMCONV_PUBLIC(suffix) TVMCONV_JOIN(TVMCONV_PUBLIC_PREFIX, suffix)
#define TVMCONV_PRIVATE(suffix) TVMCONV_JOIN(TVMCONV_PRIVATE_PREFIX, suffix)

typedef int tvmconv_kernel(void *self, const void *arguments, int32_t count, void *result);

typedef struct {
    uint8_t type_code, bits;
    int32_t rank;
    const int64_t *shape;
} tvmconv_operand;

/* DLPack's DLTensor. */
typedef struct {
    const void *data;
    int32_t device_type, device_id, rank;
    uint8_t type_code, bits;
    uint16_t lanes;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
} tvmconv_tensor;

/* TVMFFIAny, on a little-endian CPU. */
typedef struct {
    int64_t type;
    uint64_t value;
} tvmconv_any;

void TVMCONV_PUBLIC(set_num_threads)(int threads);
int TVMCONV_PUBLIC(get_num_threads)(void);

/* `arena` is aligned to 64 bytes. If it is null, the allocation failed, and the call has not begun. */
typedef struct {
    void *arena;
    int warm_up_thread_count;
} tvmconv_network_call;

/* `arena_bytes` is the same in every call. */
tvmconv_network_call TVMCONV_PRIVATE(begin_network_call)(uint64_t arena_bytes);
/* Returns 0 if the driver's `status` is 0, else -1. */
int TVMCONV_PRIVATE(end_network_call)(tvmconv_network_call call, int status);

/* Calls a layer's kernel by TVM's convention. */
static inline int tvmconv_call_kernel(tvmconv_kernel *kernel, const tvmconv_operand *operands,
                                      const void *const *arrays, int count) {
    enum { DEVICE_CPU = 1, TYPE_TENSOR_POINTER = 7 };
    tvmconv_tensor tensors[count];
    tvmconv_any arguments[count], result = {0, 0};
    TVMCONV_PUBLIC(get_num_threads)(); /* The first call initialises the thread pool. */
    for (int i = 0; i < count; i++) {
        const tvmconv_operand *operand = &operands[i];
        tensors[i] = (tvmconv_tensor){.data = arrays[i], .device_type = DEVICE_CPU, .rank = operand->rank, .lanes = 1,
                                      .type_code = operand->type_code, .bits = operand->bits, .shape = operand->shape};
        arguments[i] = (tvmconv_any){TYPE_TENSOR_POINTER, (uintptr_t)&tensors[i]};
    }
    return kernel(0, arguments, count, &result) ? -1 : 0;
}
