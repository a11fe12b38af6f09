#include "server/request/images.h"

#include "base/common.h"
#include "base/http_client.h"
#include "base/text_encoding.h"
#include "chat/image.h"
#include "engine/engine.h"
#include "server/api/fields.h"
#include "server/request/request_work.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { FETCH_SECONDS = 10, MAX_FETCHED_BYTES = 32 << 20 };
/* Only a few images above this size are decoded at once, since their pixels take so much memory. */
enum { MAX_SMALL_IMAGE_PIXELS = 4 << 20 };
/* A template puts a token or two of its own before an image's placeholder. */
enum { MAX_OPENING_TOKENS = 3 };

/* ---- From a content part to an image file ---- */

static bool decode_base64(span text, buffer *out, error *err)
{
    return work_reserve_memory(text.length / 4 * 3, err) &&
           (base64_decode(text, out) || fail(err, "the image's data is not base64"));
}

static bool keep_fetched(void *file, int status, span bytes, error *err)
{
    (void)status;
    if (bytes.length > MAX_FETCHED_BYTES - ((buffer *)file)->length)
        return fail(err, "the file is larger than %d MiB", MAX_FETCHED_BYTES >> 20);
    if (!work_reserve_memory(bytes.length, err))
        return false;
    buffer_append(file, bytes.data, bytes.length);
    return true;
}

static bool fetch(span url, const word_list *domains, buffer *file, error *err)
{
    if (domains->count == 0)
        return fail(err, "an image must be a data URL, unless --allowed-media-domains names its host");
    if (strlen(url.data) != url.length)
        return fail(err, "the image's URL holds a NUL");
    http_allowlist allowlist = {domains->words, domains->count, "--allowed-media-domains", FETCH_SECONDS};
    http_request request = {.url = url.data,
                            .idle_timeout_s = FETCH_SECONDS,
                            .sink = keep_fetched,
                            .user = file,
                            .allowlist = &allowlist};
    http_reply fetched = {0};
    /* The body of an error reply is the remote host's, and is not passed on to the client. */
    bool ok = request_work_acquire(RESOURCE_FETCH, err) && http_send(&request, &fetched, err) &&
              (fetched.status / 100 == 2 || fail(err, "the status was %d", fetched.status));
    request_work_release(RESOURCE_FETCH);
    http_reply_free(&fetched);
    return ok || error_prefix(err, "fetching the image");
}

static bool read_url(span url, const word_list *domains, buffer *file, error *err)
{
    static const char encoding[] = ";base64,";
    if (strncasecmp(url.data, "data:", strlen("data:")) != 0)
        return fetch(url, domains, file, err);
    const char *data = memmem(url.data, url.length, encoding, strlen(encoding));
    if (!data)
        return fail(err, "an image's data URL must be in base64");
    data += strlen(encoding);
    return decode_base64((span){data, url.length - (size_t)(data - url.data)}, file, err);
}

/* Anthropic has a `source`. OpenAI's `image_url` is an object in chat, and a string in responses. */
static bool read_file(const json_object *part, const word_list *domains, buffer *file, error *err)
{
    span text;
    const json_object *source = json_field(part, "source"), *url = json_field(part, "image_url");
    if (field_has_type(source, "base64"))
        return field_require_string(source, "data", &text, err) && decode_base64(text, file, err);
    if (source && !field_has_type(source, "url"))
        return fail(err, "an image's source must be of type base64 or url");
    bool is_nested = source || json_object_is_type(url, json_type_object);
    return field_require_string(source      ? source
                                : is_nested ? url
                                            : part,
                                is_nested ? "url" : "image_url", &text, err) &&
           read_url(text, domains, file, err);
}

/* ---- From a file to an image for the vision encoder ---- */

