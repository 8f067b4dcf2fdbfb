/* Runs a built model from C. In this folder:
 *
 *     $ torchlower build model.py:classifier --dynamic 0=batch --output net
 *     $ cc main.c -Inet -Lnet -lnet -Wl,-rpath,'$ORIGIN/net' -o main
 *     $ ./main net/net.weights
 */

#include <stdio.h>

#include "net.h"

int main(int count, char **arguments) {
    torchlower_error error;
    net_instance *model;
    if (net_create(count > 1 ? arguments[1] : "net/net.weights", 0, &model, &error)) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }

    const torchlower_function_info *function = net_function(0);
    printf("%s takes %s and gives %s\n", function->name, function->inputs[0].type, function->outputs[0].type);

    float rows[3][4] = {{1, 2, 3, 4}, {0, 0, 0, 0}, {-1, 5, 2, -3}};
    torchlower_tensor input = {rows, TORCHLOWER_FLOAT32, 2, {3, 4}}, output;
    torchlower_status status = net_run(model, "main", &input, 1, &output, 1, &error);
    if (status) {
        fprintf(stderr, "%s\n", error.message);
    } else {
        const float *shares = output.data;
        for (int64_t row = 0; row < output.shape[0]; row++, shares += 3)
            printf("%f %f %f\n", shares[0], shares[1], shares[2]);
        net_free(output.data);
    }

    net_destroy(model);
    return status != TORCHLOWER_OK;
}
