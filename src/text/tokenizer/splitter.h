/* The pre-tokenizer: cuts text into the pieces that BPE encodes one by one. Each stage is a regular
 * expression that cuts the pieces of the stage before it at both ends of every match. */
#pragma once

#include "base/json.h"

typedef struct splitter splitter;

/* Receives each piece, never empty, in order. Returning false stops the split. */
typedef bool piece_handler(void *context, span piece, error *err);

/* Reads the file's "pre_tokenizer", which must end with ByteLevel. */
splitter *splitter_read(const json_object *pre_tokenizer, error *err);
void splitter_free(splitter *s);

/* The text is valid UTF-8. */
bool splitter_run(const splitter *s, span text, piece_handler *handle, void *context, error *err);
