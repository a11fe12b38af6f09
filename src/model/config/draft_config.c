/* A draft model's config.json comes in two formats. The `speculators` library keeps the method's settings at
 * the top, and the decoder's in transformer_layer_config. The authors' format has the decoder's at the top,
 * and the method's beside them or in dflash_config. A missing field takes the default that vLLM gives it. */
#include "model/config/draft_config.h"

#include "model/architectures/dense_common.h"
#include "model/config/quantization_config.h"
#include "ops/ops.h"
#include "weights/checkpoint.h"

static const model_architecture ARCH_DRAFT_MODEL = {
    .name = "the draft model", .tensor_prefix = "", .is_draft_model = true};

typedef struct {
    const json_object *root, *decoder;
    const json_object *nested; /* dflash_config, or null */
    bool is_speculators;
} draft_json;

/* The object in which to look for one of the method's settings. */
static const json_object *holder_of(const draft_json *j, const char *key)
{
    return json_field(j->nested, key) ? j->nested : j->root;
}

static bool get_setting(const draft_json *j, const char *key, int32_t min, int32_t max, int32_t *out,
                        error *err)
{
    return json_get_int32(holder_of(j, key), key, min, max, out, err);
}

static bool require_setting(const draft_json *j, const char *key, int32_t min, int32_t max, int32_t *out,
                            error *err)
{
    return json_require(holder_of(j, key), key, err) && get_setting(j, key, min, max, out, err);
}

/* ---- The variant ---- */

const char *draft_variant_name(draft_variant variant)
{
    static const char *const names[] = {
        [DRAFT_DFLASH] = "DFlash", [DRAFT_DFLASH2] = "DFlash2", [DRAFT_DSPARK] = "DSpark"};
    return names[variant];
}

static bool read_variant(draft_settings *s, const draft_json *j, error *err)
{
    static const struct {
        const char *speculators_type, *architecture;
    } names[] = {
        [DRAFT_DFLASH] = {"dflash", "DFlashDraftModel"},
        [DRAFT_DFLASH2] = {"dflash2", "DFlash2DraftModel"},
        [DRAFT_DSPARK] = {"dspark", "Qwen3DSparkModel"},
    };
    json_object *architectures = NULL;
    if (!json_get_array(j->root, "architectures", &architectures, err))
        return false;
    const json_object *name = json_field(j->root, "speculators_model_type");
    if (!name && json_count(architectures) > 0)
        name = json_object_array_get_idx(architectures, 0);
    for (s->variant = 0; s->variant < COUNT_OF(names); s->variant++)
        if (json_is_text(name, j->is_speculators ? names[s->variant].speculators_type
                                                 : names[s->variant].architecture))
            return true;
    if (j->is_speculators)
        return fail(err,
                    "speculators_model_type is \"%.200s\", but glim runs only dflash, dflash2 and dspark",
                    json_span(name).data);
    return fail(err,
                "the architecture is \"%.200s\", but the draft models that glim runs are DFlashDraftModel, "
                "DFlash2DraftModel and Qwen3DSparkModel",
                json_span(name).data);
}

/* These settings belong to draft models of other targets. */
static bool refuse_unimplemented(const draft_json *j, error *err)
{
    static const struct {
        const char *key, *supported;
    } choices[] = {
        {"use_aux_hidden_state", "true"},    {"is_neox_style", "true"},
        {"attention_sink_bias", "false"},    {"add_swa_attention_sink_bias", "false"},
        {"markov_head_type", "\"vanilla\""},
    };
    static const struct {
        const char *key;
        float neutral;
    } factors[] = {
        {"logit_scale", 1},           {"output_multiplier", 1},       {"input_embedding_scale", 1},
        {"attention_value_scale", 1}, {"final_logit_softcapping", 0},
    };
    for (size_t i = 0; i < COUNT_OF(choices); i++)
        if (!config_expect(holder_of(j, choices[i].key), choices[i].key, choices[i].supported, err) ||
            !config_expect(j->decoder, choices[i].key, choices[i].supported, err))
            return false;
    for (size_t i = 0; i < COUNT_OF(factors); i++) {
        float value = factors[i].neutral;
        if (!config_get_float(holder_of(j, factors[i].key), factors[i].key, value, value, &value, err))
            return false;
    }
    return true;
}

