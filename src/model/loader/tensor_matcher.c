#include "model/loader/tensor_matcher.h"

#include <inttypes.h>

const stored_tensor *matcher_find(tensor_matcher *c, tensor_name name, const char *suffix)
{
    ptrdiff_t index = checkpoint_find(c->files, tensor_name_append(name, suffix).text);
    if (index < 0)
        return NULL;
    c->is_matched[index] = true;
    return c->files->tensors[index];
}

const stored_tensor *matcher_require(tensor_matcher *c, tensor_name name, const char *suffix)
{
    const stored_tensor *found = matcher_find(c, name, suffix);
    if (!found && c->n_missing++ == 0)
        c->first_missing = tensor_name_append(name, suffix);
    return found;
}

static void append_shape(buffer *text, const tensor_shape *shape)
{
    buffer_append_byte(text, '[');
    for (int32_t i = 0; i < shape->rank; i++)
        buffer_printf(text, "%s%" PRId64, i > 0 ? ", " : "", shape->sizes[i]);
    buffer_append_byte(text, ']');
}

bool matcher_check_shape(const stored_tensor *stored, tensor_shape shape, error *err)
{
    if (!stored || (stored->shape.rank == shape.rank &&
                    memcmp(stored->shape.sizes, shape.sizes, sizeof shape.sizes) == 0))
        return true;
    buffer text = {0};
    append_shape(&text, &stored->shape);
    buffer_printf(&text, ", but %s implies ", stored->shard->metadata ? "the metadata" : "config.json");
    append_shape(&text, &shape);
    fail(err, "tensor %s has shape %s", stored->name, text.data);
    buffer_free(&text);
    return false;
}

bool matcher_check_type(const stored_tensor *stored, bool is_allowed, const char *allowed, error *err)
{
    return !stored || is_allowed ||
           fail(err, "tensor %s is %s, but must be %s", stored->name, stored->type_name, allowed);
}

bool matcher_check_floats(const stored_tensor *stored, error *err)
{
    return matcher_check_type(stored, stored && tensor_is_float(stored), "BF16, F16 or F32", err);
}

int64_t tensor_count_values(const tensor_shape *shape)
{
    /* Unsigned, since the other sizes of an empty tensor can be as large as a file likes. */
    uint64_t count = 1;
    for (int32_t i = 0; i < shape->rank; i++)
        count *= (uint64_t)shape->sizes[i];
    return (int64_t)count;
}

bool tensor_is_float(const stored_tensor *stored)
{
    return stored->type == STORED_BF16 || stored->type == STORED_F32 || stored->type == STORED_F16;
}

weight_format tensor_own_format(const stored_tensor *stored)
{
    switch (stored->type) {
    case STORED_GGUF:
        return stored->format;
    case STORED_F32:
        return FORMAT_F32;
    case STORED_F16:
        return FORMAT_F16;
    default:
        return FORMAT_BF16;
    }
}

bool tensor_match_part(tensor_matcher *c, const model_tensor *t, int32_t part, stored_matrix *found,
                       error *err)
{
    *found = (stored_matrix){.n_out = (int32_t)t->shape.sizes[0], .n_in = tensor_inputs(&t->shape)};
    if (!(c->files->is_gguf ? tensor_match_gguf : tensor_match_safetensors)(c, t, part, found, err))
        return false;
    int32_t block_values = format_block_values(found->format);
    return found->n_in % block_values == 0 ||
           fail(err, "tensor %s has rows of %d values, but %s needs a multiple of %d", found->values->name,
                found->n_in, format_name(found->format), block_values);
}
