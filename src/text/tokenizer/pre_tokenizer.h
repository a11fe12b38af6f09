/* The pre-tokenizer: cuts text into the words that BPE encodes one by one. Each stage is a regular
 * expression that cuts the words of the stage before it at both ends of every match. */
#pragma once

#include "base/json.h"

typedef struct pre_tokenizer pre_tokenizer;

/* Receives each word, never empty, in order. Returning false stops the split. */
typedef bool word_handler(void *context, span word, error *err);

/* Reads the file's "pre_tokenizer", which must end with ByteLevel. */
pre_tokenizer *pre_tokenizer_read(const json_object *config, error *err);
void pre_tokenizer_free(pre_tokenizer *s);

/* The text is valid UTF-8. */
bool pre_tokenizer_split(const pre_tokenizer *s, span text, word_handler *handle, void *context, error *err);
