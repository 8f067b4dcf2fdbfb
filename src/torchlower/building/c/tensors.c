/* Errors, and the checks and the memory of tensors. */

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
#define TRY(call)                             \
    do {                                      \
        torchlower_status outcome = (call);   \
        if (outcome) return outcome;          \
    } while (0)

#define MOST_BYTES ((int64_t)1 << 47) /* no address space is larger, and sizes below it cannot overflow */

static const struct {
    const char *name;
    int bytes;
} dtypes[] = {{"nothing", 0}, DTYPES};

__attribute__((format(printf, 3, 4))) static torchlower_status fail(torchlower_error *error, torchlower_status status,
                                                                    const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    if (error) vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    return status;
}

#define REFUSE(...) fail(error, TORCHLOWER_INVALID_ARGUMENT, __VA_ARGS__)

static torchlower_status no_memory(torchlower_error *error) {
    return fail(error, TORCHLOWER_OUT_OF_MEMORY, "there is not enough memory for the values that this call computes");
}

/* Gives -1 if a size is negative or too large. */
static int64_t byte_count(const torchlower_tensor *tensor) {
    int64_t bytes = dtypes[tensor->dtype].bytes;
    bool is_empty = false;
    for (int axis = 0; axis < tensor->rank; axis++) {
        int64_t size = tensor->shape[axis];
        if (size < 0 || size > MOST_BYTES / bytes) return -1;
        is_empty |= size == 0;
        bytes *= size ? size : 1;
    }
    return is_empty ? 0 : bytes;
}

static torchlower_tensor shaped_as(const torchlower_tensor_info *info) {
    torchlower_tensor tensor = {NULL, info->dtype, info->rank, {0}};
    memcpy(tensor.shape, info->shape, sizeof tensor.shape);
    return tensor;
}

static torchlower_status allocate(torchlower_tensor *tensor, torchlower_error *error) {
    int64_t bytes = byte_count(tensor);
    if (bytes >= 0 && !posix_memalign(&tensor->data, 64, bytes ? bytes : 1)) return TORCHLOWER_OK;
    tensor->data = NULL;
    return no_memory(error);
}

static void release(torchlower_tensor *tensors, int count) {
    for (int at = 0; at < count; at++) {
        free(tensors[at].data);
        tensors[at].data = NULL;
    }
}

static bool overlap(const torchlower_tensor *a, const torchlower_tensor *b) {
    uintptr_t first = (uintptr_t)a->data, second = (uintptr_t)b->data;
    return byte_count(a) && byte_count(b) && first < second + byte_count(b) && second < first + byte_count(a);
}

/* Checks all but the sizes that vary. */
static torchlower_status check_tensor(const torchlower_tensor *tensor, const torchlower_tensor_info *info,
                                      torchlower_error *error) {
    if (tensor->dtype != info->dtype) {
        bool is_known = tensor->dtype > 0 && tensor->dtype < COUNT(dtypes);
        return REFUSE("argument '%s' must have dtype %s, but has %s", info->name, dtypes[info->dtype].name,
                      is_known ? dtypes[tensor->dtype].name : "an unknown one");
    }
    if (tensor->rank != info->rank)
        return REFUSE("argument '%s' must have the shape of %s, but has %d dimensions", info->name, info->type,
                      (int)tensor->rank);
    for (int axis = 0; axis < info->rank; axis++)
        if (info->shape[axis] >= 0 && tensor->shape[axis] != info->shape[axis])
            return REFUSE("dimension %d of argument '%s' must be %" PRId64 ", but is %" PRId64
                          " (the expected shape is that of %s)",
                          axis, info->name, info->shape[axis], tensor->shape[axis], info->type);
    int64_t bytes = byte_count(tensor);
    if (bytes < 0) return REFUSE("the shape of argument '%s' has a size that is negative or too large", info->name);
    if (bytes && !tensor->data) return REFUSE("the data of argument '%s' is NULL", info->name);
    bool is_complex = info->dtype == TORCHLOWER_COMPLEX64 || info->dtype == TORCHLOWER_COMPLEX128;
    if (bytes && (uintptr_t)tensor->data % (dtypes[info->dtype].bytes >> is_complex))
        return REFUSE("the data of argument '%s' is not aligned for its type", info->name);
    return TORCHLOWER_OK;
}

/* The arithmetic of sizes, for the checks that are written for each program. */

static inline int64_t size_add(int64_t a, int64_t b) { return (int64_t)((uint64_t)a + (uint64_t)b); }
static inline int64_t size_mul(int64_t a, int64_t b) { return (int64_t)((uint64_t)a * (uint64_t)b); }
static inline int64_t size_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t size_min(int64_t a, int64_t b) { return a < b ? a : b; }

static inline int64_t size_floor_div(int64_t a, int64_t b) {
    if (b == 0 || b == -1) return size_mul(a, b); /* which would trap */
    return a / b - (a % b && (a < 0) != (b < 0));
}
