#include "server/api/generation_fields.h"

#include "base/common.h"

#include <event2/http.h>
#include <float.h>
#include <stdlib.h>

bool generation_read_model(const generation_request *gen, fields f)
{
    span name = {0};
    if (!field_read_string(f, "model", &name))
        return false;
    if (name.length == 0 || service_check_name(gen->service, name, set_error_param(f, "model")))
        return true;
    f.why->status = HTTP_NOTFOUND;
    return false;
}

/* Only the types are checked here. The ranges are the engine's, which glim_validate() applies. */
static bool read_sampling(glim_request *r, fields f)
{
    int64_t seed = -1; /* as in vLLM, -1 means no seed */
    if (!json_get_int(f.body, "seed", INT64_MIN, INT64_MAX, &seed, set_error_param(f, "seed")))
        return false;
    r->has_seed = seed != -1;
    r->seed = (uint64_t)seed;
    return field_read_int(f, "priority", INT32_MIN, INT32_MAX, &r->priority) &&
           field_read_float(f, "temperature", &r->sampling.temperature) &&
           field_read_float(f, "top_p", &r->sampling.top_p) &&
           field_read_int(f, "top_k", INT32_MIN, INT32_MAX, &r->sampling.top_k) &&
           field_read_float(f, "min_p", &r->min_p) &&
           field_read_float(f, "presence_penalty", &r->presence_penalty) &&
           field_read_float(f, "frequency_penalty", &r->frequency_penalty) &&
           field_read_float(f, "repetition_penalty", &r->repetition_penalty);
}

static bool read_one_bias(generation_request *gen, const json_object *biases, const char *key, error *err)
{
    int32_t vocab_size = glim_describe(gen->service->engine)->vocab_size;
    char *end;
    long id = strtol(key, &end, 10);
    if (*key < '0' || *key > '9' || *end || id >= vocab_size)
        return fail(err, "'%.64s' is not a token id from 0 to %d", key, vocab_size - 1);
    double bias = 0;
    if (!json_get_number(biases, key, -FLT_MAX, FLT_MAX, &bias, err))
        return false;
    generation_bias_token(gen, (int32_t)id, (float)bias);
    return true;
}

static bool read_logit_bias(generation_request *gen, fields f)
{
    json_object *biases = NULL;
    if (!field_read_object(f, "logit_bias", &biases))
        return false;
    if (!biases)
        return true;
    error *err = set_error_param(f, "logit_bias");
    if (json_object_object_length(biases) > GLIM_MAX_LOGIT_BIAS)
        return fail(err, "logit_bias may list at most %d tokens", GLIM_MAX_LOGIT_BIAS);
    json_object_object_foreach(biases, key, value)
    {
        if (value && !read_one_bias(gen, biases, key, err))
            return error_prefix(err, "logit_bias");
    }
    return true;
}

static bool read_cache_salt(glim_request *r, fields f)
{
    span salt = {0};
    if (!field_read_string(f, "cache_salt", &salt))
        return false;
    r->cache_salt = (glim_text){salt.data, salt.length};
    /* A client whose secret went missing would otherwise share its prefixes with everyone. */
    return !salt.data || salt.length > 0 ||
           fail(set_error_param(f, "cache_salt"), "cache_salt must not be empty");
}

/* Every choice goes through the list, so it must not be longer than the vocabulary. */
static void remove_repeats(token_list *list, int32_t vocab_size)
{
    bool *is_listed = xcalloc((size_t)vocab_size, sizeof *is_listed);
    size_t count = 0;
    for (size_t i = 0; i < list->count; i++) {
        int32_t id = list->ids[i];
        if (!is_listed[id])
            list->ids[count++] = id;
        is_listed[id] = true;
    }
    list->count = count;
    free(is_listed);
}

static bool read_allowed_token_ids(generation_request *gen, fields f)
{
    static const char key[] = "allowed_token_ids";
    json_object *ids = NULL;
    if (!field_read_array(f, key, &ids) ||
        (ids && !field_read_token_ids(f, key, ids, gen, &gen->allowed_token_ids)))
        return false;
    if (ids)
        remove_repeats(&gen->allowed_token_ids, glim_describe(gen->service->engine)->vocab_size);
    gen->request.allowed_token_ids = gen->allowed_token_ids.ids;
    gen->request.n_allowed_token_ids = gen->allowed_token_ids.count;
    return !ids || json_count(ids) > 0 || fail(set_error_param(f, key), "%s must not be empty", key);
}

static bool read_repetition_detection(glim_repetition_detection *limits, fields f)
{
    json_object *asked = NULL;
    error *err = &f.why->cause;
    if (!field_read_object(f, "repetition_detection", &asked))
        return false;
    return (json_get_int32(asked, "min_pattern_size", INT32_MIN, INT32_MAX, &limits->min_pattern_size, err) &&
            json_get_int32(asked, "max_pattern_size", INT32_MIN, INT32_MAX, &limits->max_pattern_size, err) &&
            json_get_int32(asked, "min_count", INT32_MIN, INT32_MAX, &limits->min_count, err)) ||
           error_prefix(err, "repetition_detection");
}

bool generation_read_common(generation_request *gen, fields f)
{
    static const unsupported_field unsupported[] = {
        {"bad_words", "[]"},          {"watermarking", "false"}, {"vllm_xargs", "{}"},
        {"ec_transfer_params", "{}"}, {"moderation", NULL},
    };
    return generation_read_model(gen, f) &&
           fields_reject_unsupported(f, unsupported, COUNT_OF(unsupported)) &&
           read_allowed_token_ids(gen, f) &&
           read_repetition_detection(&gen->request.repetition_detection, f) &&
           field_read_int(f, "thinking_token_budget", GLIM_NO_BUDGET, INT32_MAX,
                          &gen->request.thinking_token_budget) &&
           field_read_bool(f, "stream", &gen->is_streamed) && read_sampling(&gen->request, f) &&
           read_logit_bias(gen, f) && read_cache_salt(&gen->request, f) &&
           field_read_int(f, "min_tokens", 0, INT32_MAX, &gen->request.min_tokens) &&
           field_read_bool(f, "ignore_eos", &gen->request.ignore_eos);
}

bool generation_read_stop_strings(generation_request *gen, fields f, const char *key)
{
    const json_object *stop = json_field(f.body, key);
    if (!stop)
        return true;
    bool is_list = json_object_is_type(stop, json_type_array);
    size_t count = is_list ? json_object_array_length(stop) : 1;
    gen->names.stop = key;
    gen->request.stop = gen->stop = xcalloc(count, sizeof *gen->stop);
    gen->request.n_stop = count;
    for (size_t i = 0; i < count; i++) {
        const json_object *item = is_list ? json_object_array_get_idx(stop, i) : stop;
        if (!json_object_is_type(item, json_type_string))
            return fail(set_error_param(f, key), "%s must be a string or an array of strings", key);
        span text = json_span(item);
        gen->stop[i] = (glim_text){text.data, text.length};
    }
    return true;
}

bool generation_read_max_tokens(generation_request *gen, fields f, const char *key, int32_t lowest)
{
    if (json_field(f.body, key))
        gen->names.max_tokens = key;
    return field_read_int(f, key, lowest, INT32_MAX, &gen->request.max_tokens);
}
