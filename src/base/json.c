/* Typed access to JSON values, with errors that name the field. */
#include "base/json.h"

#include <inttypes.h>
#include <math.h>

json_object *json_field(const json_object *object, const char *key)
{
    return json_object_object_get(object, key);
}

size_t json_count(const json_object *value)
{
    return json_object_is_type(value, json_type_array) ? json_object_array_length(value) : 0;
}

span json_span(const json_object *value)
{
    if (!json_object_is_type(value, json_type_string))
        return span_of("");
    return (span){json_object_get_string((json_object *)value), (size_t)json_object_get_string_len(value)};
}

bool json_is_text(const json_object *value, const char *text)
{
    return json_object_is_type(value, json_type_string) && span_equal(json_span(value), span_of(text));
}

static const char *describe_type(json_type type)
{
    static const char *const names[] = {
        [json_type_null] = "null",        [json_type_boolean] = "a boolean", [json_type_int] = "an integer",
        [json_type_double] = "a number",  [json_type_string] = "a string",   [json_type_array] = "an array",
        [json_type_object] = "an object",
    };
    return names[type];
}

const char *json_describe(const json_object *value)
{
    return describe_type(json_object_get_type(value));
}

static bool check_type(const json_object *value, const char *name, json_type type, error *err)
{
    return json_object_is_type(value, type) ||
           fail(err, "'%s' must be %s, not %s", name, describe_type(type), json_describe(value));
}

/* Leaves *out alone if the field is absent. */
static bool get_typed(const json_object *object, const char *key, json_type type, json_object **out,
                      error *err)
{
    json_object *value = json_field(object, key);
    if (!value)
        return true;
    if (!check_type(value, key, type, err))
        return false;
    *out = value;
    return true;
}

bool json_require(const json_object *object, const char *key, error *err)
{
    return json_field(object, key) || fail(err, "'%s' is missing", key);
}

bool json_get_bool(const json_object *object, const char *key, bool *out, error *err)
{
    json_object *value = NULL;
    bool ok = get_typed(object, key, json_type_boolean, &value, err);
    if (value)
        *out = json_object_get_boolean(value);
    return ok;
}

bool json_get_string(const json_object *object, const char *key, span *out, error *err)
{
    json_object *value = NULL;
    bool ok = get_typed(object, key, json_type_string, &value, err);
    if (value)
        *out = json_span(value);
    return ok;
}

bool json_get_array(const json_object *object, const char *key, json_object **out, error *err)
{
    return get_typed(object, key, json_type_array, out, err);
}

bool json_get_object(const json_object *object, const char *key, json_object **out, error *err)
{
    return get_typed(object, key, json_type_object, out, err);
}

bool json_to_int(const json_object *value, const char *name, int64_t min, int64_t max, int64_t *out,
                 error *err)
{
    if (json_object_is_type(value, json_type_double)) {
        double number = json_object_get_double(value);
        /* Beyond 2^53, a double may not be the integer that was written. */
        if (number != floor(number) || fabs(number) >= 0x1p53)
            return fail(err, "'%s' must be an integer from %" PRId64 " to %" PRId64 ", not %.15g", name, min,
                        max, number);
    } else if (!check_type(value, name, json_type_int, err)) {
        return false;
    }
    int64_t integer = json_object_get_int64(value);
    if (integer < min)
        return fail(err, "'%s' must be at least %" PRId64 ", not %" PRId64, name, min, integer);
    if (integer > max)
        return fail(err, "'%s' must be at most %" PRId64 ", not %" PRId64, name, max, integer);
    *out = integer;
    return true;
}

bool json_get_int(const json_object *object, const char *key, int64_t min, int64_t max, int64_t *out,
                  error *err)
{
    json_object *value = json_field(object, key);
    return !value || json_to_int(value, key, min, max, out, err);
}

bool json_get_int32(const json_object *object, const char *key, int32_t min, int32_t max, int32_t *out,
                    error *err)
{
    json_object *value = json_field(object, key);
    if (!value)
        return true;
    int64_t wide = 0;
    if (!json_to_int(value, key, min, max, &wide, err))
        return false;
    *out = (int32_t)wide;
    return true;
}

bool json_get_number(const json_object *object, const char *key, double min, double max, double *out,
                     error *err)
{
    json_object *value = json_field(object, key);
    if (!value)
        return true;
    if (!json_object_is_type(value, json_type_int) && !check_type(value, key, json_type_double, err))
        return false;
    double number = json_object_get_double(value);
    if (number < min)
        return fail(err, "'%s' must be at least %g, not %.15g", key, min, number);
    if (number > max)
        return fail(err, "'%s' must be at most %g, not %.15g", key, max, number);
    *out = number;
    return true;
}