/* ---- The decoder ---- */

static bool read_decoder(checkpoint_config *c, const draft_json *j, error *err)
{
    static const char *const required[] = {"vocab_size", "hidden_size", "intermediate_size",
                                           "num_hidden_layers", "num_attention_heads"};
    for (size_t i = 0; i < COUNT_OF(required); i++)
        if (!json_require(j->decoder, required[i], err))
            return false;
    c->architecture = &ARCH_DRAFT_MODEL;
    c->gqa.has_norms = true;
    c->gqa.head_dim = json_is_text(json_field(j->decoder, "model_type"), "qwen3") ? 128 : 0;
    return dense_decoder_read_sizes(c, j->decoder, err) &&
           quantization_config_read(&c->formats, j->root, err) &&
           (c->n_layers <= MAX_DRAFTER_LAYERS ||
            fail(err, "num_hidden_layers is %d, but a draft model may have at most %d", c->n_layers,
                 MAX_DRAFTER_LAYERS));
}

/* Which layers are sliding_attention. use_swa stands for all, unless layer_types names some. */
static bool read_sliding_layers(bool *is_sliding, int32_t n_layers, const draft_json *j, error *err)
{
    json_object *types = NULL;
    if (!json_get_array(j->decoder, "layer_types", &types, err))
        return false;
    if (types && json_count(types) != (size_t)n_layers)
        return fail(err, "layer_types has %zu entries, but num_hidden_layers is %d", json_count(types),
                    n_layers);
    for (size_t i = 0; i < json_count(types); i++) {
        const json_object *type = json_object_array_get_idx(types, i);
        is_sliding[i] = json_is_text(type, "sliding_attention");
        if (!is_sliding[i] && !json_is_text(type, "full_attention"))
            return fail(
                err,
                "layer_types[%zu] is \"%.200s\", but must be \"full_attention\" or \"sliding_attention\"", i,
                json_span(type).data);
    }
    return true;
}

/* By default a sliding layer is causal within the block, and a full one is not. */
static bool read_causality(config_flag *is_causal, bool is_sliding, draft_variant variant,
                           const draft_json *j, error *err)
{
    *is_causal = is_sliding;
    if (!j->is_speculators)
        return config_get_flag(j->nested, "causal", is_causal, err) &&
               config_get_flag(j->root, "is_causal", is_causal, err);
    bool is_bidirectional = variant != DRAFT_DSPARK;
    if (!json_get_bool(j->root, "sliding_window_non_causal", &is_bidirectional, err))
        return false;
    *is_causal = is_sliding && !is_bidirectional;
    return true;
}

static bool read_attention(draft_settings *s, int32_t n_layers, const draft_json *j, error *err)
{
    bool is_sliding[MAX_DRAFTER_LAYERS] = {false}, all_slide = false;
    int32_t window = 0;
    if (!read_sliding_layers(is_sliding, n_layers, j, err) ||
        !json_get_bool(j->nested, "use_swa", &all_slide, err) ||
        !json_get_int32(j->decoder, "sliding_window", 0, INT32_MAX, &window, err) ||
        !json_get_int32(j->nested, "swa_window_size", 1, INT32_MAX, &window, err))
        return false;
    for (int32_t i = 0; i < n_layers; i++)
        all_slide &= !is_sliding[i];
    for (int32_t i = 0; i < n_layers; i++) {
        if ((is_sliding[i] || all_slide) && window == 0)
            return fail(err, "layer %d has sliding attention, but there is no sliding_window", i);
        s->layers[i].window = is_sliding[i] || all_slide ? window : 0;
        if (!read_causality(&s->layers[i].is_causal, is_sliding[i], s->variant, j, err))
            return false;
    }
    return true;
}

