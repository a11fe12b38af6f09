/* A request's images: from the parts of its messages to pictures placed in its prompt. On a worker's thread.
 */
#pragma once

#include "server/job.h"

/* Those read so far, by their number in the conversation. Starts zeroed. */
typedef struct {
    struct {
        glim_picture *picture; /* null once the job has it */
        int32_t n_tokens;
    } * items;
    size_t count;
    int64_t n_tokens;
} picture_list;

void picture_list_free(picture_list *list);

/* Fetches and decodes an image part of any dialect. */
bool read_picture(picture_list *list, const service *s, const json_object *part, error *err);

/* Gives the job the pictures that the template has kept, and repeats each one's token in the prompt as often
 * as it needs. */
bool place_pictures(job *j, picture_list *list, const picture_marks *marks, token_list *prompt, error *err);
