#include "model/loader/random_checkpoint.h"

#include "model/loader/tensor_names.h"
#include "ops/random.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>

static const char CONFIG_FILE[] = "config.json", WEIGHTS_FILE[] = "model.safetensors";

/* Dummy weights keep each block's output small. Here it must count, so that a fault in any block shows. */
static const float MIN_MATRIX_SPREAD = 0.5F;

static void append_values(buffer *data, const model_tensor *t)
{
    int32_t n_in = tensor_inputs(&t->shape);
    float spread = t->dummy.spread;
    if (t->keeping != KEEP_FLOATS && t->keeping != KEEP_CONV_WEIGHT && t->keeping != KEEP_EMBEDDING)
        spread = fmaxf(spread, MIN_MATRIX_SPREAD) * sqrtf(3.0F / (float)n_in);
    uint64_t seed = data->length;
    size_t count = (size_t)t->shape.sizes[0] * (size_t)n_in;
    bf16 *values = buffer_extend(data, count * sizeof *values);
    for (size_t i = 0; i < count; i++) {
        float from_minus_one_to_one = (float)(random_bits(seed, i) % 2001) / 1000 - 1;
        values[i] = bf16_from_float(t->dummy.centre + spread * from_minus_one_to_one);
    }
}

static void append_tensor(buffer *header, buffer *data, const model_tensor *t, tensor_name name)
{
    size_t start = data->length;
    append_values(data, t);
    buffer_printf(header, "%s\"%s\":{\"dtype\":\"BF16\",\"shape\":", start == 0 ? "{" : ",", name.text);
    for (int32_t axis = 0; axis < t->shape.rank; axis++)
        buffer_printf(header, "%s%" PRId64, axis == 0 ? "[" : ",", t->shape.sizes[axis]);
    buffer_printf(header, "],\"data_offsets\":[%zu,%zu]}", start, data->length);
}

static void make_safetensors(buffer *file, const model_config *config)
{
    tensor_list list = {0};
    buffer header = {0}, data = {0};
    tensors_add_model(&list, config, true);
    for (const model_tensor *t = list.items; t < list.items + list.count; t++) {
        int32_t n_parts = t->keeping == KEEP_V_UP ? 0 : t->n_parts; /* it is KEEP_K_UP's tensor once more */
        for (int32_t part = 0; part < n_parts; part++)
            append_tensor(&header, &data, t, tensor_full_name(config, &(checkpoint){0}, t, t->name, part));
    }
    buffer_append_text(&header, "}");
    uint64_t header_bytes = header.length;
    buffer_append(file, &header_bytes, sizeof header_bytes);
    buffer_append(file, header.data, header.length);
    buffer_append(file, data.data, data.length);
    buffer_free(&header);
    buffer_free(&data);
    tensor_list_free(&list);
}

static bool write_file(const char *folder, const char *name, span bytes, error *err)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "wb");
    bool ok = file && fwrite(bytes.data, 1, bytes.length, file) == bytes.length;
    ok = file && fclose(file) == 0 && ok;
    return ok || fail(err, "cannot write %s: %s", path, strerror(errno));
}

bool random_checkpoint_write(const char *folder, span config_json, error *err)
{
    model_config config;
    if (!config_parse(&config, config_json, err))
        return false;
    buffer weights = {0};
    make_safetensors(&weights, &config);
    bool ok = write_file(folder, CONFIG_FILE, config_json, err) &&
              write_file(folder, WEIGHTS_FILE, buffer_span(&weights), err);
    buffer_free(&weights);
    return ok;
}

void random_checkpoint_remove(const char *folder)
{
    const char *const names[] = {CONFIG_FILE, WEIGHTS_FILE, ""};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/%s", folder, names[i]);
        remove(path);
    }
}
