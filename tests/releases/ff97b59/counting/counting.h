/* The C API of the model "counting", which torchlower built. Link with libcounting.so, or with counting.o and -lm -pthread.
 *
 * function main
 *   input 0  x: f32[3]
 *   output 0  output: f32[2]
 */
#ifndef TORCHLOWER_MODEL_counting
#define TORCHLOWER_MODEL_counting

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* All models share these types. */
#ifndef TORCHLOWER_TYPES_1
#define TORCHLOWER_TYPES_1

#define TORCHLOWER_MAX_RANK 16

typedef enum {
    TORCHLOWER_OK,
    TORCHLOWER_INVALID_ARGUMENT,
    TORCHLOWER_FAILED_CHECK, /* one of the program's own, such as that an index is in range */
    TORCHLOWER_INVALID_FILE,
    TORCHLOWER_UNSUPPORTED_CPU,
    TORCHLOWER_OUT_OF_MEMORY
} torchlower_status;

/* A function that fails writes here, unless it was given NULL. */
typedef struct {
    char message[1024];
} torchlower_error;

typedef enum {
    TORCHLOWER_BOOL = 1, /* a byte */
    TORCHLOWER_UINT8,
    TORCHLOWER_UINT16,
    TORCHLOWER_UINT32,
    TORCHLOWER_UINT64,
    TORCHLOWER_INT8,
    TORCHLOWER_INT16,
    TORCHLOWER_INT32,
    TORCHLOWER_INT64,
    TORCHLOWER_FLOAT16,
    TORCHLOWER_BFLOAT16,
    TORCHLOWER_FLOAT32,
    TORCHLOWER_FLOAT64,
    TORCHLOWER_COMPLEX64,
    TORCHLOWER_COMPLEX128,
    TORCHLOWER_FLOAT8_E4M3FN,
    TORCHLOWER_FLOAT8_E5M2,
    TORCHLOWER_FLOAT8_E4M3FNUZ,
    TORCHLOWER_FLOAT8_E5M2FNUZ,
    TORCHLOWER_FLOAT8_E8M0FNU
} torchlower_dtype;

/* The elements lie in row-major order, without gaps. */
typedef struct {
    void *data;
    int32_t dtype; /* a torchlower_dtype */
    int32_t rank;
    int64_t shape[TORCHLOWER_MAX_RANK];
} torchlower_tensor;

typedef struct {
    const char *name; /* in UTF-8, as all text is */
    const char *type; /* for people: "f32[batch, 3]" */
    int32_t dtype;
    int32_t rank;
    int64_t shape[TORCHLOWER_MAX_RANK]; /* -1 for a size that varies */
    int32_t is_written;                 /* an input that the function changes in place */
    int32_t is_optional;                /* a last input that may be left out */
} torchlower_tensor_info;

typedef struct {
    const char *name;
    const torchlower_tensor_info *inputs, *outputs;
    int32_t input_count, output_count;
} torchlower_function_info;

#endif

/* An instance has its own state, threads and memory. Calls on one instance take turns. */
typedef struct counting_instance counting_instance;

/* Maps the file counting.weights. With 0 threads, it takes one for each core that the caller may use. */
torchlower_status counting_create(const char *weights_path, int threads, counting_instance **instance,
                                 torchlower_error *error);

/* Ends its threads and frees its memory. Outputs stay valid. It takes NULL too. */
void counting_destroy(counting_instance *instance);

int counting_function_count(void);

/* Gives NULL if there is no such function. */
const torchlower_function_info *counting_function(int index);

/* Runs the function of that name, or the first for NULL. It fills in the outputs, whose data the caller then owns and
 * gives to counting_free. After a failure there is nothing to free, and state is as it was. */
torchlower_status counting_run(counting_instance *instance, const char *function, const torchlower_tensor *inputs,
                              int input_count, torchlower_tensor *outputs, int output_count, torchlower_error *error);

void counting_free(void *data);

/* Puts state back to what it was when the model was built. A generator forgets its text. */
void counting_reset(counting_instance *instance);

/* Random numbers start from the seed 0. */
void counting_seed(counting_instance *instance, uint64_t seed);

void counting_set_threads(counting_instance *instance, int threads);

/* The same text is in the manifest and in the weights of this build. */
const char *counting_build_id(void);

#ifdef __cplusplus
}
#endif

#endif
