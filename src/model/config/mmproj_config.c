/* The metadata is turned back into the fields of config.json and processor_config.json, and is then validated
 * as those are. */
#include "model/config/mmproj_config.h"

#include "base/log.h"
#include "weights/gguf/files.h"

#define IMAGE_TOKEN "<|image|>"

typedef struct {
    const char *key, *field;
    bool is_required;
} renamed_key;

/* llama.cpp writes swiglu_clamp, and Unsloth's converter swiglu_limit. */
static const renamed_key encoder_keys[] = {
    {"clip.vision.block_count", "depth", true},
    {"clip.vision.embedding_length", "hidden_size", true},
    {"clip.vision.attention.head_count", "num_heads", true},
    {"clip.vision.patch_size", "patch_size", true},
    {"clip.vision.attention.layer_norm_epsilon", "rms_norm_eps", true},
    {"clip.vision.spatial_merge_size", "spatial_merge_size", false},
    {"clip.vision.swiglu_limit", "swiglu_limit", false},
    {"clip.vision.swiglu_clamp", "swiglu_limit", false},
};

static const renamed_key processor_keys[] = {
    {"clip.vision.image_mean", "image_mean", false},
    {"clip.vision.image_std", "image_std", false},
};

/* The metadata lacks some of these sizes, so each is read from a matrix that has as many rows. */
static const struct {
    const char *tensor, *field;
} sizes_from_tensors[] = {
    {"v.blk.0.ffn_up.weight", "intermediate_size"},
    {"mm.up.weight", "projection_intermediate_size"},
    {"mm.down.weight", "out_hidden_size"},
};

static const stored_tensor *find_tensor(const shard *file, const char *name)
{
    for (size_t i = 0; i < file->n_tensors; i++)
        if (strcmp(file->tensors[i].name, name) == 0)
            return &file->tensors[i];
    return NULL;
}

static bool rename_keys(json_object *to, const shard *file, const renamed_key *keys, size_t count, error *err)
{
    for (const renamed_key *k = keys; k < keys + count; k++) {
        json_object *value = json_field(file->metadata, k->key);
        if (k->is_required && !json_require(file->metadata, k->key, err))
            return false;
        if (value)
            json_object_object_add(to, k->field, json_object_get(value));
    }
    return true;
}

static bool translate_encoder(json_object *vision, const shard *file, error *err)
{
    for (size_t i = 0; i < COUNT_OF(sizes_from_tensors); i++) {
        const stored_tensor *tensor = find_tensor(file, sizes_from_tensors[i].tensor);
        if (!tensor)
            return fail(err, "missing tensor %s", sizes_from_tensors[i].tensor);
        json_object_object_add(vision, sizes_from_tensors[i].field,
                               json_object_new_int64(tensor->shape.sizes[0]));
    }
    json_object_object_add(vision, "attention_bias",
                           json_object_new_boolean(find_tensor(file, "v.blk.0.attn_qkv.bias") != NULL));
    return rename_keys(vision, file, encoder_keys, COUNT_OF(encoder_keys), err);
}

/* No key gives this id, so it is looked up in the model's vocabulary. */
static bool add_image_token(json_object *root, const char *model_path, error *err)
{
    json_object *metadata = gguf_read_metadata(model_path, true, err);
    if (!metadata)
        return false;
    const json_object *tokens = json_field(metadata, "tokenizer.ggml.tokens");
    for (size_t id = 0; id < json_count(tokens); id++)
        if (json_is_text(json_object_array_get_idx(tokens, id), IMAGE_TOKEN))
            json_object_object_add(root, "image_token_id", json_object_new_int64((int64_t)id));
    json_object_put(metadata);
    return json_field(root, "image_token_id") || fail(err, "the model's vocabulary lacks " IMAGE_TOKEN);
}

static bool read_processor(vision_config *vision, const shard *file, error *err)
{
    static const renamed_key budgets[] = {
        {"clip.vision.image_min_pixels", "min_image_tokens", false},
        {"clip.vision.image_max_pixels", "max_image_tokens", false},
    };
    int64_t token_side = (int64_t)vision->patch_side * vision->merge;
    json_object *processor = json_object_new_object();
    for (size_t i = 0; i < COUNT_OF(budgets); i++) {
        const json_object *pixels = json_field(file->metadata, budgets[i].key);
        if (pixels)
            json_object_object_add(
                processor, budgets[i].field,
                json_object_new_int64(json_object_get_int64(pixels) / (token_side * token_side)));
    }
    bool ok = rename_keys(processor, file, processor_keys, COUNT_OF(processor_keys), err) &&
              vision_config_parse_processor(vision, processor, err);
    json_object_put(processor);
    return ok;
}

static bool read_vision(checkpoint_config *c, const shard *file, const char *model_path, error *err)
{
    json_object *root = json_object_new_object(), *vision = json_object_new_object();
    json_object_object_add(root, "vision_config", vision);
    bool ok =
        translate_encoder(vision, file, err) && add_image_token(root, model_path, err) &&
        vision_config_read(&c->vision, root, err) && read_processor(&c->vision, file, err) &&
        ((c->vision.out_width == c->hidden_size && c->vision.token_id < c->vocab_size) ||
         fail(err, "it is for another model: its output has %d values, and this model's hidden size is %d",
              c->vision.out_width, c->hidden_size));
    json_object_put(root);
    return ok || error_prefix(err, "%s", file->path);
}

static bool has_projector(const model_architecture *architecture, const shard *file, error *err)
{
    const json_object *type = json_field(file->metadata, "clip.projector_type");
    for (size_t i = 0; i < COUNT_OF(architecture->gguf_projectors); i++)
        if (architecture->gguf_projectors[i] && json_is_text(type, architecture->gguf_projectors[i]))
            return true;
    return fail(err, "%s: its projector type, \"%.200s\", is another model's", file->path,
                json_span(type).data);
}

static shard *open_first_fit(const model_architecture *architecture, const json_object *paths, error *err)
{
    fail(err, "there is no mmproj file beside the model");
    for (size_t i = 0; i < json_count(paths); i++) {
        shard *file = shard_open_gguf(json_span(json_object_array_get_idx(paths, i)).data, false, err);
        if (file && has_projector(architecture, file, err))
            return file;
        shard_close(file);
    }
    return NULL;
}

shard *mmproj_open(const model_architecture *architecture, const char *model_path, error *err)
{
    json_object *paths = gguf_find_companions(model_path, GGUF_MMPROJ);
    shard *file = open_first_fit(architecture, paths, err);
    json_object_put(paths);
    return file;
}

void mmproj_read_config(checkpoint_config *c, const char *model_path)
{
    if (!c->architecture->gguf_projectors[0])
        return;
    error err;
    json_object *paths = gguf_find_companions(model_path, GGUF_MMPROJ);
    shard *file = open_first_fit(c->architecture, paths, &err);
    if (json_count(paths) > 0 && !(file && read_vision(c, file, model_path, &err))) {
        c->vision = (vision_config){0};
        log_warning("images will be refused, since no mmproj file can be used: %s", err.message);
    }
    shard_close(file);
    json_object_put(paths);
}
