#include "cli/options/objects.h"

#include "base/common.h"
#include "base/log.h"
#include "cli/options/values.h"

#include <stdlib.h>
#include <string.h>

/* ---- Dotted keys ---- */

static json_object *read_value(const char *text)
{
    json_object *value;
    error not_json;
    double size;
    if (json_parse(span_of(text), &value, &not_json))
        return value;
    if (option_parse_size(text, &size) && size < 0x1p63)
        return json_object_new_int64((int64_t)size);
    return json_object_new_string(text);
}

/* Returns the field with this name, after replacing it with an empty value if it has another type. */
static json_object *make_field(json_object *object, const char *key, json_type type)
{
    json_object *field = json_field(object, key);
    if (!json_object_is_type(field, type)) {
        field = type == json_type_array ? json_object_new_array() : json_object_new_object();
        json_object_object_add(object, key, field);
    }
    return field;
}

static void append_items(json_object *array, const char *list)
{
    for (;; list++) {
        size_t length = strcspn(list, ",");
        json_object_array_add(array, json_object_new_string_len(list, (int)length));
        list += length;
        if (!*list)
            return;
    }
}

bool object_set_path(json_object *object, span path, const char *text, error *err)
{
    bool appends = path.length > 0 && path.data[path.length - 1] == '+';
    buffer keys = {0};
    buffer_printf(&keys, "%.*s", (int)(path.length - appends), path.data);
    char *rest = keys.data, *key = strsep(&rest, ".");
    for (int depth = 1; *key && rest && depth < JSON_MAX_DEPTH; depth++) {
        object = make_field(object, key, json_type_object);
        key = strsep(&rest, ".");
    }
    bool ok = *key && !rest;
    if (ok && appends)
        append_items(make_field(object, key, json_type_array), text);
    else if (ok)
        json_object_object_add(object, key, read_value(text));
    buffer_free(&keys);
    return ok || fail(err, "'%.*s' is not a path of keys", (int)path.length, path.data);
}

/* ---- Checking keys ---- */

bool object_check_keys(json_object *object, const char *const *known, error *err)
{
    json_object_object_foreach(object, key, value)
    {
        const char *const *match = known;
        while (*match && strcmp(*match, key) != 0)
            match++;
        if (value && !*match)
            return fail(err, "the key %s is not supported", key);
    }
    return true;
}

void object_unquote(json_object *object, const char *const *keys)
{
    for (; *keys; keys++) {
        const json_object *value = json_field(object, *keys);
        const char *text = json_object_is_type(value, json_type_string) ? json_span(value).data : "";
        double size;
        bool is_on;
        if (option_parse_size(text, &size) && size < 0x1p63)
            json_object_object_add(object, *keys, json_object_new_int64((int64_t)size));
        else if (option_parse_switch(text, &is_on))
            json_object_object_add(object, *keys, json_object_new_boolean(is_on));
    }
}

void object_ignore_keys(json_object *object, const char *const *ignored, const char *owner)
{
    buffer names = {0};
    for (const char *const *key = ignored; object && *key; key++) {
        if (json_field(object, *key))
            buffer_printf(&names, "%s%s", names.length > 0 ? ", " : "", *key);
        json_object_object_del(object, *key);
    }
    if (names.length > 0)
        log_warning("ignoring keys of %s that only concern vLLM's internals: %s", owner, names.data);
    buffer_free(&names);
}

bool object_check_text(const json_object *object, const char *key, const char *one, const char *other,
                       error *err)
{
    const json_object *value = json_field(object, key);
    if (!value || json_is_text(value, one) || (other && json_is_text(value, other)))
        return true;
    return fail(err, "%s must be %s%s%s", key, one, other ? " or " : "",
                !other   ? ""
                : *other ? other
                         : "empty");
}

/* ---- Images ---- */

/* vLLM also takes {"count": N, ...}, whose other keys only affect vLLM's memory profiling. */
static bool read_media_count(const json_object *limits, const char *key, int32_t *count, error *err)
{
    const json_object *detailed = json_field(limits, key);
    return json_object_is_type(detailed, json_type_object)
               ? json_get_int32(detailed, "count", 0, INT32_MAX, count, err) || error_prefix(err, "%s", key)
               : json_get_int32(limits, key, 0, INT32_MAX, count, err);
}

