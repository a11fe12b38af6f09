/* Matches the tensor table with a checkpoint's headers. */
#include "model/inventory.h"

#include "base/log.h"
#include "model/spellings.h"

#include <stdlib.h>

typedef enum { FATE_UNKNOWN, FATE_USED, FATE_MTP, FATE_VISION, FATE_SPARE, N_FATES } tensor_fate;

typedef struct {
    claims claims;
    tensor_fate *fates; /* [files->n_tensors] */
} inventory;

static bool claim_tensor(claims *c, model_tensor *t, error *err)
{
    t->stored = xcalloc((size_t)t->n_parts, sizeof *t->stored);
    for (int32_t part = 0; part < t->n_parts; part++) {
        const stored_matrix *first = &t->stored[0], *own = &t->stored[part];
        if (!claim_part(c, t, part, &t->stored[part], err))
            return false;
        if (t->keeping == KEEP_EXPERTS && first->values && own->values && own->format != first->format)
            return fail(err, "tensor %s is %s, but %s is %s: a layer's experts must have one format",
                        own->values->name, format_name(own->format), first->values->name,
                        format_name(first->format));
    }
    t->stored_format = t->stored[0].format;
    return true;
}

static bool claim_list(inventory *inv, tensor_list *list, tensor_fate fate, error *err)
{
    for (size_t i = 0; i < list->count; i++)
        if (!claim_tensor(&inv->claims, &list->items[i], err))
            return false;
    for (size_t i = 0; i < inv->claims.files->n_tensors; i++)
        if (inv->claims.is_claimed[i] && inv->fates[i] == FATE_UNKNOWN)
            inv->fates[i] = fate;
    return true;
}

static bool has_layer(const claims *c, int32_t layer)
{
    char prefix[MAX_TENSOR_NAME];
    layer_prefix(prefix, c, layer);
    return checkpoint_has_prefix(c->files, prefix);
}

/* An MTP layer that is not run is whole or absent. One is recognised even if the config does not declare it.
 */
static bool claim_mtp_layers(inventory *inv, error *err)
{
    const model_config *config = inv->claims.config;
    if (config_is_dense(config))
        return true;
    tensor_list list = {0};
    int32_t end = config->n_layers + MAX(config->n_mtp_layers, 1);
    for (int32_t layer = config_count_layers(config); layer < end; layer++)
        if (has_layer(&inv->claims, layer))
            tensors_add_mtp_layer(&list, config, layer);
    bool ok = claim_list(inv, &list, FATE_MTP, err);
    tensor_list_free(&list);
    return ok;
}

/* A tower is whole or absent too. */
static bool claim_tower(inventory *inv, tensor_list *used, error *err)
{
    const model_config *config = inv->claims.config;
    if (config->tower.depth == 0 || !checkpoint_has_prefix(inv->claims.files, TOWER_PREFIX))
        return true;
    if (config->runs_tower) {
        tensors_add_tower(used, config);
        return true;
    }
    tensor_list list = {0};
    tensors_add_tower(&list, config);
    bool ok = claim_list(inv, &list, FATE_VISION, err);
    tensor_list_free(&list);
    return ok;
}

/* Some GGUF files give an indexer to layers that must share one, or the MTP layer the model's embedding and
 * head. */
static bool is_spare(const model_config *config, const char *name)
{
    if (strncmp(name, "blk.", strlen("blk.")) != 0)
        return false;
    char *rest = NULL;
    long layer = strtol(name + strlen("blk."), &rest, 10);
    if (layer >= config->n_layers)
        return strcmp(rest, ".nextn.embed_tokens.weight") == 0 ||
               strcmp(rest, ".nextn.shared_head_head.weight") == 0;
    return layer >= 0 && config->layers[layer].mixer == MIXER_MLA && !config->layers[layer].has_indexer &&
           strncmp(rest, ".indexer.", strlen(".indexer.")) == 0;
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
    const checkpoint *files = inv->claims.files;
    const char *first_unknown = NULL;
    size_t counts[N_FATES] = {0};
    double gigabytes[N_FATES] = {0};
    for (size_t i = 0; i < files->n_tensors; i++) {
        const stored_tensor *stored = files->tensors[i];
        tensor_fate fate = inv->fates[i] != FATE_UNKNOWN                ? inv->fates[i]
                           : is_spare(inv->claims.config, stored->name) ? FATE_SPARE
                                                                        : FATE_UNKNOWN;
        if (fate == FATE_UNKNOWN && !first_unknown)
            first_unknown = stored->name;
        counts[fate]++;
        gigabytes[fate] += (double)stored->n_bytes / 1e9;
    }

    buffer problems = {0};
    append_problem(&problems, "missing", inv->claims.first_missing, inv->claims.n_missing);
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
    if (ok && counts[FATE_SPARE] > 0)
        log_info("checkpoint: %zu more are copies that the model must not use", counts[FATE_SPARE]);
    return ok;
}

static bool find_mtp_layer(const claims *c, checkpoint *files, error *err)
{
    char prefix[MAX_TENSOR_NAME];
    layer_prefix(prefix, c, c->config->n_layers);
    if (files->is_gguf && !checkpoint_has_prefix(files, prefix) &&
        !checkpoint_add_mtp_file(files, prefix, err))
        return false;
    return checkpoint_has_prefix(files, prefix) ||
           fail(err, "speculative decoding needs an MTP layer, and the checkpoint has none");
}

bool inventory_take(tensor_list *list, const model_config *config, checkpoint *files, error *err)
{
    inventory inv = {.claims = {.config = config, .files = files}};
    if (config->max_drafts > 0 && !find_mtp_layer(&inv.claims, files, err))
        return false;
    inv.fates = xcalloc(files->n_tensors + 1, sizeof *inv.fates);
    inv.claims.is_claimed = xcalloc(files->n_tensors + 1, sizeof *inv.claims.is_claimed);
    /* As in transformers, a head that is stored is used, whatever the config says of tying. */
    tensors_add_model(list, config, !config->ties_embeddings || has_head(files));
    bool ok = claim_tower(&inv, list, err) && claim_list(&inv, list, FATE_USED, err) &&
              claim_mtp_layers(&inv, err) && settle(&inv, err);
    free(inv.fates);
    free(inv.claims.is_claimed);
    return ok;
}
