/* Byte-level BPE, read from a tokenizer.json. Once open it never changes, so any thread may use it. */
#pragma once

#include "base/json.h"
#include "text/origin.h"

#include <stdint.h>

typedef struct tokenizer tokenizer;

/* Starts zeroed. */
typedef struct {
    int32_t *ids;
    size_t count, capacity;
} token_list;

void token_list_append(token_list *list, int32_t id);
/* Leaves the list empty and usable. */
void token_list_free(token_list *list);

/* Refuses, by name, any setting that it would not follow exactly. Errors name the path. */
tokenizer *tokenizer_open(const char *path, error *err);
/* The same, from the content of a tokenizer.json. */
tokenizer *tokenizer_read(const json_object *file, error *err);
void tokenizer_close(tokenizer *t);

/* Appends the ids of the text, and no others. Added tokens, such as <|user|>, are recognised in it.
 * Fails, leaving the list as it was, if the text is not UTF-8 or has a byte that the vocabulary lacks. */
bool tokenizer_encode(const tokenizer *t, span text, token_list *out, error *err);
/* The same for a rendered chat template, with one origin for each byte. Characters that spell an added token
 * are ordinary text if the origin of any of them may not use that token. */
bool tokenizer_encode_with_origins(const tokenizer *t, span text, const text_origin *origins, token_list *out,
                                   error *err);

/* Appends the token, if there is one, that the file puts before a plain prompt, as Llama 3's does.
 * A chat template writes its own. */
void tokenizer_begin_prompt(const tokenizer *t, token_list *out);

/* One more than the highest id. A model's logits may be wider. */
int32_t tokenizer_size(const tokenizer *t);
/* A token's bytes, which may be part of a character. Empty for any id that has no text. */
span tokenizer_bytes(const tokenizer *t, int32_t id);
/* Whether the file marks the id as special, as it does <|user|> but not </think>. */
bool tokenizer_is_special(const tokenizer *t, int32_t id);
/* The id of the one token, added or ordinary, with exactly these bytes, or -1. */
int32_t tokenizer_find(const tokenizer *t, span bytes);
