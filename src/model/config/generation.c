#include "model/config/generation.h"

#include "model/config/fields.h"

#include <errno.h>
#include <float.h>
#include <string.h>
#include <unistd.h>

bool generation_read_eos_ids(checkpoint_config *c, const json_object *object, error *err)
{
    const char *key = "eos_token_id";
    const json_object *ids = json_field(object, key);
    if (!ids)
        return true;
    bool is_list = json_object_is_type(ids, json_type_array);
    size_t count = is_list ? json_object_array_length(ids) : 1;
    if (count > MAX_EOS_IDS)
        return fail(err, "%s has %zu entries, above the limit of %d", key, count, MAX_EOS_IDS);
    c->generation.n_eos_ids = 0;
    for (size_t i = 0; i < count; i++) {
        int64_t id = 0;
        if (!json_to_int(is_list ? json_object_array_get_idx(ids, i) : ids, key, 0, INT32_MAX, &id, err))
            return false;
        if (id < c->vocab_size)
            c->generation.eos_ids[c->generation.n_eos_ids++] = (int32_t)id;
    }
    return true;
}

bool generation_read(checkpoint_config *c, const json_object *object, error *err)
{
    generation_config *g = &c->generation;
    bool skips_special_tokens = !g->keeps_special_tokens;
    if (!generation_read_eos_ids(c, object, err) ||
        !config_get_float(object, "temperature", 0, FLT_MAX, &g->temperature, err) ||
        !config_get_float(object, "top_p", FLT_MIN, 1, &g->top_p, err) ||
        !json_get_int32(object, "top_k", -1, INT32_MAX, &g->top_k, err) ||
        !config_get_float(object, "min_p", 0, 1, &g->min_p, err) ||
        !config_get_float(object, "repetition_penalty", FLT_MIN, FLT_MAX, &g->repetition_penalty, err) ||
        !config_get_float(object, "presence_penalty", -2, 2, &g->presence_penalty, err) ||
        !config_get_float(object, "frequency_penalty", -2, 2, &g->frequency_penalty, err) ||
        !json_get_bool(object, "skip_special_tokens", &skips_special_tokens, err))
        return false;
    g->top_k = MAX(g->top_k, 0);
    g->keeps_special_tokens = !skips_special_tokens;
    return true;
}

/* As in vLLM, max_new_tokens limits every request only if it comes from the operator. */
static bool read_operators(checkpoint_config *c, const json_object *object, error *err)
{
    return generation_read(c, object, err) &&
           config_get_size(object, "max_new_tokens", INT32_MAX, &c->generation.max_new_tokens, err);
}

/* The checkpoint's own file may be missing. One that the operator names may not. */
static bool read_file(checkpoint_config *c, const char *folder, bool is_operators, error *err)
{
    buffer path = {0};
    buffer_printf(&path, "%s/generation_config.json", folder);
    bool ok = true;
    if (is_operators || access(path.data, F_OK) == 0 || errno != ENOENT) {
        json_object *root = json_read_file(path.data, err);
        ok = root && ((is_operators ? read_operators : generation_read)(c, root, err) ||
                      error_prefix(err, "%s", path.data));
        json_object_put(root);
    }
    buffer_free(&path);
    return ok;
}

bool generation_read_folder(checkpoint_config *c, const char *folder, error *err)
{
    return read_file(c, folder, false, err);
}

/* The end-of-sequence tokens stay, since without them no reply would end. */
static void forget_sampling_defaults(generation_config *g)
{
    generation_config neutral = NEUTRAL_GENERATION;
    memcpy(neutral.eos_ids, g->eos_ids, sizeof neutral.eos_ids);
    neutral.n_eos_ids = g->n_eos_ids;
    *g = neutral;
}

bool generation_override(checkpoint_config *c, const config_overrides *overrides, error *err)
{
    const char *source = overrides->generation_source;
    if (source && strcmp(source, "auto") != 0) {
        forget_sampling_defaults(&c->generation);
        if (strcmp(source, "vllm") != 0 && !read_file(c, source, true, err))
            return error_prefix(err, "--generation-config takes auto, vllm or a folder");
    }
    if (!overrides->generation)
        return true;
    json_object *object = json_parse_object(span_of(overrides->generation), err);
    bool ok = object && read_operators(c, object, err);
    json_object_put(object);
    return ok || error_prefix(err, "--override-generation-config");
}
