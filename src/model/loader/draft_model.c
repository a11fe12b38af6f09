#include "model/loader/draft_model.h"

#include "base/log.h"
#include "model/loader/tensor_matcher.h"
#include "ops/bump_allocator.h"
#include "weights/torch_vector.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

static bool has_reduced_vocabulary(const model_config *config)
{
    return config->checkpoint.vocab_size < config->draft.settings.target_vocab_size;
}

/* The small tables that are made on the host. */
typedef struct {
    int32_t *mask_token, *draft_ids;
    float *mask_embedding;
    sample_request *candidate_requests;
    size_t n_bytes;
} draft_constants;

/* With null memory it only counts their bytes. */
static draft_constants constants_at(void *memory, const model_config *config)
{
    bump_allocator allocator = {.base = memory};
    draft_constants c = {0};
    c.mask_token = bump_alloc(&allocator, 1, sizeof *c.mask_token);
    c.mask_embedding = bump_alloc(&allocator, config->checkpoint.hidden_size, sizeof *c.mask_embedding);
    c.candidate_requests = bump_alloc(&allocator, N_CANDIDATE_REQUESTS, sizeof *c.candidate_requests);
    if (has_reduced_vocabulary(config))
        c.draft_ids = bump_alloc(&allocator, config->draft.settings.target_vocab_size, sizeof *c.draft_ids);
    c.n_bytes = allocator.n_bytes;
    return c;
}

/* ---- Describing ---- */

static const stored_tensor *find_vocabulary_map(const checkpoint *files)
{
    ptrdiff_t index = checkpoint_find(files, DRAFT_TO_TARGET_TENSOR);
    return index < 0 ? NULL : files->tensors[index];
}

static bool check_vocabulary_map(const model_config *config, const checkpoint *files, error *err)
{
    if (!has_reduced_vocabulary(config))
        return true;
    const stored_tensor *map = find_vocabulary_map(files);
    if (!map)
        return fail(err, "missing tensor " DRAFT_TO_TARGET_TENSOR ", which a reduced draft vocabulary needs");
    return matcher_check_type(map, map->type == STORED_I64, "I64", err) &&
           matcher_check_shape(map, (tensor_shape){1, {config->checkpoint.vocab_size}}, err);
}

static bool read_mask_embedding(draft_model *draft, const char *folder, int32_t width, error *err)
{
    buffer path = {0};
    buffer_printf(&path, "%s/" MASK_EMBEDDING_FILE, folder);
    bool ok = true;
    /* A link whose file is gone must be an error too, since the drafts would only get worse. */
    if (faccessat(AT_FDCWD, path.data, F_OK, AT_SYMLINK_NOFOLLOW) == 0) {
        draft->mask_values = xcalloc((size_t)width, sizeof *draft->mask_values);
        draft->mask_embedding = (matrix){.format = FORMAT_F32, .n_out = 1, .n_in = width};
        ok = torch_vector_read(path.data, draft->mask_values, width, err);
    }
    buffer_free(&path);
    return ok;
}

static void log_description(const draft_model *draft, const model_config *target)
{
    const draft_settings *s = &target->draft.settings;
    log_info("the draft model is %s with %d layers: it reads %d hidden states, and drafts up to %d tokens "
             "from a block of %d%s",
             draft_variant_name(s->variant), target->draft.decoder.n_layers, s->n_taps,
             target->options.max_drafts, draft_block_size(s, target->options.max_drafts),
             draft->mask_values ? ", with " MASK_EMBEDDING_FILE : "");
}

static bool describe(draft_model *draft, model_config *target, const char *folder, dtype activations,
                     error *err)
{
    model_config config = config_of_draft_model(target);
    draft->weights = weights_describe(&config, folder, activations, err);
    if (!draft->weights)
        return false;
    const checkpoint *files = weights_checkpoint(draft->weights);
    draft->has_lm_head = draft_has_lm_head(&config, files);
    draft->device_bytes = draft->weights->device_bytes + constants_at(NULL, &config).n_bytes;

    memcpy(target->parallel.is_draft_split, weights_config(draft->weights)->parallel.is_split,
           sizeof target->parallel.is_draft_split);
    return !folder || (check_vocabulary_map(&config, files, err) &&
                       read_mask_embedding(draft, folder, config.checkpoint.hidden_size, err));
}

