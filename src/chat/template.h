/* A checkpoint's chat template, which turns a conversation into a prompt.
 * Once open it never changes, so many threads may use it at once. */
#pragma once

#include "chat/conversation.h"
#include "text/tokenizer.h"

typedef struct chat_template chat_template;

/* Reads chat_template.jinja, or else the template in tokenizer_config.json. A checkpoint with neither
 * opens too, since it can still complete text; rendering then fails, saying why. */
chat_template *chat_template_open(const char *folder, error *err);
void chat_template_close(chat_template *t);

/* Appends the prompt's ids. */
bool chat_template_encode(const chat_template *t, const conversation *c, const tokenizer *vocabulary,
                          token_list *out, error *err);
