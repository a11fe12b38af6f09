/* Fills each tensor, all its parts at once, within the range that the tensor table gives it. */
#include "model/loader/dummy_weights.h"

#include "ops/random_rows.h"

#include <math.h>

static void fill(dispatcher *ops, void *out, size_t count, int32_t n_in, weight_format format,
                 uint64_t stream, float centre, float spread)
{
    /* Far apart, so that no generator can make one stream a shifted copy of another. */
    uint64_t seed = (stream + 1) * 0xD1342543DE82EF95U;
    op_fill(ops, &(fill_args){out, (int64_t)count, format, seed, centre - spread, centre + spread, n_in});
}

void fill_dummy_tensors(const tensor_list *list, dispatcher *ops, uint8_t *memory)
{
    for (size_t i = 0; i < list->count; i++) {
        const model_tensor *t = &list->items[i];
        size_t n_values = (size_t)t->n_out * (size_t)t->n_in * (size_t)t->n_parts;
        size_t n_scales = tensor_part_scales(t) * (size_t)t->n_parts;
        bool multiplies =
            t->keeping != KEEP_FLOATS && t->keeping != KEEP_CONV_WEIGHT && t->keeping != KEEP_EMBEDDING;
        float spread = t->dummy.spread * (multiplies ? sqrtf(3.0F / (float)t->n_in) : 1);
        bool is_fp8 = t->format == FORMAT_FP8_BLOCK;
        float scale = is_fp8 ? spread / FP8_MAX : random_nvfp4_scale(spread);
        fill(ops, memory + t->data_at, n_values, t->n_in, t->format, 2 * t->dummy_seed, t->dummy.centre,
             is_fp8 ? FP8_MAX : spread);
        fill(ops, memory + t->scales_at, n_scales, 1, FORMAT_F32, 2 * t->dummy_seed + 1, scale, scale / 8);
    }
}
