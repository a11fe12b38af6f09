/* Matches the tensor table with a checkpoint's headers. */
#include "model/inventory.h"

#include "base/log.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

typedef enum { FATE_UNKNOWN, FATE_USED, FATE_MTP, FATE_VISION, N_FATES } tensor_fate;

typedef struct {
    const model_config *config;
    const checkpoint *files;
    tensor_fate *fates; /* [files->n_tensors] */
    /* A missing tensor is reported last, beside any unknown one: often the two are a misspelling. */
    size_t n_missing;
    char first_missing[MAX_TENSOR_NAME + sizeof SCALES_SUFFIX];
} inventory;

static const stored_tensor *claim(inventory *inv, const char *name, tensor_fate fate)
{
    ptrdiff_t place = checkpoint_find(inv->files, name);
    if (place < 0) {
        if (inv->n_missing++ == 0)
            snprintf(inv->first_missing, sizeof inv->first_missing, "%s", name);
        return NULL;
    }
    inv->fates[place] = fate;
    return inv->files->tensors[place];
}

static void append_shape(buffer *text, const tensor_shape *shape)
{
    buffer_append_byte(text, '[');
    for (int32_t i = 0; i < shape->rank; i++)
        buffer_printf(text, "%s%" PRId64, i > 0 ? ", " : "", shape->sizes[i]);
    buffer_append_byte(text, ']');
}

static bool check_stored(const stored_tensor *stored, const tensor_shape *shape, bool may_be_fp8, error *err)
{
    if (stored->type == STORED_OTHER || (stored->type == STORED_E4M3 && !may_be_fp8))
        return fail(err, "tensor %s is %s, but must be %s", stored->name, stored->type_name,
                    may_be_fp8 ? "BF16, F32 or F8_E4M3" : "BF16 or F32");
    if (stored->shape.rank == shape->rank &&
        memcmp(stored->shape.sizes, shape->sizes, sizeof shape->sizes) == 0)
        return true;
    buffer text = {0};
    append_shape(&text, &stored->shape);
    buffer_append_text(&text, ", but config.json implies ");
    append_shape(&text, shape);
    fail(err, "tensor %s has shape %s", stored->name, text.data);
    buffer_free(&text);
    return false;
}

/* Leaves null whatever is missing. */
static bool claim_part(inventory *inv, model_tensor *t, int32_t part, tensor_fate fate, error *err)
{
    char name[MAX_TENSOR_NAME], scales_name[sizeof inv->first_missing];
    stored_part *stored = &t->stored[part];
    tensor_name(name, inv->config, t, part);
    snprintf(scales_name, sizeof scales_name, "%s" SCALES_SUFFIX, name);

    stored->values = claim(inv, name, fate);
    if (!stored->values) {
        if (checkpoint_find(inv->files, scales_name) >= 0)
            claim(inv, scales_name, fate); /* or it would be called unknown */
        return true;
    }
    bool may_be_fp8 = t->shape.rank == 2 && t->keeping != KEEP_FLOATS && t->keeping != KEEP_EMBEDDING;
    if (!check_stored(stored->values, &t->shape, may_be_fp8, err))
        return false;
    if (stored->values->type != STORED_E4M3)
        return checkpoint_find(inv->files, scales_name) < 0 ||
               fail(err, "tensor %s scales a weight that is %s, not FP8", scales_name,
                    stored->values->type_name);

    tensor_shape blocks = {2,
                           {CEIL_DIV(t->shape.sizes[0], FP8_BLOCK), CEIL_DIV(t->shape.sizes[1], FP8_BLOCK)}};
    stored->scales = claim(inv, scales_name, fate);
    return !stored->scales || check_stored(stored->scales, &blocks, false, err);
}

static bool claim_tensor(inventory *inv, model_tensor *t, tensor_fate fate, error *err)
{
    t->stored = xcalloc((size_t)t->n_parts, sizeof *t->stored);
    for (int32_t part = 0; part < t->n_parts; part++) {
        if (!claim_part(inv, t, part, fate, err))
            return false;
        const stored_tensor *first = t->stored[0].values, *values = t->stored[part].values;
        if (!first || !values)
            continue;
        if (t->keeping == KEEP_EXPERTS && values->type != first->type)
            return fail(err, "tensor %s is %s, but %s is %s: a layer's experts must have one type",
                        values->name, values->type_name, first->name, first->type_name);
        t->stored_format = first->type == STORED_E4M3  ? FORMAT_FP8_BLOCK
                           : first->type == STORED_F32 ? FORMAT_F32
                                                       : FORMAT_BF16;
    }
    return true;
}

