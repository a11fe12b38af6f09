/* A checkpoint's chat template, which turns a conversation into a prompt.
 * Once open it never changes, so many threads may use it at once. */
#pragma once

#include "chat/conversation.h"
#include "chat/options.h"
#include "chat/parser.h"

typedef struct chat_template chat_template;

/* Unless the options bring one, reads chat_template.jinja, or else the template in tokenizer_config.json. A
 * checkpoint with neither opens too, since it can still complete text; rendering then fails, saying why. */
chat_template *chat_template_open(const char *folder, const chat_options *options, error *err);
void chat_template_close(chat_template *t);

/* The format of the model's replies: the parts that the options name, and by default those whose tags both
 * the template and the vocabulary have. Fails if the vocabulary lacks the tags of a part that was named. */
bool chat_template_reply_format(const chat_template *t, const tokenizer *vocabulary, reply_format *format,
                                error *err);

/* Where what the template wrote for a picture begins. */
typedef struct {
    size_t number, position;
} picture_mark;

typedef struct {
    picture_mark *items; /* by rising position; the caller gives room for all of the conversation's */
    size_t count;
} picture_marks;

/* `marks` may be null for a conversation without pictures.
 * Appends the prompt's ids. It settles the conversation, and uses up one that continues its last message. */
bool chat_template_encode(const chat_template *t, conversation *c, const tokenizer *vocabulary,
                          token_list *out, picture_marks *marks, error *err);

/* A new object with tokenizer_config.json's special tokens, as strings, and the template's source. */
json_object *chat_template_describe(const chat_template *t);
