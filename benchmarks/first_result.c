/* Loads the model `minilm`, and runs it once on 64 tokens. */

#include <stdio.h>

#include "minilm.h"

int main(int count, char **arguments) {
    static int64_t ids[64], mask[64];
    for (int at = 0; at < 64; at++) ids[at] = 1000 + 37 * at, mask[at] = 1;
    torchlower_tensor inputs[] = {{ids, TORCHLOWER_INT64, 2, {1, 64}}, {mask, TORCHLOWER_INT64, 2, {1, 64}}}, output;
    torchlower_error error;
    minilm_instance *model;
    if (minilm_create(arguments[1], 0, &model, &error) || minilm_run(model, NULL, inputs, 2, &output, 1, &error))
        return puts(error.message), 1;
    printf("%f\n", *(float *)output.data);
}
