/* The request fields that OpenAI's completions and chat completions share. */
#include "server/api/openai.h"

#include "base/common.h"
#include "server/api/generation_fields.h"
#include "server/request/constraint.h"

static const unsupported_field unsupported[] = {
    {"best_of", "1"},         {"use_beam_search", "false"}, {"return_weight_versions", "false"},
    {"guided_json", NULL},    {"guided_regex", NULL},       {"guided_choice", NULL},
    {"guided_grammar", NULL},
};

bool openai_read_stopping(generation_request *gen, fields f)
{
    json_object *ids = NULL;
    return field_read_bool(f, "skip_special_tokens", &gen->request.skip_special_tokens) &&
           generation_read_stop_strings(gen, f, "stop") &&
           field_read_bool(f, "include_stop_str_in_output", &gen->request.include_stop_str_in_output) &&
           field_read_array(f, "stop_token_ids", &ids) &&
           (!ids || field_read_token_ids(f, "stop_token_ids", ids, gen, &gen->stop_token_ids));
}

bool openai_read_logprob_token_ids(generation_request *gen, fields f)
{
    static const char key[] = "logprob_token_ids";
    json_object *ids = NULL;
    if (!field_read_array(f, key, &ids) ||
        (ids && !field_read_token_ids(f, key, ids, gen, &gen->logprob_token_ids)))
        return false;
    if (json_count(ids) == 0)
        return true;
    if (gen->request.logprobs == GLIM_NO_LOGPROBS || gen->request.max_tokens == 0)
        return fail(set_error_param(f, key), "%s needs logprobs to be set, and at least one output token",
                    key);
    if (json_count(ids) > (size_t)gen->service->options.max_logprobs)
        return fail(set_error_param(f, key), "%s may list %d tokens, not %zu", key,
                    gen->service->options.max_logprobs, json_count(ids));
    gen->request.logprob_token_ids = gen->logprob_token_ids.ids;
    gen->request.n_logprob_token_ids = gen->logprob_token_ids.count;
    gen->request.logprobs = (int32_t)gen->logprob_token_ids.count;
    return true;
}

static bool read_prompt_logprobs(generation_request *gen, fields f)
{
    if (!field_read_int(f, "prompt_logprobs", 0, gen->service->options.max_logprobs, &gen->prompt_logprobs))
        return false;
    gen->request.prompt_logprobs = gen->prompt_logprobs;
    return gen->prompt_logprobs == GLIM_NO_LOGPROBS || !gen->is_streamed ||
           fail(set_error_param(f, "prompt_logprobs"), "prompt_logprobs cannot be streamed");
}

static bool read_presentation(generation_request *gen, fields f)
{
    json_object *options = NULL;
    error *err = &f.why->cause;
    gen->names_tokens_by_id = gen->service->options.return_tokens_as_token_ids;
    if (!field_read_bool(f, "return_token_ids", &gen->returns_token_ids) ||
        !field_read_bool(f, "return_tokens_as_token_ids", &gen->names_tokens_by_id) ||
        !field_read_object(f, "stream_options", &options))
        return false;
    if (!gen->tokenizer)
        gen->returns_token_ids = gen->names_tokens_by_id = true;
    if (!json_get_bool(options, "include_usage", &gen->ends_with_usage, err) ||
        !json_get_bool(options, "continuous_usage_stats", &gen->has_running_usage, err))
        return error_prefix(err, "stream_options");
    if (gen->service->options.enable_force_include_usage)
        gen->ends_with_usage = gen->has_running_usage = true;
    return true;
}

bool openai_read_common(generation_request *gen, fields f)
{
    return generation_read_common(gen, f) &&
           fields_reject_unsupported(f, unsupported, COUNT_OF(unsupported)) &&
           field_read_int(f, "n", 1, REQUEST_MAX_CHOICES, &gen->n_samples) && openai_read_stopping(gen, f) &&
           read_prompt_logprobs(gen, f) && read_presentation(gen, f) &&
           constraint_read_format(gen, f, "response_format", json_field(f.body, "response_format")) &&
           constraint_read_structured_outputs(gen, f);
}
