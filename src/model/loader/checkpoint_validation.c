#include "model/loader/checkpoint_validation.h"

#include "base/log.h"
#include "model/config/mmproj_config.h"
#include "model/config/quantization_config.h"
#include "model/loader/tensor_matcher.h"
#include "weights/gguf/files.h"

#include <stdlib.h>

typedef enum {
    USE_UNKNOWN,
    USE_LOADED,
    USE_SKIPPED_MTP,
    USE_SKIPPED_VISION,
    USE_CALIBRATION,
    USE_DUPLICATE,
    USE_UNLISTED, /* of a draft model */
    N_USES
} tensor_use;

/* ---- Tensors that are loaded ---- */

static bool match_tensor(tensor_matcher *c, model_tensor *t, error *err)
{
    t->stored = xcalloc((size_t)t->n_parts, sizeof *t->stored);
    for (int32_t part = 0; part < t->n_parts; part++) {
        const stored_matrix *first = &t->stored[0], *own = &t->stored[part];
        if (!tensor_match_part(c, t, part, &t->stored[part], err))
            return false;
        if (t->keeping == KEEP_EXPERTS && first->values && own->values && own->format != first->format)
            return fail(err, "tensor %s is %s, but %s is %s: a layer's experts must have one format",
                        own->values->name, format_name(own->format), first->values->name,
                        format_name(first->format));
    }
    t->stored_format = t->stored[0].format;
    return true;
}

/* ---- Tensors that are not ---- */

static bool starts_with(const char *name, const char *prefix)
{
    return strncmp(name, prefix, strlen(prefix)) == 0;
}

/* One MTP layer is recognised even if the config declares none. */
static bool is_in_unused_mtp_layer(const tensor_matcher *c, const char *name)
{
    const checkpoint_config *model = &c->config->checkpoint;
    int32_t end = model->architecture->has_mtp ? model->n_layers + MAX(model->n_mtp_layers, 1) : 0;
    for (int32_t layer = config_count_layers(c->config); layer < end; layer++)
        if (starts_with(name, tensor_layer_prefix(c->config, c->files, layer).text))
            return true;
    return false;
}

/* Calibration leaves static scales for activations and for the KV cache. glim needs none of them, since it
 * computes a scale from the values wherever it quantises those. */
static bool is_calibration_scale(const char *name)
{
    static const char *const suffixes[] = {
        ".input_scale", ".input_global_scale", ".output_scale", ".q_scale", ".k_scale", ".v_scale",
        ".kv_scale"};
    for (size_t i = 0; i < COUNT_OF(suffixes); i++)
        if (tensor_name_ends_with(name, suffixes[i]))
            return true;
    return false;
}

/* Some GGUF files give an indexer to layers that must share one, or give the MTP layer a copy of the model's
 * embedding and LM head. */
static bool is_duplicate(const checkpoint_config *model, const char *name)
{
    if (!starts_with(name, "blk."))
        return false;
    char *rest = NULL;
    long layer = strtol(name + strlen("blk."), &rest, 10);
    if (layer >= model->n_layers)
        return strcmp(rest, ".nextn.embed_tokens.weight") == 0 ||
               strcmp(rest, ".nextn.shared_head_head.weight") == 0;
    return layer >= 0 && model->layers[layer].mixer == MIXER_MLA && !model->layers[layer].has_indexer &&
           starts_with(rest, ".indexer.");
}

static tensor_use use_of(const tensor_matcher *c, size_t index)
{
    const char *name = c->files->tensors[index]->name;
    if (c->is_matched[index])
        return USE_LOADED;
    if (is_in_unused_mtp_layer(c, name))
        return USE_SKIPPED_MTP;
    if (c->config->checkpoint.vision.depth > 0 && !config_runs_vision(c->config) &&
        starts_with(name, VISION_PREFIX))
        return USE_SKIPPED_VISION;
    if (c->config->checkpoint.architecture->is_draft_model && draft_tensor_is_unlisted(name))
        return USE_UNLISTED;
    if (is_calibration_scale(name))
        return USE_CALIBRATION;
    return is_duplicate(&c->config->checkpoint, name) ? USE_DUPLICATE : USE_UNKNOWN;
}

/* ---- The verdict ---- */

typedef struct {
    size_t counts[N_USES];
    double gigabytes[N_USES];
    const char *first_unknown;
} census;

/* Some uploads of the formats that glim refuses do not declare them in config.json. */
static bool refuse_known_format(const char *name, error *err)
{
    if (tensor_name_ends_with(name, ".trellis"))
        return fail(err, "tensor %.300s: " REFUSAL_OF_EXL3, name);
    if (strstr(name, ".weight_scale.") && strstr(name, "csf"))
        return fail(err, "tensor %.300s: " REFUSAL_OF_CSF, name);
    return true;
}

