/* Most keys are only renamed. Their values are then validated like those of any config.json. The keys that
 * are particular to an architecture are in its own file. */
#include "model/config/gguf_config.h"

#include "model/config/checkpoint_config.h"

#include <stdio.h>

const char *gguf_full_key(gguf_translation *t, const char *key)
{
    for (size_t i = 0; i < t->n_aliases; i++)
        if (strcmp(key, t->aliases[i].key) == 0)
            key = t->aliases[i].alias;
    snprintf(t->key, sizeof t->key, "%s.%s", t->architecture, key);
    return t->key;
}

void gguf_set_int(gguf_translation *t, const char *field, int32_t value)
{
    json_object_object_add(t->config, field, json_object_new_int(value));
}

bool gguf_require_int(gguf_translation *t, const char *key, int32_t min, int32_t max, int32_t *out)
{
    return json_require(t->metadata, gguf_full_key(t, key), t->err) &&
           json_get_int32(t->metadata, t->key, min, max, out, t->err);
}

/* Leaves *list null if the key is absent. */
static bool get_layer_list(gguf_translation *t, const char *key, json_object **list)
{
    *list = NULL;
    if (!json_get_array(t->metadata, gguf_full_key(t, key), list, t->err))
        return false;
    return !*list || json_count(*list) >= (size_t)t->n_layers ||
           fail(t->err, "%s has %zu entries for %d layers", t->key, json_count(*list), t->n_layers);
}

bool gguf_get_uniform(gguf_translation *t, const char *key, int32_t first_layer, json_object **value)
{
    json_object *list = *value = json_field(t->metadata, gguf_full_key(t, key));
    if (!json_object_is_type(list, json_type_array))
        return true;
    if (!get_layer_list(t, key, &list))
        return false;
    *value = json_object_array_get_idx(list, (size_t)t->n_layers - 1);
    for (int32_t i = first_layer; i < t->n_layers; i++)
        if (!json_object_equal(json_object_array_get_idx(list, (size_t)i), *value))
            return fail(t->err, "%s differs between layers, but glim supports only one value", t->key);
    return true;
}

bool gguf_rename_keys(gguf_translation *t, const gguf_key *keys, size_t count)
{
    for (const gguf_key *r = keys; r < keys + count; r++) {
        json_object *value = NULL;
        if (!gguf_get_uniform(t, r->key, 0, &value) ||
            (r->presence == KEY_REQUIRED && !json_require(t->metadata, t->key, t->err)))
            return false;
        if (value)
            json_object_object_add(t->config, r->field, json_object_get(value));
    }
    return true;
}

bool gguf_name_layers(gguf_translation *t, const char *key, const char *field, const char *if_zero,
                      const char *otherwise)
{
    json_object *list = NULL;
    if (!get_layer_list(t, key, &list))
        return false;
    if (!list)
        return true;
    json_object *names = json_object_new_array();
    for (size_t i = 0; i < (size_t)t->n_layers; i++) {
        bool is_zero = json_object_get_int(json_object_array_get_idx(list, i)) == 0;
        json_object_array_add(names, json_object_new_string(is_zero ? if_zero : otherwise));
    }
    json_object_object_add(t->config, field, names);
    return true;
}

/* block_count includes the MTP layers. */
static bool count_layers(gguf_translation *t)
{
    int32_t n_blocks = 0;
    int32_t n_mtp_layers = 0;
    if (!gguf_require_int(t, "block_count", 1, MAX_LAYERS, &n_blocks) ||
        !json_get_int32(t->metadata, gguf_full_key(t, "nextn_predict_layers"), 0, n_blocks - 1, &n_mtp_layers,
                        t->err))
        return false;
    t->n_layers = n_blocks - n_mtp_layers;
    gguf_set_int(t, "num_hidden_layers", t->n_layers);
    return true;
}

/* The converter spreads eos_token_id over three keys. */
static void translate_generation(gguf_translation *t)
{
    static const char *const end_keys[] = {"tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id",
                                           "tokenizer.ggml.eom_token_id"};
    static const gguf_key sampling_keys[] = {
        {"general.sampling.temp", "temperature", KEY_OPTIONAL},
        {"general.sampling.top_p", "top_p", KEY_OPTIONAL},
        {"general.sampling.top_k", "top_k", KEY_OPTIONAL},
        {"general.sampling.min_p", "min_p", KEY_OPTIONAL},
        {"general.sampling.penalty_repeat", "repetition_penalty", KEY_OPTIONAL},
    };
    json_object_object_add(t->config, "eos_token_id", json_object_new_array());
    for (size_t i = 0; i < COUNT_OF(end_keys); i++) {
        json_object *id = json_field(t->metadata, end_keys[i]);
        if (id)
            json_object_array_add(json_field(t->config, "eos_token_id"), json_object_get(id));
    }
    for (const gguf_key *r = sampling_keys; r < sampling_keys + COUNT_OF(sampling_keys); r++)
        json_object_object_add(t->config, r->field, json_object_get(json_field(t->metadata, r->key)));
}

json_object *config_from_gguf(const json_object *metadata, error *err)
{
    const json_object *name = json_field(metadata, "general.architecture");
    const model_architecture *architecture = architecture_of_gguf(name, err);
    if (!architecture)
        return NULL;
    gguf_translation t = {.metadata = metadata,
                          .architecture = json_span(name).data,
                          .config = json_object_new_object(),
                          .err = err};
    json_object *names = json_object_new_array();
    json_object_array_add(names, json_object_new_string(architecture->name));
    json_object_object_add(t.config, "architectures", names);
    translate_generation(&t);
    if (count_layers(&t) && architecture->translate_gguf(&t))
        return t.config;
    json_object_put(t.config);
    return NULL;
}
