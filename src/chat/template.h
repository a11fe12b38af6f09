/* A checkpoint's chat template, which turns a conversation into a prompt.
 * Once open it never changes, so many threads may use it at once. */
#pragma once

#include "chat/conversation.h"
#include "chat/options.h"
#include "chat/parser.h"

typedef struct chat_template chat_template;

/* Takes the template from the options, or else from chat_template.jinja, or else from tokenizer_config.json.
 * A checkpoint without one opens too, since it can still complete text; rendering then fails, saying why. */
chat_template *chat_template_open(const char *folder, const chat_options *options, error *err);
void chat_template_close(chat_template *t);

/* Decides whether replies are parsed for reasoning and for tool calls. By default each is, if both the
 * template and the vocabulary have its tags. Fails if an option asks for a parser whose tags the vocabulary
 * lacks. */
bool chat_template_reply_format(const chat_template *t, const tokenizer *vocabulary, reply_format *format,
                                error *err);

/* Whether the template answers an image part with words that tell the model that it cannot see the image, as
 * those of the text-only GLM-5.x models do. */
bool chat_template_explains_images(const chat_template *t);

/* The position in the prompt at which the template's tokens for one image begin. */
typedef struct {
    size_t number, position;
} image_mark;

typedef struct {
    image_mark *items; /* by rising position; the caller allocates one for each image */
    size_t count;
} image_marks;

/* Appends the prompt's ids. Role, end and media markers come only from the template: the same characters in
 * the conversation are ordinary text (see text/origin.h). This normalises the conversation, and one that
 * continues its final message cannot be used again. `marks` may be null if there are no images. */
bool chat_template_encode(const chat_template *t, conversation *c, const tokenizer *vocabulary,
                          token_list *out, image_marks *marks, error *err);

/* A new object with tokenizer_config.json's special tokens, as strings, and the template's source. */
json_object *chat_template_describe(const chat_template *t);
