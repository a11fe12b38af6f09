/* The dense feed-forward block, a SwiGLU MLP. */
#include "model/layers/block.h"

static bool is_partial(const model_config *config)
{
    return config->parallel.is_split[SPLIT_DENSE];
}

static void list_tensors(tensor_scope scope)
{
    int64_t hidden = scope.config->checkpoint.hidden_size;
    int64_t width = scope.config->checkpoint.dense_width;
    /* clang-format off */
    const tensor_rule rules[] = {
        {"mlp.gate_proj.weight", {width, hidden}, KEEP_MATRIX, IN_LAYER(mlp.gate), BY_ROWS,    FP8_ALL, DUMMY_UNIT},
        {"mlp.up_proj.weight",   {width, hidden}, KEEP_MATRIX, IN_LAYER(mlp.up),   BY_ROWS,    FP8_ALL, DUMMY_UNIT},
        {"mlp.down_proj.weight", {hidden, width}, KEEP_MATRIX, IN_LAYER(mlp.down), BY_COLUMNS, FP8_ALL, DUMMY_SMALL},
    };
    /* clang-format on */
    tensors_add(scope, SPLIT_DENSE, rules, COUNT_OF(rules));
}

static void forward(const forward_pass *pass, int32_t layer, const layer_weights *w)
{
    (void)layer;
    mlp_args mlp = {
        .n_tokens = pass->batch.n_tokens,
        .x = pass->buffers->x,
        .out = pass->buffers->output,
        .gate = w->mlp.gate,
        .up = w->mlp.up,
        .down = w->mlp.down,
        .limit = pass->config->checkpoint.swiglu_limit,
    };
    op_mlp(pass->ops, &mlp);
}

/* It needs no buffers, since op_mlp() keeps its intermediate values in the kernels' scratch memory. */
const layer_block MLP_BLOCK = {
    .list_tensors = list_tensors,
    .is_partial = is_partial,
    .forward = forward,
};