/* ---- The method ---- */

/* The authors' format numbers a hidden state by the layer that it leaves, and not by the one that it enters.
 */
static bool read_taps(draft_settings *s, const draft_json *j, error *err)
{
    const char *key = j->is_speculators ? "aux_hidden_state_layer_ids" : "target_layer_ids";
    int32_t shift = !j->is_speculators;
    json_object *ids = NULL;
    if (!json_require(holder_of(j, key), key, err) || !json_get_array(holder_of(j, key), key, &ids, err))
        return false;
    if (json_count(ids) == 0 || json_count(ids) > MAX_TAPS)
        return fail(err, "%s has %zu entries, but must have from 1 to %d", key, json_count(ids), MAX_TAPS);
    s->n_taps = (int32_t)json_count(ids);
    for (int32_t i = 0; i < s->n_taps; i++) {
        int64_t id = 0;
        if (!json_to_int(json_object_array_get_idx(ids, (size_t)i), key, -shift, MAX_LAYERS, &id, err))
            return false;
        s->taps[i] = (int32_t)id + shift;
        if (i > 0 && s->taps[i] <= s->taps[i - 1])
            return fail(err, "%s must be in rising order, without repeats", key);
    }
    return true;
}

static bool read_block(draft_settings *s, const draft_json *j, error *err)
{
    s->samples_from_anchor = s->variant == DRAFT_DSPARK && !j->is_speculators;
    return config_get_flag(holder_of(j, "sample_from_anchor"), "sample_from_anchor", &s->samples_from_anchor,
                           err) &&
           get_setting(j, "block_size", s->samples_from_anchor ? 1 : 2, MAX_BLOCK_SIZE, &s->block_size,
                       err) &&
           require_setting(j, "mask_token_id", 0, s->target_vocab_size - 1, &s->mask_token, err);
}

/* The selector's candidates are the alternatives that `sample` can list. */
static bool read_dflash2(draft_settings *s, const checkpoint_config *c, const draft_json *j, error *err)
{
    if (!require_setting(j, "conv_kernel_size", 1, MAX_SMALL, &s->conv_kernel_size, err) ||
        !require_setting(j, "conv_group_size", 1, c->hidden_size, &s->conv_group_width, err) ||
        !require_setting(j, "selector_rank", 1, MAX_WIDTH, &s->rank, err) ||
        !require_setting(j, "selector_top_k", 1, MIN(MAX_TOP_LOGPROBS, c->vocab_size), &s->n_candidates, err))
        return false;
    if (c->hidden_size % s->conv_group_width != 0)
        return fail(err, "conv_group_size is %d, but must divide hidden_size, which is %d",
                    s->conv_group_width, c->hidden_size);
    return c->vocab_size == s->target_vocab_size ||
           fail(err, "draft_vocab_size is %d, but DFlash2 needs the whole vocabulary of %d", c->vocab_size,
                s->target_vocab_size);
}

static bool read_method(draft_config *d, const draft_json *j, error *err)
{
    draft_settings *s = &d->settings;
    s->target_vocab_size = d->decoder.vocab_size;
    return read_taps(s, j, err) && read_block(s, j, err) &&
           get_setting(j, "draft_vocab_size", 1, s->target_vocab_size, &d->decoder.vocab_size, err) &&
           (s->variant != DRAFT_DFLASH2 || read_dflash2(s, &d->decoder, j, err)) &&
           (s->variant != DRAFT_DSPARK || require_setting(j, "markov_rank", 0, MAX_WIDTH, &s->rank, err));
}

/* ---- The target ---- */

#define OTHER_TARGET "it was made for another target: "

static bool check_same(const char *key, int32_t stated, const char *what, int32_t actual, error *err)
{
    return stated == actual ||
           fail(err, OTHER_TARGET "its %s is %d, but the target's %s is %d", key, stated, what, actual);
}

