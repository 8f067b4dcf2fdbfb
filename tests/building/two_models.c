/* Links two models as object files, and makes each mistake that the API can notice. */

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "counter.h"
#include "net.h"

static torchlower_error error;
static float rows[400][64];

#define FAILS(call, status, text) assert((call) == TORCHLOWER_##status && strstr(error.message, text))

static void wrong_calls(net_instance *net) {
    const torchlower_tensor good = {rows, TORCHLOWER_FLOAT32, 2, {400, 64}};
    torchlower_tensor x = good, y;
    FAILS(net_run(NULL, NULL, &x, 1, &y, 1, &error), INVALID_ARGUMENT, "instance is NULL");
    FAILS(net_run(net, "other", &x, 1, &y, 1, &error), INVALID_ARGUMENT, "no function 'other'");
    FAILS(net_run(net, NULL, &x, 0, &y, 1, &error), INVALID_ARGUMENT, "has 1 inputs and 1 outputs");
    FAILS(net_run(net, NULL, &x, 1, NULL, 1, &error), INVALID_ARGUMENT, "are NULL");
    assert(net_run(net, NULL, NULL, -1, &y, 1, NULL) == TORCHLOWER_INVALID_ARGUMENT);
#define WITH(change, text) x = good, change, FAILS(net_run(net, NULL, &x, 1, &y, 1, &error), INVALID_ARGUMENT, text)
    WITH(x.dtype = 99, "has an unknown one");
    WITH(x.rank = 1000, "has 1000 dimensions");
    WITH(x.shape[0] = -1, "negative or too large");
    WITH(x.shape[0] = INT64_MAX, "negative or too large");
    WITH(x.shape[0] = 1001, "rows must be from 0 to 1000");
    WITH(x.data = NULL, "is NULL");
    WITH(x.data = (char *)rows + 1, "not aligned");
}

/* Gives the sum of the counts. */
static float count(counter_instance *counter, int64_t id, int64_t expected) {
    torchlower_tensor x = {&id, TORCHLOWER_INT64, 1, {1}}, y[2];
    assert(!counter_run(counter, "*/ \"count\" ?\?/", &x, 1, y, 2, &error) && y[0].shape[0] == expected);
    float sum = *(float *)y[1].data;
    counter_free(y[0].data), counter_free(y[1].data);
    return sum;
}

int main(int argument_count, char **paths) {
    net_instance *net;
    counter_instance *first, *second;
    assert(argument_count == 3 && !net_function(1) && !net_function(-1) && net_function(0)->inputs->shape[0] == -1);
    assert(strstr(counter_function(0)->inputs->name, "*/ #error"));
    FAILS(net_create(paths[2], 1, &net, &error), INVALID_FILE, "different builds");
    FAILS(net_create(paths[0], 1, &net, &error), INVALID_FILE, "not a file of weights");
    FAILS(counter_create(".", 1, &first, &error), INVALID_FILE, "not a file");
    FAILS(net_create(paths[1], -1, &net, &error), INVALID_ARGUMENT, "negative");
    net_destroy(net);

    for (int round = 0; round < 20; round++) {
        assert(!net_create(paths[1], round % 4, &net, &error));
        assert(!counter_create(paths[2], 2, &first, &error) && !counter_create(paths[2], 1, &second, NULL));
        wrong_calls(net);
        torchlower_tensor x = {rows, TORCHLOWER_FLOAT32, 2, {400, 64}}, y, none[2];
        assert(!net_run(net, NULL, &x, 1, &y, 1, &error) && y.shape[0] == 400 && y.shape[1] == 40);
        assert(count(first, 1, 1) == 6 && count(first, 3, 2) == 7 && count(second, 0, 1) == 6);
        int64_t ids[] = {0, 5};
        x = (torchlower_tensor){ids, TORCHLOWER_INT64, 1, {2}};
        FAILS(counter_run(first, NULL, &x, 1, none, 2, &error), FAILED_CHECK, "index");
        assert(count(first, 3, 2) == 8);
        counter_reset(first);
        assert(count(first, 3, 1) == 6);
        net_destroy(net), counter_destroy(first), counter_destroy(second);
        assert(!memcmp(y.data, (float *)y.data + 399 * 40, 40 * sizeof(float)));
        net_free(y.data);
    }
    puts("done");
}
