/* A model whose functions are a program each. They share its state, which they write in place. */

typedef struct {
    void *tensors[STATE_COUNT + 1];
    torchlower_tensor arguments[MOST_ARGUMENTS + 1], results[MOST_RESULTS + 1];
} model_state;

static void reset_state(model_state *state, const machine *on) {
    for (int at = 0; at < STATE_COUNT; at++) {
        if (state_offsets[at]) memcpy(state->tensors[at], on->weights + state_offsets[at], state_bytes[at]);
        else memset(state->tensors[at], 0, state_bytes[at]);
    }
}

static torchlower_status create_state(model_state *state, const machine *on, torchlower_error *error) {
    for (int at = 0; at < STATE_COUNT; at++) {
        torchlower_tensor bytes = {NULL, TORCHLOWER_UINT8, 1, {state_bytes[at]}};
        TRY(allocate(&bytes, error));
        state->tensors[at] = bytes.data;
    }
    reset_state(state, on);
    return TORCHLOWER_OK;
}

static void destroy_state(model_state *state) {
    for (int at = 0; at < STATE_COUNT; at++) free(state->tensors[at]);
}

static torchlower_status refuse_shared_writes(const torchlower_function_info *info, const torchlower_tensor *inputs,
                                              torchlower_error *error) {
    for (int at = 0; at < info->input_count; at++)
        for (int other = 0; info->inputs[at].is_written && other < info->input_count; other++)
            if (other != at && overlap(inputs + at, inputs + other))
                return REFUSE("the function writes argument '%s', which shares memory with '%s'", info->inputs[at].name,
                              info->inputs[other].name);
    return TORCHLOWER_OK;
}

/* A program's arguments are state and inputs. Its results are state, the inputs that it writes, and outputs. */
static torchlower_status run_numbered(model_state *state, machine *on, int number, const torchlower_tensor *inputs,
                                      int input_count, torchlower_tensor *outputs, torchlower_error *error) {
    const torchlower_function_info *info = functions + number;
    const program *code = programs + number;
    int state_count = code->argument_count - input_count;
    TRY(refuse_shared_writes(info, inputs, error));
    for (int at = 0; at < state_count; at++) {
        state->arguments[at] = shaped_as(code->arguments + at);
        state->arguments[at].data = state->tensors[states_of[number][at]];
    }
    for (int at = 0; at < input_count; at++) state->arguments[state_count + at] = inputs[at];
    TRY(call(on, code, state->arguments, state->results, error));

    torchlower_tensor *result = state->results + code->result_count;
    for (int at = info->output_count; at--;) outputs[at] = *--result;
    for (int at = input_count; at--;) {
        if (!info->inputs[at].is_written) continue;
        if (byte_count(--result)) memcpy(inputs[at].data, result->data, byte_count(result));
        release(result, 1);
    }
    return TORCHLOWER_OK;
}
