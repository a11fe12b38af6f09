/* The request fields that OpenAI's completions and chat completions share. */
#include "server/openai.h"

#include "base/common.h"
#include "server/constraint.h"
#include "server/generation.h"

static const unsupported_field unsupported[] = {
    {"bad_words", "[]"},          {"allowed_token_ids", NULL},      {"best_of", "1"},
    {"use_beam_search", "false"}, {"truncate_prompt_tokens", NULL}, {"guided_json", NULL},
    {"guided_regex", NULL},       {"guided_choice", NULL},          {"guided_grammar", NULL},
};

static bool read_stopping(job *j, fields f)
{
    json_object *ids = NULL;
    return read_stop_strings(j, f, "stop") &&
           read_bool(f, "include_stop_str_in_output", &j->request.include_stop_str_in_output) &&
           read_array(f, "stop_token_ids", &ids) &&
           (!ids || read_token_ids(f, "stop_token_ids", ids, j, &j->stop_token_ids));
}

static bool read_prompt_logprobs(job *j, fields f)
{
    if (!read_int(f, "prompt_logprobs", 0, GLIM_MAX_LOGPROBS, &j->prompt_logprobs))
        return false;
    j->request.prompt_logprobs = j->prompt_logprobs;
    return j->prompt_logprobs == GLIM_NO_LOGPROBS || !j->is_streamed ||
           fail(blame(f, "prompt_logprobs"), "prompt_logprobs cannot be streamed");
}

static bool read_presentation(job *j, fields f)
{
    json_object *options = NULL;
    error *err = &f.why->cause;
    if (!read_bool(f, "skip_special_tokens", &j->request.skip_special_tokens) ||
        !read_bool(f, "return_token_ids", &j->returns_token_ids) ||
        !read_bool(f, "return_tokens_as_token_ids", &j->names_tokens_by_id) ||
        !read_object(f, "stream_options", &options))
        return false;
    if (!j->tokenizer)
        j->returns_token_ids = j->names_tokens_by_id = true;
    return (json_get_bool(options, "include_usage", &j->ends_with_usage, err) &&
            json_get_bool(options, "continuous_usage_stats", &j->has_running_usage, err)) ||
           error_prefix(err, "stream_options");
}

bool openai_read_common(job *j, fields f)
{
    return read_generation(j, f) && refuse_unsupported(f, unsupported, COUNT_OF(unsupported)) &&
           read_int(f, "n", 1, JOB_MAX_CHOICES, &j->n_samples) && read_stopping(j, f) &&
           read_prompt_logprobs(j, f) && read_presentation(j, f) &&
           constraint_read_format(j, f, "response_format", json_field(f.body, "response_format")) &&
           constraint_read_structured_outputs(j, f);
}
