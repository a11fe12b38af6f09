/* The part of glim.h that makes token ids and images. It reads only what is constant, so it needs no lock.
 */
#include "engine/engine.h"
#include "text/tokenizer.h"

bool glim_encode(const glim_engine *engine, glim_text text, int32_t **ids, size_t *n_ids, glim_error *err)
{
    const tokenizer *t = glim_describe(engine)->tokenizer;
    token_list tokens = {0};
    error cause;
    bool ok = t ? tokenizer_encode(t, (span){text.data, text.length}, &tokens, &cause)
                : fail(&cause, "the engine was opened with skip_tokenizer");
    if (!ok) {
        token_list_free(&tokens);
        engine_export_error(err, &cause);
    }
    *ids = tokens.ids;
    *n_ids = tokens.count;
    return ok;
}

int32_t glim_picture_tokens(const glim_engine *engine, int32_t width, int32_t height, glim_error *err)
{
    error cause;
    if (glim_describe(engine)->picture_token_id == GLIM_NO_TOKEN)
        fail(&cause,
             "this model takes no images: it has no vision encoder, or runs with --language-model-only");
    else if (MIN(width, height) < 1 || MAX(width, height) > MAX_IMAGE_SIDE)
        fail(&cause, "an image's sides must be from 1 to %d pixels, not %d x %d", MAX_IMAGE_SIDE, width,
             height);
    else
        return image_grid_tokens(
            image_grid_for(&engine_worker(engine)->config.checkpoint.vision, width, height));
    engine_export_error(err, &cause);
    return 0;
}

glim_picture *glim_picture_create(const glim_engine *engine, const uint8_t *rgb, int32_t width,
                                  int32_t height, glim_error *err)
{
    if (glim_picture_tokens(engine, width, height, err) == 0)
        return NULL;
    return vision_image_create(&engine_worker(engine)->config.checkpoint.vision, rgb, width, height);
}

void glim_picture_release(glim_picture *released)
{
    vision_image_release(released);
}
