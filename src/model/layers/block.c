/* The table of blocks, and the helpers that they share. */
#include "model/layers/block.h"

const layer_block *const MIXERS[N_MIXERS] = {
    [MIXER_KDA] = &KDA_BLOCK,
    [MIXER_MLA] = &MLA_BLOCK,
    [MIXER_GQA] = &GQA_BLOCK,
};

const layer_block *const FEED_FORWARDS[N_FEED_FORWARDS] = {
    [FEED_FORWARD_DENSE] = &MLP_BLOCK,
    [FEED_FORWARD_EXPERTS] = &MOE_BLOCK,
};

void block_project(const forward_pass *pass, projection only)
{
    op_linear(pass->ops, &(linear_args){.n_tokens = pass->batch.n_tokens, .n_parts = 1, .parts = {only}});
}

void *block_column(const forward_pass *pass, void *rows, int64_t column)
{
    return rows ? (uint8_t *)rows + column * dtype_bytes(dispatcher_activations(pass->ops)) : NULL;
}

void block_fill_rows(const forward_pass *pass, void *tensor, token_range rows, int64_t row_bytes,
                     uint8_t value)
{
    if (tensor)
        device_set_bytes(dispatcher_device(pass->ops), block_row(tensor, rows.first, row_bytes), value,
                         (size_t)(rows.count * row_bytes));
}

rope_view block_rope(const forward_pass *pass, bool interleaved)
{
    return (rope_view){pass->rope_frequencies, pass->config->checkpoint.rope.width, interleaved};
}

rank_group block_tp_group(const model_config *config, const rank_comms *comms)
{
    return (rank_group){comms->tp, config->parallel.tp_rank, config->parallel.tp_size};
}