static bool check_stated(const draft_json *j, const char *key, const char *what, int32_t actual, error *err)
{
    int32_t stated = actual;
    return get_setting(j, key, 0, INT32_MAX, &stated, err) && check_same(key, stated, what, actual, err);
}

/* A family's classes differ only after "For", as in Glm5NextForCausalLM and Glm5NextForConditionalGeneration.
 */
static bool check_family(const draft_json *j, const char *target, error *err)
{
    const json_object *verifier = json_field(json_field(j->root, "speculators_config"), "verifier");
    const json_object *names = json_field(verifier, "architectures");
    if (json_count(names) == 0)
        return true;
    const char *stated = json_span(json_object_array_get_idx(names, 0)).data;
    size_t length = (size_t)(strstr(target, "For") - target) + strlen("For");
    return strncmp(stated, target, length) == 0 ||
           fail(err, OTHER_TARGET "its verifier is a %.200s, but the target is a %s", stated, target);
}

static bool check_target(const draft_config *d, const draft_json *j, const checkpoint_config *target,
                         error *err)
{
    const draft_settings *s = &d->settings;
    /* Some trainers write the number of taps as num_target_layers. */
    int32_t n_layers = s->n_taps;
    if (!check_family(j, target->architecture->name, err) ||
        !check_same("hidden_size", d->decoder.hidden_size, "hidden size", target->hidden_size, err) ||
        !check_stated(j, "target_hidden_size", "hidden size", target->hidden_size, err) ||
        !check_same("vocab_size", s->target_vocab_size, "vocabulary size", target->vocab_size, err) ||
        !check_stated(j, "target_num_hidden_layers", "number of layers", target->n_layers, err) ||
        !get_setting(j, "num_target_layers", 0, INT32_MAX, &n_layers, err) ||
        (n_layers != s->n_taps &&
         !check_same("num_target_layers", n_layers, "number of layers", target->n_layers, err)))
        return false;
    return s->taps[s->n_taps - 1] <= target->n_layers ||
           fail(err, OTHER_TARGET "it reads the output of layer %d, but the target's layers are 0 to %d",
                s->taps[s->n_taps - 1] - 1, target->n_layers - 1);
}

static bool read_draft(draft_config *d, const json_object *root, const checkpoint_config *target, error *err)
{
    json_object *nested = NULL, *decoder = NULL;
    if (!json_get_object(root, "dflash_config", &nested, err) ||
        !json_get_object(root, "transformer_layer_config", &decoder, err))
        return false;
    const draft_json j = {
        .root = root,
        .decoder = decoder ? decoder : root,
        .nested = nested,
        .is_speculators = json_field(root, "speculators_model_type") != NULL,
    };
    return read_variant(&d->settings, &j, err) && refuse_unimplemented(&j, err) &&
           read_decoder(&d->decoder, &j, err) && read_attention(&d->settings, d->decoder.n_layers, &j, err) &&
           read_method(d, &j, err) && (!target || check_target(d, &j, target, err));
}

bool draft_config_read(draft_config *draft, const char *folder, const checkpoint_config *target, error *err)
{
    *draft = (draft_config){0};
    if (checkpoint_is_gguf(folder))
        return fail(err, "the draft model %s is a file or in GGUF, but must be a folder with safetensors",
                    folder);
    buffer path = {0};
    buffer_printf(&path, "%s/config.json", folder);
    json_object *root = json_read_file(path.data, err);
    bool ok = root && (read_draft(draft, root, target, err) || error_prefix(err, "%s", path.data));
    json_object_put(root);
    buffer_free(&path);
    return ok || error_prefix(err, "the draft model");
}

bool draft_config_parse(draft_config *draft, span json, const checkpoint_config *target, error *err)
{
    *draft = (draft_config){0};
    json_object *root = json_parse_object(json, err);
    bool ok = root && read_draft(draft, root, target, err);
    json_object_put(root);
    return ok || error_prefix(err, "the draft model");
}