static bool claim_list(inventory *inv, tensor_list *list, tensor_fate fate, error *err)
{
    for (size_t i = 0; i < list->count; i++)
        if (!claim_tensor(inv, &list->items[i], fate, err))
            return false;
    return true;
}

static bool has_layer(const model_config *config, const checkpoint *files, int32_t layer)
{
    char prefix[MAX_TENSOR_NAME];
    tensor_layer_prefix(prefix, config, layer);
    return checkpoint_has_prefix(files, prefix);
}

/* An MTP layer that is not run is whole or absent. One is recognised even if the config does not declare it.
 */
static bool claim_mtp_layers(inventory *inv, error *err)
{
    const model_config *config = inv->config;
    if (config_is_dense(config))
        return true;
    tensor_list list = {0};
    int32_t end = config->n_layers + MAX(config->n_mtp_layers, 1);
    for (int32_t layer = config_count_layers(config); layer < end; layer++)
        if (has_layer(config, inv->files, layer))
            tensors_add_mtp_layer(&list, config, layer);
    bool ok = claim_list(inv, &list, FATE_MTP, err);
    tensor_list_free(&list);
    return ok;
}

static void append_problem(buffer *text, const char *kind, const char *first, size_t count)
{
    if (count > 0)
        buffer_printf(text, "%s%s tensor %.300s", text->length > 0 ? "; " : "", kind, first);
    if (count > 1)
        buffer_printf(text, " and %zu more", count - 1);
}

static bool settle(const inventory *inv, error *err)
{
    const checkpoint *files = inv->files;
    const char *first_unknown = NULL;
    size_t counts[N_FATES] = {0};
    double gigabytes[N_FATES] = {0};
    for (size_t i = 0; i < files->n_tensors; i++) {
        const stored_tensor *stored = files->tensors[i];
        tensor_fate fate = tensor_is_vision(inv->config, stored->name) ? FATE_VISION : inv->fates[i];
        if (fate == FATE_UNKNOWN && !first_unknown)
            first_unknown = stored->name;
        counts[fate]++;
        gigabytes[fate] += (double)stored->n_bytes / 1e9;
    }

    buffer problems = {0};
    append_problem(&problems, "missing", inv->first_missing, inv->n_missing);
    append_problem(&problems, "unknown", first_unknown, counts[FATE_UNKNOWN]);
    bool ok = problems.length == 0 || fail(err, "%s", problems.data);
    buffer_free(&problems);
    if (ok)
        log_info(
            "checkpoint: %zu tensors in %zu file%s: %zu used (%.2f GB); not loaded: %zu of MTP (%.2f GB), "
            "%zu of vision (%.2f GB)",
            files->n_tensors, files->n_shards, files->n_shards == 1 ? "" : "s", counts[FATE_USED],
            gigabytes[FATE_USED], counts[FATE_MTP], gigabytes[FATE_MTP], counts[FATE_VISION],
            gigabytes[FATE_VISION]);
    return ok;
}

bool inventory_take(tensor_list *list, const model_config *config, const checkpoint *files, error *err)
{
    if (config->max_drafts > 0 && !has_layer(config, files, config->n_layers))
        return fail(err, "speculative decoding needs an MTP layer, and the checkpoint has none");
    inventory inv = {config, files, .fates = xcalloc(files->n_tensors + 1, sizeof(tensor_fate))};
    /* As in transformers, a head that is stored is used, whatever the config says of tying. */
    tensors_add_model(list, config, !config->ties_embeddings || checkpoint_find(files, HEAD_TENSOR) >= 0);
    bool ok = claim_list(&inv, list, FATE_USED, err) && claim_mtp_layers(&inv, err) && settle(&inv, err);
    free(inv.fates);
    return ok;
}
