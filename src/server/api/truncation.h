/* vLLM's truncate_prompt_tokens and truncation_side. */
#pragma once

#include "server/api/fields.h"

/* Shortens one of the request's prompts as those fields ask, and lowers max_tokens to what then fits in the
 * context. The first `n_protected` tokens, which the tokenizer added, are kept if the limit leaves room. An
 * image is kept whole or not at all. */
bool truncate_prompt(generation_request *gen, fields f, token_list *prompt, size_t n_protected);
