/* The vision encoder, with its activations and a cache of recent images' embeddings. Like the language model,
 * it only queues operations, and one thread at a time may use it. */
#pragma once

#include "model/vision/image.h"
#include "model/weights.h"

typedef struct vision_encoder vision_encoder;

/* For images of up to max_tokens. Borrows its arguments, and allocates nothing on the device. */
vision_encoder *vision_encoder_create(const vision_config *config, const vision_weights *weights,
                                      dispatcher *ops, int32_t max_tokens);
/* Accepts null. */
void vision_encoder_free(vision_encoder *encoder);

/* Issues the operations for every size of image, so that a dispatcher that is planning can size its scratch.
 */
void vision_encoder_plan(vision_encoder *encoder);
/* The device memory that vision_encoder_allocate() takes. */
size_t vision_encoder_bytes(const vision_encoder *encoder);
bool vision_encoder_allocate(vision_encoder *encoder, error *err);

/* A run of an image's tokens, which starts at index first_row in a batch. */
typedef struct {
    const vision_image *of;
    int32_t first_token, n_tokens, first_row;
} image_span;

/* Replaces those tokens' placeholder embeddings in `text` with the image's, and runs the encoder unless they
 * are cached. The previous call's image is always still cached, so passing it again needs no pixels. */
void vision_encoder_embed(vision_encoder *encoder, image_span rows, const embed_args *text);
uint64_t vision_encoder_count_encoded(const vision_encoder *encoder);
