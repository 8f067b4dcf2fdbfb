/* The functions that the header declares. */

#include <sched.h>

void forget_workers(void *pool) INTERNAL(forget_workers);
void end_workers(void *pool) INTERNAL(end_workers);

struct API(instance) {
    pthread_mutex_t lock;
    pid_t process; /* the child of a fork has none of the threads */
    void *pool_memory;
    machine machine;
    model_state state;
};

static void enter(API(instance) *instance) {
    pid_t process = getpid();
    if (instance->process != process) {
        instance->process = process;
        pthread_mutex_init(&instance->lock, NULL);
        if (instance->machine.pool) forget_workers(instance->machine.pool);
    }
    pthread_mutex_lock(&instance->lock);
}

static void leave(API(instance) *instance) { pthread_mutex_unlock(&instance->lock); }

void API(set_threads)(API(instance) *instance, int threads) {
    if (!instance) return;
    cpu_set_t cores;
    if (threads < 1) threads = sched_getaffinity(0, sizeof cores, &cores) ? MOST_THREADS : CPU_COUNT(&cores);
    enter(instance);
    instance->machine.threads = size_min(threads, MOST_THREADS);
    leave(instance);
}

static torchlower_status prepare(API(instance) *instance, const char *weights_path, torchlower_error *error) {
    TRY(map_weights(weights_path, &instance->machine.weights, error));
    char *memory = instance->pool_memory = calloc(1, POOL_WORDS * sizeof(int64_t) + POOL_ALIGNMENT);
    if (!memory) return no_memory(error);
    instance->machine.pool = memory + -(uintptr_t)memory % POOL_ALIGNMENT;
    return create_state(&instance->state, &instance->machine, error);
}

torchlower_status API(create)(const char *weights_path, int threads, API(instance) **created, torchlower_error *error) {
    if (!created) return REFUSE("the place for the instance is NULL");
    *created = NULL;
    if (!weights_path) return REFUSE("the path of the weights is NULL");
    if (threads < 0) return REFUSE("the number of threads must not be negative, but is %d", threads);
    TRY(check_processor(error));
    API(instance) *instance = calloc(1, sizeof *instance);
    if (!instance) return no_memory(error);
    API(set_threads)(instance, threads);
    torchlower_status status = prepare(instance, weights_path, error);
    if (status) API(destroy)(instance);
    else *created = instance;
    return status;
}

void API(destroy)(API(instance) *instance) {
    if (!instance) return;
    enter(instance);
    if (instance->machine.pool) end_workers(instance->machine.pool);
    if (instance->machine.weights) munmap(instance->machine.weights, WEIGHTS_BYTES);
    destroy_state(&instance->state);
    free((void *)(intptr_t)instance->machine.workspace[0]);
    free(instance->pool_memory);
    leave(instance);
    pthread_mutex_destroy(&instance->lock);
    free(instance);
}

int API(function_count)(void) { return COUNT(functions); }

const torchlower_function_info *API(function)(int index) {
    return 0 <= index && index < COUNT(functions) ? functions + index : NULL;
}

torchlower_status API(run)(API(instance) *instance, const char *function, const torchlower_tensor *inputs,
                           int input_count, torchlower_tensor *outputs, int output_count, torchlower_error *error) {
    if (!instance) return REFUSE("the instance is NULL");
    int number = 0;
    while (function && number < COUNT(functions) && strcmp(function, functions[number].name)) number++;
    if (number == COUNT(functions)) return REFUSE("the model has no function '%s'", function);
    const torchlower_function_info *info = functions + number;
    bool omits_last = input_count >= 0 && input_count == info->input_count - 1 && info->inputs[input_count].is_optional;
    if ((input_count != info->input_count && !omits_last) || output_count != info->output_count)
        return REFUSE("'%s' has %d inputs and %d outputs, but got %d and %d", info->name, (int)info->input_count,
                      (int)info->output_count, input_count, output_count);
    if ((input_count && !inputs) || (output_count && !outputs)) return REFUSE("the inputs or the outputs are NULL");
    for (int at = 0; at < input_count; at++) TRY(check_tensor(inputs + at, info->inputs + at, error));
    enter(instance);
    torchlower_status status =
        run_numbered(&instance->state, &instance->machine, number, inputs, input_count, outputs, error);
    leave(instance);
    return status;
}

void API(free)(void *data) { free(data); }

void API(reset)(API(instance) *instance) {
    if (!instance) return;
    enter(instance);
    reset_state(&instance->state, &instance->machine);
    leave(instance);
}

void API(seed)(API(instance) *instance, uint64_t seed) {
    if (!instance) return;
    enter(instance);
    instance->machine.key = seed;
    leave(instance);
}

const char *API(build_id)(void) { return BUILD_ID; }
