#include "server/generation.h"

#include "base/common.h"

#include <event2/http.h>
#include <stdlib.h>

enum { MAX_TEMPERATURE = 100, MAX_PENALTY = 2, MAX_REPETITION_PENALTY = 100 };

bool read_model(const job *j, fields f)
{
    const server_options *options = &j->service->options;
    span name = {0};
    if (!read_string(f, "model", &name))
        return false;
    bool is_served = name.length == 0 || span_equal(name, span_of(options->model_id));
    for (size_t i = 0; i < options->names.count; i++)
        is_served |= span_equal(name, span_of(options->names.words[i]));
    if (is_served)
        return true;
    f.why->status = HTTP_NOTFOUND;
    return fail(blame(f, "model"), "The model `%.256s` does not exist. This server has `%s`.", name.data,
                options->names.words[0]);
}

static bool read_positive(fields f, const char *key, double max, float *out)
{
    return read_float(f, key, 0, max, out) && (*out > 0 || fail(blame(f, key), "%s must be above 0", key));
}

static bool read_sampling(glim_request *r, fields f)
{
    int64_t seed = -1; /* as in vLLM, this one means none */
    if (!json_get_int(f.body, "seed", INT64_MIN, INT64_MAX, &seed, blame(f, "seed")))
        return false;
    r->has_seed = seed != -1;
    r->seed = (uint64_t)seed;
    return read_float(f, "temperature", 0, MAX_TEMPERATURE, &r->sampling.temperature) &&
           read_positive(f, "top_p", 1, &r->sampling.top_p) &&
           read_int(f, "top_k", -1, INT32_MAX, &r->sampling.top_k) &&
           read_float(f, "min_p", 0, 1, &r->min_p) &&
           read_float(f, "presence_penalty", -MAX_PENALTY, MAX_PENALTY, &r->presence_penalty) &&
           read_float(f, "frequency_penalty", -MAX_PENALTY, MAX_PENALTY, &r->frequency_penalty) &&
           read_positive(f, "repetition_penalty", MAX_REPETITION_PENALTY, &r->repetition_penalty);
}

static bool read_one_bias(job *j, const json_object *biases, const char *key, error *err)
{
    int32_t vocab_size = glim_describe(j->service->engine)->vocab_size;
    char *end;
    long id = strtol(key, &end, 10);
    if (*key < '0' || *key > '9' || *end || id >= vocab_size)
        return fail(err, "'%.64s' is not a token id from 0 to %d", key, vocab_size - 1);
    double bias = 0;
    if (!json_get_number(biases, key, -JOB_MAX_BIAS, JOB_MAX_BIAS, &bias, err))
        return false;
    job_bias_token(j, (int32_t)id, (float)bias);
    return true;
}

static bool read_logit_bias(job *j, fields f)
{
    json_object *biases = NULL;
    if (!read_object(f, "logit_bias", &biases))
        return false;
    if (!biases)
        return true;
    error *err = blame(f, "logit_bias");
    if (json_object_object_length(biases) > GLIM_MAX_LOGIT_BIAS)
        return fail(err, "logit_bias may list at most %d tokens", GLIM_MAX_LOGIT_BIAS);
    json_object_object_foreach(biases, key, value)
    {
        if (value && !read_one_bias(j, biases, key, err))
            return error_prefix(err, "logit_bias");
    }
    return true;
}

static bool read_cache_salt(glim_request *r, fields f)
{
    span salt = {0};
    if (!read_string(f, "cache_salt", &salt))
        return false;
    r->cache_salt = (glim_text){salt.data, salt.length};
    /* A client whose secret went missing would otherwise share its prefixes with everyone. */
    return !salt.data || salt.length > 0 || fail(blame(f, "cache_salt"), "cache_salt must not be empty");
}

bool read_generation(job *j, fields f)
{
    return read_model(j, f) && read_bool(f, "stream", &j->is_streamed) && read_sampling(&j->request, f) &&
           read_logit_bias(j, f) && read_cache_salt(&j->request, f) &&
           read_int(f, "min_tokens", 0, INT32_MAX, &j->request.min_tokens) &&
           read_bool(f, "ignore_eos", &j->request.ignore_eos);
}

bool read_stop_strings(job *j, fields f, const char *key)
{
    const json_object *stop = json_field(f.body, key);
    if (!stop)
        return true;
    bool is_list = json_object_is_type(stop, json_type_array);
    size_t count = is_list ? json_object_array_length(stop) : 1;
    j->names.stop = key;
    j->request.stop = j->stop = xcalloc(count, sizeof *j->stop);
    j->request.n_stop = count;
    for (size_t i = 0; i < count; i++) {
        const json_object *item = is_list ? json_object_array_get_idx(stop, i) : stop;
        if (!json_object_is_type(item, json_type_string))
            return fail(blame(f, key), "%s must be a string or an array of strings", key);
        span text = json_span(item);
        j->stop[i] = (glim_text){text.data, text.length};
    }
    return true;
}

bool read_max_tokens(job *j, fields f, const char *key, int32_t lowest)
{
    if (json_field(f.body, key))
        j->names.max_tokens = key;
    return read_int(f, key, lowest, INT32_MAX, &j->request.max_tokens);
}
