/* The vision encoder's tensors. Every tensor-parallel rank holds all of them. */
#include "model/loader/tensors.h"
#include "model/weights.h"

#define IN_BLOCK(member) offsetof(vision_block_weights, member)

static void add_block(tensor_scope scope)
{
    const vision_config *c = &scope.config->checkpoint.vision;
    int64_t width = c->width;
    int64_t head_dim = width / c->n_heads;
    int64_t mlp = c->mlp_width;
    /* clang-format off */
    const tensor_rule rules[] = {
        {"norm1.weight",         {width},            KEEP_FLOATS, IN_BLOCK(attention_norm), REPLICATED, FP8_NEVER, DUMMY_NORM},
        {"norm2.weight",         {width},            KEEP_FLOATS, IN_BLOCK(mlp_norm),       REPLICATED, FP8_NEVER, DUMMY_NORM},
        {"attn.q_norm.weight",   {head_dim},         KEEP_FLOATS, IN_BLOCK(q_norm),         REPLICATED, FP8_NEVER, DUMMY_NORM},
        {"attn.k_norm.weight",   {head_dim},         KEEP_FLOATS, IN_BLOCK(k_norm),         REPLICATED, FP8_NEVER, DUMMY_NORM},
        {"attn.qkv.weight",      {3 * width, width}, KEEP_MATRIX, IN_BLOCK(qkv.weight),     REPLICATED, FP8_NEVER, DUMMY_UNIT},
        {"attn.qkv.bias",        {3 * width},        KEEP_FLOATS, IN_BLOCK(qkv.bias),       REPLICATED, FP8_NEVER, DUMMY_SMALL},
        {"attn.proj.weight",     {width, width},     KEEP_MATRIX, IN_BLOCK(out.weight),     REPLICATED, FP8_NEVER, DUMMY_SMALL},
        {"attn.proj.bias",       {width},            KEEP_FLOATS, IN_BLOCK(out.bias),       REPLICATED, FP8_NEVER, DUMMY_SMALL},
        {"mlp.gate_proj.weight", {mlp, width},       KEEP_MATRIX, IN_BLOCK(gate.weight),    REPLICATED, FP8_NEVER, DUMMY_UNIT},
        {"mlp.gate_proj.bias",   {mlp},              KEEP_FLOATS, IN_BLOCK(gate.bias),      REPLICATED, FP8_NEVER, DUMMY_SMALL},
        {"mlp.up_proj.weight",   {mlp, width},       KEEP_MATRIX, IN_BLOCK(up.weight),      REPLICATED, FP8_NEVER, DUMMY_UNIT},
        {"mlp.up_proj.bias",     {mlp},              KEEP_FLOATS, IN_BLOCK(up.bias),        REPLICATED, FP8_NEVER, DUMMY_SMALL},
        {"mlp.down_proj.weight", {width, mlp},       KEEP_MATRIX, IN_BLOCK(down.weight),    REPLICATED, FP8_NEVER, DUMMY_SMALL},
        {"mlp.down_proj.bias",   {width},            KEEP_FLOATS, IN_BLOCK(down.bias),      REPLICATED, FP8_NEVER, DUMMY_SMALL},
    };
    /* clang-format on */
    for (const tensor_rule *rule = rules; rule < rules + COUNT_OF(rules); rule++)
        if (c->has_biases || !strstr(rule->name, ".bias"))
            tensors_add(scope, SPLIT_NONE, rule, 1);
}

void tensors_add_vision(tensor_list *list, const model_config *config)
{
    const vision_config *c = &config->checkpoint.vision;
    int64_t hidden = c->out_width;
    int64_t width = c->width;
    int64_t patch = c->patch_side;
    int64_t merger = c->merger_width;
    /* clang-format off */
    const tensor_rule rules[] = {
        {"patch_embed.proj.weight",            {width, 3, c->n_frames, patch, patch}, KEEP_PADDED, IN_MODEL(vision.patch.weight),      REPLICATED, FP8_NEVER, DUMMY_UNIT},
        {"patch_embed.proj.bias",              {width},                               KEEP_FLOATS, IN_MODEL(vision.patch.bias),        REPLICATED, FP8_NEVER, DUMMY_SMALL},
        {"post_layernorm.weight",              {width},                               KEEP_FLOATS, IN_MODEL(vision.final_norm),        REPLICATED, FP8_NEVER, DUMMY_NORM},
        {"downsample.weight",                  {hidden, width, c->merge, c->merge},   KEEP_MATRIX, IN_MODEL(vision.downsample.weight), REPLICATED, FP8_NEVER, DUMMY_UNIT},
        {"downsample.bias",                    {hidden},                              KEEP_FLOATS, IN_MODEL(vision.downsample.bias),   REPLICATED, FP8_NEVER, DUMMY_SMALL},
        {"merger.proj.weight",                 {hidden, hidden},                      KEEP_MATRIX, IN_MODEL(vision.projection),        REPLICATED, FP8_NEVER, DUMMY_UNIT},
        {"merger.post_projection_norm.weight", {hidden},                              KEEP_FLOATS, IN_MODEL(vision.merger_norm),       REPLICATED, FP8_NEVER, DUMMY_NORM},
        {"merger.post_projection_norm.bias",   {hidden},                              KEEP_FLOATS, IN_MODEL(vision.merger_norm_bias),  REPLICATED, FP8_NEVER, DUMMY_SMALL},
        {"merger.gate_proj.weight",            {merger, hidden},                      KEEP_MATRIX, IN_MODEL(vision.merger.gate),       REPLICATED, FP8_NEVER, DUMMY_UNIT},
        {"merger.up_proj.weight",              {merger, hidden},                      KEEP_MATRIX, IN_MODEL(vision.merger.up),         REPLICATED, FP8_NEVER, DUMMY_UNIT},
        {"merger.down_proj.weight",            {hidden, merger},                      KEEP_MATRIX, IN_MODEL(vision.merger.down),       REPLICATED, FP8_NEVER, DUMMY_UNIT},
    };
    /* clang-format on */
    tensor_scope scope = {.list = list, .config = config, .layer = NO_LAYER, .is_vision = true};
    tensors_add(scope, SPLIT_NONE, rules, COUNT_OF(rules));
    for (scope.layer = 0; scope.layer < c->depth; scope.layer++)
        add_block(scope);
}
