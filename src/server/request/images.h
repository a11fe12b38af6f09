/* Fetches and decodes the images in a request's messages, and places them in its prompt. This runs on the
 * thread pool. */
#pragma once

#include "server/request/generation_request.h"

/* The images that have been read so far, in their order in the conversation. It starts zeroed. */
typedef struct {
    struct {
        glim_picture *picture; /* null once the request owns it */
        int32_t n_tokens;
    } * items;
    size_t count;
    int64_t n_tokens;
} image_list;

void image_list_free(image_list *list);

/* Fetches and decodes an image part of any dialect. */
bool image_list_read_part(image_list *list, const service *s, const json_object *part, error *err);

/* Gives the request the images that the template has kept, and repeats each one's placeholder token in the
 * prompt once for each of its embeddings. */
bool image_list_place_in_prompt(generation_request *gen, image_list *list, const image_marks *marks,
                                token_list *prompt, error *err);
