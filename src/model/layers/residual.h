/* The residual connections around the blocks: either a plain residual or mHC's several streams. A block's
 * output is added lazily, by the operation that normalises the next block's input. */
#pragma once

#include "model/layers/block.h"

/* Appends a layer's two norms and, if it has them, its mHC weights. */
void residual_list_tensors(tensor_scope scope);

/* The residual, with the last block's output still to be added. The MTP layer has one stream, even with mHC.
 */
residual_view residual_of(const model_config *config, const workspace *buffers, int32_t n_streams);

/* The value for forward_pass.splits_residual. Only mHC's mixing costs enough to be divided among the ranks.
 */
bool residual_is_worth_splitting(const model_config *config, int32_t n_tokens);
/* The tokens whose residual this rank keeps up to date, and the part of a residual that starts with them. */
token_range residual_own_tokens(const forward_pass *pass);
residual_view residual_own_part(const forward_pass *pass, residual_view residual);
/* With splits_residual, gives every rank the other ranks' rows of a buffer that has one for each token. */
void residual_all_gather(const forward_pass *pass, void *rows, int32_t row_bytes);

/* Adds the pending output to the residual, and writes the next block's normalised input to `x`. This is the
 * `mix` operation. An output that `is_partial` is first all-reduced over the tensor-parallel ranks. */
void residual_add_and_norm(const forward_pass *pass, residual_view residual, const mix_weights *w,
                           bool is_partial);
/* Makes the residual of all tokens, with its pending output, whole and equal on every rank. It must come
 * before anything but residual_add_and_norm() reads the residual, and the output is no longer partial
 * afterwards. */
void residual_all_reduce(const forward_pass *pass, bool is_partial);
