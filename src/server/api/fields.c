#include "server/api/fields.h"

#include <float.h>

#include <stdlib.h>
#include <string.h>

error *set_error_param(fields f, const char *key)
{
    f.why->param = key;
    return &f.why->cause;
}

bool field_read_bool(fields f, const char *key, bool *out)
{
    return json_get_bool(f.body, key, out, set_error_param(f, key));
}

bool field_read_int(fields f, const char *key, int32_t min, int32_t max, int32_t *out)
{
    return json_get_int32(f.body, key, min, max, out, set_error_param(f, key));
}

bool field_read_float(fields f, const char *key, float *out)
{
    double value = *out;
    bool ok = json_get_number(f.body, key, -FLT_MAX, FLT_MAX, &value, set_error_param(f, key));
    *out = (float)value;
    return ok;
}

bool field_read_string(fields f, const char *key, span *out)
{
    return json_get_string(f.body, key, out, set_error_param(f, key));
}

bool field_read_array(fields f, const char *key, json_object **out)
{
    return json_get_array(f.body, key, out, set_error_param(f, key));
}

bool field_read_object(fields f, const char *key, json_object **out)
{
    return json_get_object(f.body, key, out, set_error_param(f, key));
}

bool field_require_tokenizer(const generation_request *gen, fields f, const char *key)
{
    return gen->tokenizer ||
           fail(set_error_param(f, key),
                "%s needs a tokenizer, and the server runs with --skip-tokenizer-init", key);
}

bool field_encode_prompt(const generation_request *gen, fields f, span text, token_list *out, size_t *n_added)
{
    bool adds_special_tokens = true;
    if (!field_read_bool(f, "add_special_tokens", &adds_special_tokens))
        return false;
    if (adds_special_tokens)
        tokenizer_begin_prompt(gen->tokenizer, out);
    *n_added = out->count;
    return tokenizer_encode(gen->tokenizer, text, out, set_error_param(f, "prompt"));
}

bool field_require_string(const json_object *object, const char *key, span *out, error *err)
{
    return json_require(object, key, err) && json_get_string(object, key, out, err);
}

bool field_has_type(const json_object *object, const char *type)
{
    return json_is_text(json_field(object, "type"), type);
}

bool text_ends_with(const char *text, const char *suffix)
{
    size_t length = strlen(text), n_suffix = strlen(suffix);
    return length >= n_suffix && strcmp(text + length - n_suffix, suffix) == 0;
}

bool field_read_token_ids(fields f, const char *key, const json_object *array, const generation_request *gen,
                          token_list *out)
{
    int32_t last_id = glim_describe(gen->service->engine)->vocab_size - 1;
    error *err = set_error_param(f, key);
    for (size_t i = 0; i < json_object_array_length(array); i++) {
        int64_t id = 0;
        if (!json_to_int(json_object_array_get_idx(array, i), "a token id", 0, last_id, &id, err))
            return error_prefix(err, "%s, at position %zu", key, i);
        token_list_append(out, (int32_t)id);
    }
    return true;
}

static bool is_spelled(const json_object *value, const char *spelling)
{
    if (json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double)) {
        char *end;
        return strtod(spelling, &end) == json_object_get_double(value) && !*end;
    }
    buffer text = {0};
    json_write(&text, value, NULL);
    bool is_equal = span_equal(buffer_span(&text), span_of(spelling));
    buffer_free(&text);
    return is_equal;
}

bool fields_reject_unsupported(fields f, const unsupported_field *table, size_t count)
{
    for (const unsupported_field *u = table; u < table + count; u++) {
        const json_object *value = json_field(f.body, u->key);
        if (value && !u->neutral)
            return fail(set_error_param(f, u->key), "%s is not supported", u->key);
        if (value && !is_spelled(value, u->neutral))
            return fail(set_error_param(f, u->key), "%s is not supported, except as %s", u->key, u->neutral);
    }
    return true;
}