bool option_read_mm_limits(json_object *limits, settings *s, error *err)
{
    static const char *const keys[] = {"image", "video", "audio", NULL};
    int32_t n_images = -1, n_others = 0;
    object_unquote(limits, keys);
    bool ok = object_check_keys(limits, keys, err) && read_media_count(limits, "image", &n_images, err) &&
              read_media_count(limits, "video", &n_others, err) &&
              read_media_count(limits, "audio", &n_others, err);
    s->server.limits_images = n_images >= 0;
    s->server.max_images = n_images;
    return ok;
}

bool option_read_mm_processor_kwargs(json_object *kwargs, settings *s, error *err)
{
    static const char *const keys[] = {"min_image_tokens", "max_image_tokens", "use_fast", "device", NULL};
    s->engine.image_processor_overrides = settings_own_json(s, kwargs);
    return object_check_keys(kwargs, keys, err) ||
           error_prefix(err, "images are sized by min_image_tokens and max_image_tokens");
}

bool option_read_media_io_kwargs(json_object *kwargs, settings *s, error *err)
{
    (void)s;
    static const char *const keys[] = {"video", "audio", NULL};
    return object_check_keys(kwargs, keys, err) || error_prefix(err, "glim decodes images in one way");
}

/* ---- Sampling and parsing ---- */

bool option_read_generation_overrides(json_object *overrides, settings *s, error *err)
{
    static const char *const keys[] = {"temperature",
                                       "top_p",
                                       "top_k",
                                       "min_p",
                                       "repetition_penalty",
                                       "presence_penalty",
                                       "frequency_penalty",
                                       "max_new_tokens",
                                       "skip_special_tokens",
                                       "eos_token_id",
                                       NULL};
    s->engine.generation_overrides = settings_own_json(s, overrides);
    /* vLLM ignores other keys, such as do_sample, so existing commands may contain them. */
    if (!object_check_keys(overrides, keys, err))
        log_warning("--override-generation-config: %s, and has no effect", err->message);
    return true;
}

static bool read_reasoning_parser(const json_object *config, settings *s, error *err)
{
    span name = {0};
    if (!json_get_string(config, "reasoning_parser", &name, err))
        return false;
    if (name.length > 0 && !s->chat.reasoning_parser)
        s->chat.reasoning_parser = settings_own(s, xstrdup(name.data));
    return true;
}

bool option_read_structured_outputs_config(json_object *config, settings *s, error *err)
{
    static const char *const switches[] = {"disable_any_whitespace", "disable_additional_properties",
                                           "enable_in_reasoning"};
    static const char *const keys[] = {"backend",
                                       "reasoning_parser",
                                       "disable_any_whitespace",
                                       "disable_additional_properties",
                                       "enable_in_reasoning",
                                       NULL};
    for (size_t i = 0; i < COUNT_OF(switches); i++) {
        bool is_on = false;
        if (!json_get_bool(config, switches[i], &is_on, err))
            return false;
        if (is_on)
            return fail(err,
                        "%s is refused: glim has no such setting for the whole server; put the constraint in "
                        "the request",
                        switches[i]);
    }
    return object_check_keys(config, keys, err) && read_reasoning_parser(config, s, err);
}

bool option_read_reasoning_config(json_object *config, settings *s, error *err)
{
    static const char *const keys[] = {"reasoning_parser", "reasoning_start_str", "reasoning_end_str", NULL};
    return object_check_keys(config, keys, err) &&
           object_check_text(config, "reasoning_start_str", "<think>", "", err) &&
           object_check_text(config, "reasoning_end_str", "</think>", "", err) &&
           read_reasoning_parser(config, s, err);
}

/* ---- --logging-config ---- */

bool option_read_logging_config(json_object *config, settings *s, error *err)
{
    static const char *const keys[] = {"log_level", "formatter", "configure_logging", NULL};
    span level = {0};
    bool configures = true;
    if (!object_check_keys(config, keys, err) ||
        !object_check_text(config, "formatter", "text", "json", err) ||
        !json_get_string(config, "log_level", &level, err) ||
        !json_get_bool(config, "configure_logging", &configures, err))
        return false;
    if (!configures)
        log_warning("configure_logging has no effect, since glim does not use Python's logging");
    if (level.data)
        s->log_level = settings_own(s, xstrdup(level.data));
    s->logs_json = json_is_text(json_field(config, "formatter"), "json");
    return true;
}
