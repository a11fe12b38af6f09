#include "server/api/truncation.h"

#include "base/common.h"

#include <string.h>

/* The tokens from `start` up to `end` are removed. */
typedef struct {
    size_t start, end;
} removed_range;

/* An image's tokens are a run of the image token, which ends where the next image begins at the latest. */
static size_t image_end(const generation_request *gen, const token_list *prompt, size_t index)
{
    size_t start = (size_t)gen->images[index].position, end = start;
    size_t limit =
        index + 1 < gen->request.n_pictures ? (size_t)gen->images[index + 1].position : prompt->count;
    while (end < limit && prompt->ids[end] == prompt->ids[start])
        end++;
    return end;
}

static void remove_range(generation_request *gen, token_list *prompt, removed_range range)
{
    for (size_t i = 0; i < gen->request.n_pictures; i++) {
        size_t start = (size_t)gen->images[i].position, end = image_end(gen, prompt, i);
        if (start < range.end && end > range.start)
            range = (removed_range){MIN(range.start, start), MAX(range.end, end)};
    }
    size_t n_removed = range.end - range.start, n_images = 0;
    for (size_t i = 0; i < gen->request.n_pictures; i++) {
        glim_placed_picture image = gen->images[i];
        if ((size_t)image.position >= range.end) {
            image.position -= (int32_t)n_removed;
        } else if ((size_t)image.position >= range.start) {
            glim_picture_release(image.picture);
            continue;
        }
        gen->images[n_images++] = image;
    }
    gen->request.n_pictures = n_images;
    memmove(prompt->ids + range.start, prompt->ids + range.end,
            (prompt->count - range.end) * sizeof *prompt->ids);
    prompt->count -= n_removed;
}

bool truncate_prompt(generation_request *gen, fields f, token_list *prompt, size_t n_protected)
{
    static const char key[] = "truncate_prompt_tokens";
    const json_object *side = json_field(f.body, "truncation_side");
    if (side && !json_is_text(side, "left") && !json_is_text(side, "right"))
        return fail(set_error_param(f, "truncation_side"), "truncation_side must be left or right");
    if (!json_field(f.body, key))
        return true;
    int32_t context = glim_describe(gen->service->engine)->max_model_len, asked = 0;
    if (!field_read_int(f, key, -1, context, &asked))
        return false;
    if (asked == 0)
        return fail(set_error_param(f, key), "%s must be positive, or -1 for as much as the context holds",
                    key);

    size_t limit = (size_t)(asked < 0 ? context - 1 : asked),
           n_first = n_protected <= limit ? n_protected : 0;
    if (prompt->count > limit && json_is_text(side, "right"))
        remove_range(gen, prompt, (removed_range){limit, prompt->count});
    else if (prompt->count > limit)
        remove_range(gen, prompt, (removed_range){n_first, n_first + prompt->count - limit});
    if (prompt->count < (size_t)context)
        gen->request.max_tokens = MIN(gen->request.max_tokens, context - (int32_t)prompt->count);
    return true;
}
