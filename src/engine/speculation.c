#include "engine/speculation.h"

#include "base/log.h"
#include "model/architectures/architecture.h"

_Static_assert((int)GLIM_MAX_DRAFTS == MAX_DRAFTS, "a step has a phase for each draft");

/* The match is vLLM's default. */
enum { DEFAULT_MATCH = 5, DEFAULT_LOOKUP_DRAFTS = 7 };

bool speculation_needs_mtp(const glim_options *options)
{
    return options->draft_method == GLIM_DRAFT_AUTO && !options->draft_model &&
           options->num_speculative_tokens > 0;
}

static bool check_range(const char *name, int32_t value, int32_t limit, error *err)
{
    return (value >= 0 && value <= limit) || fail(err, "%s must be from 0 to %d, not %d", name, limit, value);
}

static bool configure_draft_model(model_config *config, const glim_options *options, error *err)
{
    if (options->config_json
            ? !draft_config_parse(&config->draft, span_of(options->draft_model), &config->checkpoint, err)
            : !draft_config_read(&config->draft, options->draft_model, &config->checkpoint, err))
        return false;
    const draft_settings *s = &config->draft.settings;
    bool is_dspark = s->variant == DRAFT_DSPARK;
    if (options->draft_method == (is_dspark ? GLIM_DRAFT_DFLASH : GLIM_DRAFT_DSPARK))
        return fail(err, "the draft model is %s, so the method must be %s", draft_variant_name(s->variant),
                    is_dspark ? "dspark" : "dflash");

    int32_t n_trained = draft_trained_length(s), n_asked = options->num_speculative_tokens;
    if (n_trained > 0 && n_asked > n_trained)
        log_warning(
            "num_speculative_tokens is %d, but the draft model was trained for %d, so it may draft badly",
            n_asked, n_trained);
    config->options.drafter = DRAFTER_DFLASH;
    config->options.draft_model = options->draft_model;
    config->options.max_drafts = n_asked > 0 ? n_asked : MIN(n_trained, MAX_DRAFTS);
    return config->options.max_drafts > 0 ||
           fail(err, "num_speculative_tokens is needed, since the draft model's config has no block_size");
}

static bool configure_drafter(model_config *config, const glim_options *options, error *err)
{
    if (options->draft_method == GLIM_DRAFT_NGRAM)
        return !options->draft_model || fail(err, "the method ngram takes no draft model");
    if (options->draft_method != GLIM_DRAFT_AUTO && !options->draft_model)
        return fail(err, "the methods dflash and dspark need a draft model");
    if (options->draft_model)
        return configure_draft_model(config, options, err);
    config->options.max_drafts = options->num_speculative_tokens;
    config->options.mtp_file = options->mtp_file;
    return !config_has_mtp(config) || config->checkpoint.architecture->has_mtp ||
           fail(err, "the method mtp needs an MTP layer, and %s has none; the method ngram needs none",
                config->checkpoint.architecture->name);
}

static bool configure_lookup(runtime_options *out, const glim_options *options, error *err)
{
    int32_t shortest = options->prompt_lookup_min, longest = options->prompt_lookup_max;
    int32_t n_drafts = options->prompt_lookup_tokens;
    bool is_alone = options->draft_method == GLIM_DRAFT_NGRAM;
    if (n_drafts == 0 && is_alone)
        n_drafts = options->num_speculative_tokens;
    if (n_drafts == 0 && (is_alone || shortest > 0 || longest > 0))
        n_drafts = MAX(out->max_drafts, DEFAULT_LOOKUP_DRAFTS);
    if (shortest == 0)
        shortest = longest > 0 ? longest : DEFAULT_MATCH;
    if (longest == 0)
        longest = shortest;
    out->lookup = (lookup_options){.max_drafts = n_drafts, .min_match = shortest, .max_match = longest};
    return shortest <= longest ||
           fail(err, "prompt_lookup_min is %d, which is more than prompt_lookup_max, %d", shortest, longest);
}

bool speculation_configure(model_config *config, const glim_options *options, error *err)
{
    return check_range("num_speculative_tokens", options->num_speculative_tokens, GLIM_MAX_DRAFTS, err) &&
           check_range("prompt_lookup_tokens", options->prompt_lookup_tokens, GLIM_MAX_DRAFTS, err) &&
           check_range("prompt_lookup_min", options->prompt_lookup_min, GLIM_MAX_PROMPT_LOOKUP, err) &&
           check_range("prompt_lookup_max", options->prompt_lookup_max, GLIM_MAX_PROMPT_LOOKUP, err) &&
           configure_drafter(config, options, err) && configure_lookup(&config->options, options, err);
}
