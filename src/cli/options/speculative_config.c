/* --speculative-config. */
#include "base/common.h"
#include "cli/options/objects.h"
#include "cli/options/values.h"
#include "weights/gguf/files.h"

#include <string.h>

static const char *const KEYS[] = {
    "method",
    "model",
    "revision",
    "num_speculative_tokens",
    "adaptive",
    "prompt_lookup_min",
    "prompt_lookup_max",
    "prompt_lookup_tokens",
    "rejection_sample_method",
    NULL,
};

/* These tune how vLLM runs a drafter. They can change how fast a reply comes, but not what it is. */
static const char *const IGNORED_KEYS[] = {
    "adaptive_speculative_tokens_initial",
    "adaptive_speculative_tokens_window",
    "attention_backend",
    "code_revision",
    "disable_eagle_block_drop",
    "disable_padded_drafter_batch",
    "draft_attention_backend",
    "draft_decode_context_parallel_size",
    "draft_enable_eplb",
    "draft_lm_head_quantization",
    "draft_load_config",
    "draft_sample_method",
    "draft_temperature_scale",
    "draft_tensor_parallel_size",
    "dspark_draft_topk",
    "enable_adaptive_verification",
    "enforce_eager",
    "index_share_for_mtp_iteration",
    "kv_cache_dtype",
    "max_model_len",
    "moe_backend",
    "num_speculative_tokens_per_batch_size",
    "parallel_drafting",
    "prefill_context_kv_only",
    "prefill_skip_draft_verification",
    "quantization",
    "quantization_config",
    "use_local_argmax_reduction",
    NULL,
};

/* vLLM also names the method after the family, as in deepseek_mtp. */
static bool is_mtp(const char *method)
{
    const char *last_word = strrchr(method, '_');
    return strcmp(last_word ? last_word + 1 : method, "mtp") == 0;
}

static bool read_method(const char *name, glim_draft_method *method, error *err)
{
    static const struct {
        const char *name;
        glim_draft_method method;
    } methods[] = {
        {"ngram", GLIM_DRAFT_NGRAM},
        {"ngram_gpu", GLIM_DRAFT_NGRAM},
        {"dflash", GLIM_DRAFT_DFLASH},
        {"dspark", GLIM_DRAFT_DSPARK},
    };
    for (size_t i = 0; i < COUNT_OF(methods); i++)
        if (strcmp(name, methods[i].name) == 0)
            *method = methods[i].method;
    return *method != GLIM_DRAFT_AUTO || is_mtp(name) ||
           fail(err, "the method %s is refused: there are mtp, ngram, dflash and dspark", name);
}

static bool read_mtp_model(const char *model, settings *s, error *err)
{
    if (s->engine.model && strcmp(model, s->engine.model) == 0)
        return true;
    s->engine.mtp_file = settings_own(s, xstrdup(model));
    return gguf_parse_name(model).is_gguf ||
           fail(err,
                "the model %s is refused: with the method mtp, it must be the served model or a GGUF file",
                model);
}

static bool read_source(const json_object *config, settings *s, error *err)
{
    span method = {0}, model = {0}, revision = {0};
    if (!json_get_string(config, "method", &method, err) || !json_get_string(config, "model", &model, err) ||
        !json_get_string(config, "revision", &revision, err))
        return false;
    /* vLLM takes this model in place of the method. */
    if (model.data && (strcmp(model.data, "ngram") == 0 || strcmp(model.data, "[ngram]") == 0)) {
        method = method.data ? method : span_of("ngram");
        model = (span){0};
    }
    if (!method.data && !model.data)
        return json_require(config, "method", err);
    if (method.data && !read_method(method.data, &s->engine.draft_method, err))
        return false;
    if (model.data && method.data && is_mtp(method.data))
        return read_mtp_model(model.data, s, err);
    s->engine.draft_model = model.data ? settings_own(s, xstrdup(model.data)) : NULL;
    s->draft_revision = revision.data ? settings_own(s, xstrdup(revision.data)) : NULL;
    return true;
}

bool option_read_speculative_config(json_object *config, settings *s, error *err)
{
    static const char *const numbers[] = {"num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max",
                                          NULL};
    glim_options *o = &s->engine;
    object_unquote(config, numbers);
    object_ignore_keys(config, IGNORED_KEYS, "--speculative-config");
    if (!read_source(config, s, err))
        return false;
    /* Older releases of vLLM have the names strict and probabilistic for what is now standard. */
    const json_object *sampler = json_field(config, "rejection_sample_method");
    if (!json_is_text(sampler, "strict") && !json_is_text(sampler, "probabilistic") &&
        !object_check_text(config, "rejection_sample_method", "standard", "block", err))
        return error_prefix(err, "glim accepts only the drafts that the model itself would sample");
    bool adapts = true;
    /* The other methods have defaults of their own, for which the engine takes 0. */
    o->num_speculative_tokens = o->draft_method == GLIM_DRAFT_AUTO && !o->draft_model;
    bool ok =
        object_check_keys(config, KEYS, err) &&
        json_get_int32(config, "num_speculative_tokens", 1, GLIM_MAX_DRAFTS, &o->num_speculative_tokens,
                       err) &&
        json_get_int32(config, "prompt_lookup_min", 1, GLIM_MAX_PROMPT_LOOKUP, &o->prompt_lookup_min, err) &&
        json_get_int32(config, "prompt_lookup_max", 1, GLIM_MAX_PROMPT_LOOKUP, &o->prompt_lookup_max, err) &&
        json_get_int32(config, "prompt_lookup_tokens", 1, GLIM_MAX_DRAFTS, &o->prompt_lookup_tokens, err) &&
        json_get_bool(config, "adaptive", &adapts, err);
    o->fixed_draft_length = !adapts;
    return ok;
}
