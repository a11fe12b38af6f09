/* What Llama-style decoders share: every layer is GQA with RoPE, followed by a dense MLP. */
#pragma once

#include "model/config/fields.h"

/* Reads such a decoder. The caller first sets the defaults of its sizes. A default of 0 for gqa.n_kv_heads or
 * gqa.head_dim means that the value follows from the other sizes. */
bool dense_decoder_read(checkpoint_config *c, const json_object *text, error *err);
/* The same, for a caller that reads the kinds of attention itself. */
bool dense_decoder_read_sizes(checkpoint_config *c, const json_object *text, error *err);
