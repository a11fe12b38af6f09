#include "model/config/hf_overrides.h"

#include <string.h>

static bool is_object(const json_object *value)
{
    return json_object_is_type(value, json_type_object);
}

static bool has_key(const json_object *object, const char *key)
{
    return json_object_object_get_ex(object, key, NULL);
}

static void set_key(json_object *config, const char *key, json_object *value)
{
    json_object_object_add(config, key, json_object_get(value));
    /* These two give the same schedule as indexer_types, which would otherwise take precedence over them. */
    if (value && (strcmp(key, "index_topk_pattern") == 0 || strcmp(key, "index_topk_freq") == 0))
        json_object_object_del(config, "indexer_types");
}

static void merge(json_object *target, json_object *changes)
{
    json_object_object_foreach(changes, key, value)
    {
        if (is_object(value) && is_object(json_field(target, key)))
            merge(json_field(target, key), value);
        else
            set_key(target, key, value);
    }
}

/* As in vLLM, a nested config is merged, and any other object is replaced whole. A multimodal model keeps its
 * language model's settings in text_config, so a key at the top goes there too unless only the top has it. */
static void apply_key(json_object *root, const char *key, json_object *value)
{
    json_object *text = json_field(root, "text_config");
    bool is_nested_config = strcmp(key, "text_config") == 0 || strcmp(key, "vision_config") == 0;
    if (is_nested_config && is_object(value) && is_object(json_field(root, key))) {
        merge(json_field(root, key), value);
        return;
    }
    if (!is_nested_config && is_object(text) && (has_key(text, key) || !has_key(root, key)))
        set_key(text, key, value);
    set_key(root, key, value);
}

bool hf_overrides_apply(json_object *root, const char *overrides, error *err)
{
    if (!overrides)
        return true;
    json_object *changes = json_parse_object(span_of(overrides), err);
    if (!changes)
        return error_prefix(err, "--hf-overrides");
    json_object_object_foreach(changes, key, value)
    {
        apply_key(root, key, value);
    }
    json_object_put(changes);
    return true;
}