static bool take_census(const tensor_matcher *c, census *found, error *err)
{
    for (size_t i = 0; i < c->files->n_tensors; i++) {
        const stored_tensor *stored = c->files->tensors[i];
        tensor_use use = use_of(c, i);
        if (use == USE_UNKNOWN && !refuse_known_format(stored->name, err))
            return false;
        if (use == USE_UNKNOWN && !found->first_unknown)
            found->first_unknown = stored->name;
        found->counts[use]++;
        found->gigabytes[use] += (double)stored->n_bytes / 1e9;
    }
    return true;
}

static void append_problem(buffer *text, const char *kind, const char *first, size_t count)
{
    if (count > 0)
        buffer_printf(text, "%s%s tensor %.300s", text->length > 0 ? "; " : "", kind, first);
    if (count > 1)
        buffer_printf(text, " and %zu more", count - 1);
}

static bool check_complete(const tensor_matcher *c, const census *found, error *err)
{
    buffer problems = {0};
    append_problem(&problems, "missing", c->first_missing.text, c->n_missing);
    append_problem(&problems, "unknown", found->first_unknown, found->counts[USE_UNKNOWN]);
    bool ok = problems.length == 0 || fail(err, "%s", problems.data);
    buffer_free(&problems);
    return ok;
}

static void log_census(const checkpoint *files, const census *found)
{
    const size_t *counts = found->counts;
    const double *gigabytes = found->gigabytes;
    for (size_t i = 1; files->is_gguf && i < files->n_shards; i++) {
        gguf_name name = gguf_parse_name(files->shards[i]->path);
        if (name.part == 1)
            log_info("reading the %s from %s", name.role == GGUF_MMPROJ ? "vision encoder" : "MTP layer",
                     files->shards[i]->path);
    }
    log_info("checkpoint: %zu tensors in %zu file%s: %zu used (%.2f GB); not loaded: %zu of MTP (%.2f GB), "
             "%zu of vision (%.2f GB)",
             files->n_tensors, files->n_shards, files->n_shards == 1 ? "" : "s", counts[USE_LOADED],
             gigabytes[USE_LOADED], counts[USE_SKIPPED_MTP], gigabytes[USE_SKIPPED_MTP],
             counts[USE_SKIPPED_VISION], gigabytes[USE_SKIPPED_VISION]);
    if (counts[USE_CALIBRATION] > 0)
        log_info("checkpoint: %zu more are static scales for activations or the KV cache, which glim "
                 "computes as it runs",
                 counts[USE_CALIBRATION]);
    if (counts[USE_DUPLICATE] > 0)
        log_info("checkpoint: %zu more are copies that the model must not use", counts[USE_DUPLICATE]);
}

/* ---- Files beside a GGUF model ---- */

static bool find_mtp_layer(const model_config *config, checkpoint *files, error *err)
{
    tensor_name prefix = tensor_layer_prefix(config, files, config->checkpoint.n_layers);
    const char *named = config->options.mtp_file;
    if (named && !files->is_gguf)
        return fail(err, "the MTP file %s is GGUF, but the model is not", named);
    if (files->is_gguf && (named || !checkpoint_has_prefix(files, prefix.text)) &&
        !checkpoint_add_mtp_file(files, named, prefix.text, err))
        return false;
    return checkpoint_has_prefix(files, prefix.text) ||
           fail(err, "speculative decoding needs an MTP layer, and the checkpoint has none");
}

static bool find_vision_encoder(tensor_list *list, const model_config *config, checkpoint *files, error *err)
{
    if (!files->is_gguf && !checkpoint_has_prefix(files, VISION_PREFIX))
        return true;
    tensors_add_vision(list, config);
    return !files->is_gguf ||
           checkpoint_add_shard(
               files, mmproj_open(config->checkpoint.architecture, files->shards[0]->path, err), err);
}

bool checkpoint_validate(tensor_list *list, const model_config *config, checkpoint *files, bool logs,
                         error *err)
{
    /* As in transformers, an LM head that is stored is used, whatever the config says about tying. */
    bool stores_lm_head = checkpoint_has_prefix(files, files->is_gguf ? "output.weight" : "lm_head.");
    if (config->checkpoint.architecture->is_draft_model)
        tensors_add_draft_model(list, config, files);
    else
        tensors_add_model(list, config, !config->checkpoint.ties_embeddings || stores_lm_head);
    if ((config_has_mtp(config) && !find_mtp_layer(config, files, err)) ||
        (config_runs_vision(config) && !find_vision_encoder(list, config, files, err)))
        return false;

    tensor_matcher matcher = {
        .config = config, .files = files, .is_matched = xcalloc(files->n_tensors + 1, sizeof(bool))};
    census found = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < list->count; i++)
        ok = match_tensor(&matcher, &list->items[i], err);
    ok = ok && take_census(&matcher, &found, err) && check_complete(&matcher, &found, err);
    if (ok && logs)
        log_census(files, &found);
    free(matcher.is_matched);
    return ok;
}

bool checkpoint_validate_headers(const model_config *config, const char *path, error *err)
{
    tensor_list list = {0};
    checkpoint *files = checkpoint_open(path, err);
    bool ok = files && checkpoint_validate(&list, config, files, false, err);
    tensor_list_free(&list);
    checkpoint_close(files);
    return ok;
}
