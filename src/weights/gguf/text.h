/* A GGUF model's tokenizer and chat template, as the files that they were converted from would have them.
 * The caller releases each result, which is null on failure. Errors name the path. */
#pragma once

#include "base/json.h"

/* Returns the equivalent of tokenizer.json. */
json_object *gguf_read_tokenizer(const char *path, error *err);

/* Returns the equivalent of tokenizer_config.json: the special tokens, and the chat template if there is one.
 */
json_object *gguf_read_tokenizer_config(const char *path, error *err);
