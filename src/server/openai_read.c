/* The request fields that OpenAI's completions and chat completions share. */
#include "server/openai.h"

#include "base/common.h"

#include <event2/http.h>

enum { MAX_TEMPERATURE = 100 };

static const unsupported_field unsupported[] = {
    {"min_p", "0"},
    {"presence_penalty", "0"},
    {"frequency_penalty", "0"},
    {"repetition_penalty", "1"},
    {"logit_bias", "{}"},
    {"bad_words", "[]"},
    {"allowed_token_ids", NULL},
    {"min_tokens", "0"},
    {"best_of", "1"},
    {"use_beam_search", "false"},
    {"include_stop_str_in_output", "false"},
    {"truncate_prompt_tokens", NULL},
    {"prompt_logprobs", NULL},
    {"response_format", "{\"type\":\"text\"}"},
    {"structured_outputs", NULL},
    {"guided_json", NULL},
    {"guided_regex", NULL},
    {"guided_choice", NULL},
    {"guided_grammar", NULL},
    {"kv_transfer_params", NULL},
};

static bool read_model(const service *s, fields f)
{
    span name = {0};
    if (!read_string(f, "model", &name))
        return false;
    bool is_served = name.length == 0 || span_equal(name, span_of(s->root));
    for (size_t i = 0; i < s->n_names; i++)
        is_served |= span_equal(name, span_of(s->names[i]));
    if (is_served)
        return true;
    f.why->status = HTTP_NOTFOUND;
    return fail(blame(f, "model"), "The model `%.256s` does not exist. This server has `%s`.", name.data,
                s->names[0]);
}

static bool read_sampling(job *j, fields f)
{
    glim_request *r = &j->request;
    int64_t seed = -1; /* as in vLLM, this one means none */
    if (!read_float(f, "temperature", 0, MAX_TEMPERATURE, &r->sampling.temperature) ||
        !read_float(f, "top_p", 0, 1, &r->sampling.top_p) ||
        !read_int(f, "top_k", -1, INT32_MAX, &r->sampling.top_k) ||
        !read_int(f, "n", 1, JOB_MAX_CHOICES, &j->n_samples) ||
        !json_get_int(f.body, "seed", INT64_MIN, INT64_MAX, &seed, blame(f, "seed")))
        return false;
    r->has_seed = seed != -1;
    r->seed = (uint64_t)seed;
    return r->sampling.top_p > 0 || fail(blame(f, "top_p"), "top_p must be above 0");
}

static bool read_stop_strings(job *j, fields f)
{
    const json_object *stop = json_field(f.body, "stop");
    if (!stop)
        return true;
    bool is_list = json_object_is_type(stop, json_type_array);
    size_t count = is_list ? json_object_array_length(stop) : 1;
    j->request.stop = j->stop = xcalloc(count, sizeof *j->stop);
    j->request.n_stop = count;
    for (size_t i = 0; i < count; i++) {
        const json_object *item = is_list ? json_object_array_get_idx(stop, i) : stop;
        if (!json_object_is_type(item, json_type_string))
            return fail(blame(f, "stop"), "stop must be a string or an array of strings");
        span text = json_span(item);
        j->stop[i] = (glim_text){text.data, text.length};
    }
    return true;
}

static bool read_stop_token_ids(job *j, fields f)
{
    json_object *ids = NULL;
    if (!read_array(f, "stop_token_ids", &ids) ||
        (ids && !read_token_ids(f, "stop_token_ids", ids, j, &j->stop_token_ids)))
        return false;
    j->request.stop_token_ids = j->stop_token_ids.ids;
    j->request.n_stop_token_ids = j->stop_token_ids.count;
    return true;
}

static bool read_stopping(job *j, fields f)
{
    return read_int(f, "max_tokens", 0, INT32_MAX, &j->request.max_tokens) &&
           read_bool(f, "ignore_eos", &j->request.ignore_eos) && read_stop_strings(j, f) &&
           read_stop_token_ids(j, f);
}

static bool read_presentation(job *j, fields f)
{
    json_object *options = NULL;
    error *err = &f.why->cause;
    if (!read_bool(f, "skip_special_tokens", &j->request.skip_special_tokens) ||
        !read_bool(f, "return_token_ids", &j->returns_token_ids) ||
        !read_bool(f, "return_tokens_as_token_ids", &j->names_tokens_by_id) ||
        !read_bool(f, "stream", &j->is_streamed) || !read_object(f, "stream_options", &options))
        return false;
    if (!j->tokenizer)
        j->returns_token_ids = j->names_tokens_by_id = true;
    return (json_get_bool(options, "include_usage", &j->ends_with_usage, err) &&
            json_get_bool(options, "continuous_usage_stats", &j->has_running_usage, err)) ||
           error_prefix(err, "stream_options");
}

bool openai_read_common(job *j, fields f)
{
    return read_model(j->service, f) && refuse_unsupported(f, unsupported, COUNT_OF(unsupported)) &&
           read_sampling(j, f) && read_stopping(j, f) && read_presentation(j, f);
}
