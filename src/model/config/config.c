/* Reads config.json and generation_config.json. The decoder's own fields are read by the architecture's file.
 */
#include "model/config/config.h"

#include "model/config/fields.h"
#include "model/config/generation.h"
#include "model/config/gguf_config.h"
#include "model/config/hf_overrides.h"
#include "model/config/mmproj_config.h"
#include "model/config/quantization_config.h"
#include "weights/checkpoint.h"
#include "weights/gguf/files.h"

#include <stdlib.h>

/* A multimodal model keeps its language model's settings in text_config. A few may be on either level. */
static bool read_model(checkpoint_config *c, const json_object *root, error *err)
{
    json_object *nested = NULL;
    bool text_ties_embeddings = false;
    c->architecture = architecture_of_config(root, err);
    if (!c->architecture || !json_get_object(root, "text_config", &nested, err))
        return false;
    bool ok = c->architecture->read_config(c, root, nested ? nested : root, err) &&
              quantization_config_read(&c->formats, nested, err) &&
              quantization_config_read(&c->formats, root, err) && generation_read_eos_ids(c, nested, err) &&
              generation_read_eos_ids(c, root, err) &&
              json_get_bool(nested, "tie_word_embeddings", &text_ties_embeddings, err) &&
              json_get_bool(root, "tie_word_embeddings", &c->ties_embeddings, err);
    c->ties_embeddings |= text_ties_embeddings;
    return ok;
}

static checkpoint_config *start_config(model_config *config)
{
    *config = (model_config){
        .checkpoint.generation = NEUTRAL_GENERATION,
        .parallel = {.tp_size = 1, .dp_size = 1},
    };
    return &config->checkpoint;
}

bool config_parse(model_config *config, span json, error *err)
{
    json_object *root = json_parse_object(json, err);
    bool ok = root && read_model(start_config(config), root, err);
    json_object_put(root);
    return ok;
}

static bool read_overridden(checkpoint_config *c, json_object *root, const char *overrides, error *err)
{
    return hf_overrides_apply(root, overrides, err) &&
           (read_model(c, root, err) || (overrides && error_prefix(err, "with --hf-overrides")));
}

static bool read_gguf(checkpoint_config *c, const char *path, const char *overrides, error *err)
{
    json_object *metadata = gguf_read_metadata(path, false, err);
    if (!metadata)
        return false;
    json_object *root = config_from_gguf(metadata, err);
    bool ok = root && read_overridden(c, root, overrides, err) && generation_read(c, root, err);
    json_object_put(root);
    json_object_put(metadata);
    char *first_file = ok ? gguf_find_model(path, err) : NULL;
    if (first_file)
        mmproj_read_config(c, first_file);
    free(first_file);
    return ok || error_prefix(err, "%s", path);
}

static bool read_folder(checkpoint_config *c, const char *folder, const char *overrides, error *err)
{
    buffer path = {0};
    buffer_printf(&path, "%s/config.json", folder);
    json_object *root = json_read_file(path.data, err);
    bool ok = root && (read_overridden(c, root, overrides, err) || error_prefix(err, "%s", path.data));
    json_object_put(root);
    buffer_free(&path);
    return ok && generation_read_folder(c, folder, err) &&
           (c->vision.depth == 0 || vision_config_read_processor(&c->vision, folder, err));
}

static bool override_image_processor(vision_config *vision, const char *overrides, error *err)
{
    if (!overrides || vision->depth == 0)
        return true;
    json_object *processor = json_parse_object(span_of(overrides), err);
    bool ok = processor && vision_config_parse_processor(vision, processor, err);
    json_object_put(processor);
    return ok || error_prefix(err, "--mm-processor-kwargs");
}

bool config_read_overridden(model_config *config, const char *folder, const config_overrides *overrides,
                            error *err)
{
    checkpoint_config *c = start_config(config);
    return (checkpoint_is_gguf(folder) ? read_gguf : read_folder)(c, folder, overrides->model, err) &&
           generation_override(c, overrides, err) &&
           override_image_processor(&c->vision, overrides->image_processor, err);
}

bool config_read(model_config *config, const char *folder, error *err)
{
    return config_read_overridden(config, folder, &(config_overrides){0}, err);
}