/* Returns null on failure. `size` is from the file's header. */
static glim_picture *decode_and_resize(const glim_engine *engine, span file, image size, int32_t n_tokens,
                                       error *err)
{
    size_t n_pixels = (size_t)size.width * (size_t)size.height;
    size_t resized_bytes = vision_pixel_bytes(&engine_worker(engine)->config.checkpoint.vision, n_tokens);
    /* Resizing changes the width first, which gives an image of this size. */
    size_t half_resized_bytes = (size_t)sqrt(3.0 * (double)n_pixels * (double)resized_bytes);
    glim_picture *resized = NULL;
    image decoded;
    if (request_work_keep_memory(resized_bytes, err) &&
        (n_pixels <= MAX_SMALL_IMAGE_PIXELS || request_work_acquire(RESOURCE_DECODE, err)) &&
        work_reserve_memory(half_resized_bytes, err) && image_decode(file, &decoded, err)) {
        glim_error size_was_checked;
        resized = glim_picture_create(engine, decoded.rgb, decoded.width, decoded.height, &size_was_checked);
        free_large(decoded.rgb);
    }
    request_work_release(RESOURCE_DECODE);
    /* Resizing stops early, and leaves a partial result, if the request is cancelled. */
    if (resized && !work_checkpoint(err)) {
        glim_picture_release(resized);
        return NULL;
    }
    return resized;
}

/* The file's header shows whether the image fits the context, before any memory is spent on its pixels. */
static bool add_image(image_list *list, const glim_engine *engine, span file, error *err)
{
    image seen;
    glim_error cause;
    if (!image_measure(file, &seen, err))
        return false;
    int32_t n_tokens = glim_picture_tokens(engine, seen.width, seen.height, &cause);
    if (n_tokens == 0)
        return fail(err, "%s", cause.message);
    list->n_tokens += n_tokens;
    if (list->n_tokens > glim_describe(engine)->max_model_len)
        return fail(err, "the images take more than this model's maximum context length of %d tokens",
                    glim_describe(engine)->max_model_len);
    glim_picture *resized = decode_and_resize(engine, file, seen, n_tokens, err);
    if (!resized)
        return false;
    list->items = xrealloc(list->items, list->count + 1, sizeof *list->items);
    list->items[list->count].picture = resized;
    list->items[list->count++].n_tokens = n_tokens;
    return true;
}

bool image_list_read_part(image_list *list, const service *s, const json_object *part, error *err)
{
    glim_error cause;
    if (glim_picture_tokens(s->engine, 1, 1, &cause) == 0)
        return fail(err, "%s", cause.message);
    if (s->options.limits_images && list->count >= (size_t)s->options.max_images)
        return fail(err, "--limit-mm-per-prompt allows at most %d images", s->options.max_images);
    buffer file = {0};
    work_stage stage = request_work_begin_stage();
    bool ok = work_expect_long(err) && read_file(part, &s->options.media_domains, &file, err) &&
              add_image(list, s->engine, buffer_span(&file), err);
    buffer_free(&file);
    request_work_end_stage(stage);
    return ok;
}

void image_list_free(image_list *list)
{
    for (size_t i = 0; i < list->count; i++)
        glim_picture_release(list->items[i].picture);
    free(list->items);
}

/* ---- Placing images in the prompt ---- */

static void append_run(token_list *to, const token_list *from, size_t first, size_t end)
{
    for (size_t i = first; i < end; i++)
        token_list_append(to, from->ids[i]);
}

bool image_list_place_in_prompt(generation_request *gen, image_list *list, const image_marks *marks,
                                token_list *prompt, error *err)
{
    if (marks->count == 0)
        return true;
    int32_t id = glim_describe(gen->service->engine)->picture_token_id;
    gen->request.pictures = gen->images = xcalloc(marks->count, sizeof *gen->images);
    token_list expanded = {0};
    size_t n_copied = 0;
    for (const image_mark *mark = marks->items; mark < marks->items + marks->count; mark++) {
        size_t at = mark->position, end = MIN(at + MAX_OPENING_TOKENS + 1, prompt->count);
        while (at < end && prompt->ids[at] != id)
            at++;
        if (at == end || at < n_copied || !list->items[mark->number].picture) {
            token_list_free(&expanded);
            return fail(err, "the chat template has no place for image %zu in that message",
                        mark->number + 1);
        }
        append_run(&expanded, prompt, n_copied, at);
        n_copied = at + 1;
        gen->images[gen->request.n_pictures++] =
            (glim_placed_picture){list->items[mark->number].picture, (int32_t)expanded.count};
        list->items[mark->number].picture = NULL;
        for (int32_t i = 0; i < list->items[mark->number].n_tokens; i++)
            token_list_append(&expanded, id);
    }
    append_run(&expanded, prompt, n_copied, prompt->count);
    token_list_free(prompt);
    *prompt = expanded;
    return true;
}