draft_model *draft_model_describe(model_config *target, bool is_dummy, dtype activations, error *err)
{
    draft_model *draft = xcalloc(1, sizeof *draft);
    if (!describe(draft, target, is_dummy ? NULL : target->options.draft_model, activations, err)) {
        error_prefix(err, "the draft model");
        draft_model_free(draft);
        return NULL;
    }
    log_description(draft, target);
    return draft;
}

/* ---- Loading ---- */

/* Draft id i is the target's id i + d2t[i]. Dummy weights take the target's first ids. */
static bool invert_vocabulary_map(int32_t *draft_ids, const model_config *config, const checkpoint *files,
                                  error *err)
{
    int32_t n_ids = config->checkpoint.vocab_size, vocab_size = config->draft.settings.target_vocab_size;
    int64_t *offsets = xcalloc((size_t)n_ids, sizeof *offsets);
    bool ok =
        !files || stored_read(find_vocabulary_map(files), 0, (size_t)n_ids * sizeof *offsets, offsets, err);
    for (int32_t token = 0; token < vocab_size; token++)
        draft_ids[token] = NO_DRAFT_ID;
    for (int32_t id = 0; ok && id < n_ids; id++) {
        if (offsets[id] < -id || offsets[id] >= vocab_size - id)
            ok = fail(err,
                      DRAFT_TO_TARGET_TENSOR "[%d] is %" PRId64
                                             ", which leads outside the target's vocabulary",
                      id, offsets[id]);
        else
            draft_ids[id + offsets[id]] = id;
    }
    free(offsets);
    return ok;
}

static bool write_constants(const draft_constants *c, const draft_model *draft, error *err)
{
    const model_config *config = weights_config(draft->weights);
    const draft_settings *s = &config->draft.settings;
    *c->mask_token = draft->mask_values ? 0 : s->mask_token;
    if (draft->mask_values)
        memcpy(c->mask_embedding, draft->mask_values, (size_t)config->checkpoint.hidden_size * sizeof(float));
    for (int32_t i = 0; i < N_CANDIDATE_REQUESTS; i++)
        c->candidate_requests[i] =
            (sample_request){.slot = NO_SLOT, .token = SAMPLE_TOKEN, .n_top = s->n_candidates, .top_p = 1};
    return !has_reduced_vocabulary(config) ||
           invert_vocabulary_map(c->draft_ids, config, weights_checkpoint(draft->weights), err);
}

static bool load_constants(draft_model *draft, error *err)
{
    const model_config *config = weights_config(draft->weights);
    size_t n_bytes = constants_at(NULL, config).n_bytes;
    draft->memory = device_alloc(draft->dev, n_bytes, err);
    if (!draft->memory)
        return false;
    const draft_constants on_device = constants_at(draft->memory, config);
    draft->mask_token = on_device.mask_token;
    draft->mask_embedding.data = on_device.mask_embedding;
    draft->draft_ids = on_device.draft_ids;
    draft->candidate_requests = on_device.candidate_requests;

    void *block = xcalloc(n_bytes, 1);
    INVARIANT(block != NULL);
    const draft_constants on_host = constants_at(block, config);
    bool ok = write_constants(&on_host, draft, err);
    if (ok)
        device_upload(draft->dev, draft->memory, block, n_bytes);
    free(block);
    return ok;
}

bool draft_model_load(draft_model *draft, dispatcher *ops, error *err)
{
    draft->dev = dispatcher_device(ops);
    return (load_constants(draft, err) && weights_load(draft->weights, ops, err)) ||
           error_prefix(err, "the draft model");
}

void draft_model_free(draft_model *draft)
{
    if (!draft)
        return;
    if (draft->dev)
        device_free(draft->dev, draft->memory);
    weights_free(draft->weights);
    free(draft->mask_values);
    free(draft);
}
