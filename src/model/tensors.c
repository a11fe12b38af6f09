/* The tensor table, and the list of tensors that it gives for a config. */
#include "model/tensors.h"

#include "model/weights.h"

#include <stdlib.h>

/* Where a tensor occurs. */
typedef enum {
    IN_MODEL,
    IN_HEAD,
    IN_LAYER,
    IN_MHC,
    IN_KDA,
    IN_MLA,
    IN_INDEXER,
    IN_POOLS,
    IN_GQA,
    IN_QK_NORM,
    IN_DENSE,
    IN_MOE,
    IN_MTP,
    IN_TOWER,
    IN_BLOCK,
    IN_BIASES,
    N_SCOPES,
} scope;

typedef enum {
    NO_SIZE,
    ONE,
    THREE,
    VOCAB,
    HIDDEN,
    HIDDEN_2,
    STREAMS,
    MIXES,
    KDA_HEADS,
    KDA_HEAD,
    KDA_ALL,
    TAPS,
    Q_RANK,
    KV_RANK,
    KV_ROW,
    Q_ALL,
    KV_ALL,
    V_ALL,
    IDX_HEADS,
    IDX_HEAD,
    IDX_ALL,
    POOL,
    GQA_HEAD,
    GQA_Q,
    GQA_KV,
    DENSE,
    EXPERTS,
    ROUTED,
    SHARED,
    V_WIDTH,
    V_QKV,
    V_HEAD,
    V_MLP,
    MERGER,
    FRAMES,
    PATCH,
    MERGE,
    N_SIZES,
} size_name;

/* The official block-FP8 releases that quantise a matrix. --quantization fp8 takes FP8_ASKED as well. */
typedef enum { FP8_NEVER, FP8_ASKED, FP8_DSA, FP8_ALL } fp8_releases;

typedef struct {
    scope scope;
    const char *name;
    size_name shape[5];
    tensor_keeping keeping;
    size_t field;
    fp8_releases fp8;
    dummy_range dummy;
} tensor_rule;

#define TOP(member) offsetof(model_weights, member)
#define IN(member) offsetof(tower_block_weights, member)
#define AT(member) offsetof(layer_weights, member)

/* clang-format off */

/* Dummy blocks add little to the residual, so it stays near each token's own embedding: finite at any
 * depth, and different enough between sequences to spread them over the experts. */
#define UNIT   {0, 1}
#define FAINT  {0, 0.05F}
#define NORM   {1, 0.1F}

static const tensor_rule rules[] = {
{IN_MODEL,   "embed_tokens.weight",                 {VOCAB, HIDDEN},      KEEP_EMBEDDING, TOP(embedding),           FP8_NEVER, {0, 1.7F}},
{IN_MODEL,   "norm.weight",                         {HIDDEN},             KEEP_FLOATS,    TOP(final_norm),          FP8_NEVER, NORM},
{IN_HEAD,    HEAD_TENSOR,                           {VOCAB, HIDDEN},      KEEP_MATRIX,    TOP(head),                FP8_NEVER, UNIT},

{IN_LAYER,   "input_layernorm.weight",              {HIDDEN},             KEEP_FLOATS,    AT(before_mixer.norm),              FP8_NEVER, NORM},
{IN_LAYER,   "post_attention_layernorm.weight",     {HIDDEN},             KEEP_FLOATS,    AT(before_feed_forward.norm),       FP8_NEVER, NORM},
{IN_MHC,     "hc_attn_fn",                          {MIXES, STREAMS},     KEEP_MIXING,    AT(before_mixer.projection),        FP8_NEVER, UNIT},
{IN_MHC,     "hc_attn_scale",                       {THREE},              KEEP_FLOATS,    AT(before_mixer.scale),             FP8_NEVER, {0.4F, 0.2F}},
{IN_MHC,     "hc_attn_base",                        {MIXES},              KEEP_FLOATS,    AT(before_mixer.base),              FP8_NEVER, {0, 0.5F}},
{IN_MHC,     "hc_ffn_fn",                           {MIXES, STREAMS},     KEEP_MIXING,    AT(before_feed_forward.projection), FP8_NEVER, UNIT},
{IN_MHC,     "hc_ffn_scale",                        {THREE},              KEEP_FLOATS,    AT(before_feed_forward.scale),      FP8_NEVER, {0.4F, 0.2F}},
{IN_MHC,     "hc_ffn_base",                         {MIXES},              KEEP_FLOATS,    AT(before_feed_forward.base),       FP8_NEVER, {0, 0.5F}},

{IN_KDA,     "self_attn.q_proj.weight",             {KDA_ALL, HIDDEN},    KEEP_MATRIX,    AT(kda.q),                FP8_ASKED, UNIT},
{IN_KDA,     "self_attn.k_proj.weight",             {KDA_ALL, HIDDEN},    KEEP_MATRIX,    AT(kda.k),                FP8_ASKED, UNIT},
{IN_KDA,     "self_attn.v_proj.weight",             {KDA_ALL, HIDDEN},    KEEP_MATRIX,    AT(kda.v),                FP8_ASKED, UNIT},
{IN_KDA,     "self_attn.f_a_proj.weight",           {KDA_HEAD, HIDDEN},   KEEP_MATRIX,    AT(kda.forget_a),         FP8_NEVER, UNIT},
{IN_KDA,     "self_attn.g_a_proj.weight",           {KDA_HEAD, HIDDEN},   KEEP_MATRIX,    AT(kda.gate_a),           FP8_NEVER, UNIT},
{IN_KDA,     "self_attn.b_proj.weight",             {KDA_HEADS, HIDDEN},  KEEP_MATRIX,    AT(kda.beta),             FP8_NEVER, UNIT},
{IN_KDA,     "self_attn.f_b_proj.weight",           {KDA_ALL, KDA_HEAD},  KEEP_MATRIX,    AT(kda.forget_b),         FP8_NEVER, UNIT},
{IN_KDA,     "self_attn.g_b_proj.weight",           {KDA_ALL, KDA_HEAD},  KEEP_MATRIX,    AT(kda.gate_b),           FP8_NEVER, UNIT},
{IN_KDA,     "self_attn.#_conv1d.weight",           {KDA_ALL, ONE, TAPS}, KEEP_TAPS,      AT(kda.taps),             FP8_NEVER, {0, 0.8F}},
{IN_KDA,     "self_attn.A_log",                     {KDA_HEADS},          KEEP_FLOATS,    AT(kda.a_log),            FP8_NEVER, {0, 0.4F}},
{IN_KDA,     "self_attn.dt_bias",                   {KDA_ALL},            KEEP_FLOATS,    AT(kda.dt_bias),          FP8_NEVER, {-3, 3}},
{IN_KDA,     "self_attn.o_norm.weight",             {KDA_HEAD},           KEEP_FLOATS,    AT(kda.norm),             FP8_NEVER, NORM},
{IN_KDA,     "self_attn.o_proj.weight",             {HIDDEN, KDA_ALL},    KEEP_MATRIX,    AT(kda.out),              FP8_ASKED, FAINT},

{IN_MLA,     "self_attn.q_a_proj.weight",           {Q_RANK, HIDDEN},     KEEP_MATRIX,    AT(mla.q_a),              FP8_ALL,   UNIT},
{IN_MLA,     "self_attn.kv_a_proj_with_mqa.weight", {KV_ROW, HIDDEN},     KEEP_MATRIX,    AT(mla.kv_a),             FP8_ALL,   UNIT},
{IN_MLA,     "self_attn.q_a_layernorm.weight",      {Q_RANK},             KEEP_FLOATS,    AT(mla.q_norm),           FP8_NEVER, NORM},
{IN_MLA,     "self_attn.kv_a_layernorm.weight",     {KV_RANK},            KEEP_FLOATS,    AT(mla.kv_norm),          FP8_NEVER, NORM},
{IN_MLA,     "self_attn.q_b_proj.weight",           {Q_ALL, Q_RANK},      KEEP_MATRIX,    AT(mla.q_b),              FP8_ALL,   UNIT},
{IN_MLA,     "self_attn.kv_b_proj.weight",          {KV_ALL, KV_RANK},    KEEP_K_UP,      AT(mla.k_up),             FP8_DSA,   {0, 0.7F}},
{IN_MLA,     "self_attn.kv_b_proj.weight",          {KV_ALL, KV_RANK},    KEEP_V_UP,      AT(mla.v_up),             FP8_DSA,   UNIT},
{IN_MLA,     "self_attn.o_proj.weight",             {HIDDEN, V_ALL},      KEEP_MATRIX,    AT(mla.out),              FP8_ALL,   FAINT},

{IN_INDEXER, "self_attn.indexer.wq_b.weight",       {IDX_ALL, Q_RANK},    KEEP_MATRIX,    AT(indexer.query),        FP8_DSA,   UNIT},
{IN_INDEXER, "self_attn.indexer.wk.weight",         {IDX_HEAD, HIDDEN},   KEEP_MATRIX,    AT(indexer.key),          FP8_DSA,   UNIT},
{IN_INDEXER, "self_attn.indexer.weights_proj.weight", {IDX_HEADS, HIDDEN}, KEEP_MATRIX,   AT(indexer.head_weights), FP8_NEVER, UNIT},
{IN_INDEXER, "self_attn.indexer.k_norm.weight",     {IDX_HEAD},           KEEP_FLOATS,    AT(indexer.norm),         FP8_NEVER, NORM},
{IN_INDEXER, "self_attn.indexer.k_norm.bias",       {IDX_HEAD},           KEEP_FLOATS,    AT(indexer.norm_bias),    FP8_NEVER, {0, 0.1F}},
{IN_POOLS,   "self_attn.indexer.index_kpool_compress_gate", {IDX_HEAD, HIDDEN}, KEEP_MATRIX, AT(indexer.pool_gate), FP8_NEVER, UNIT},
{IN_POOLS,   "self_attn.indexer.index_kpool_compress_ape",  {POOL, IDX_HEAD},   KEEP_FLOATS, AT(indexer.pool_bias), FP8_NEVER, UNIT},

{IN_GQA,     "self_attn.q_proj.weight",             {GQA_Q, HIDDEN},      KEEP_MATRIX,    AT(gqa.q),                FP8_ALL,   UNIT},
{IN_GQA,     "self_attn.k_proj.weight",             {GQA_KV, HIDDEN},     KEEP_MATRIX,    AT(gqa.k),                FP8_ALL,   UNIT},
{IN_GQA,     "self_attn.v_proj.weight",             {GQA_KV, HIDDEN},     KEEP_MATRIX,    AT(gqa.v),                FP8_ALL,   UNIT},
{IN_GQA,     "self_attn.o_proj.weight",             {HIDDEN, GQA_Q},      KEEP_MATRIX,    AT(gqa.out),              FP8_ALL,   FAINT},
{IN_QK_NORM, "self_attn.q_norm.weight",             {GQA_HEAD},           KEEP_FLOATS,    AT(gqa.q_norm),           FP8_NEVER, NORM},
{IN_QK_NORM, "self_attn.k_norm.weight",             {GQA_HEAD},           KEEP_FLOATS,    AT(gqa.k_norm),           FP8_NEVER, NORM},

{IN_DENSE,   "mlp.gate_proj.weight",                {DENSE, HIDDEN},      KEEP_MATRIX,    AT(mlp.gate),             FP8_ALL,   UNIT},
{IN_DENSE,   "mlp.up_proj.weight",                  {DENSE, HIDDEN},      KEEP_MATRIX,    AT(mlp.up),               FP8_ALL,   UNIT},
{IN_DENSE,   "mlp.down_proj.weight",                {HIDDEN, DENSE},      KEEP_MATRIX,    AT(mlp.down),             FP8_ALL,   FAINT},

{IN_MOE,     "mlp.gate.weight",                     {EXPERTS, HIDDEN},    KEEP_MATRIX,    AT(moe.router),           FP8_NEVER, UNIT},
{IN_MOE,     "mlp.gate.e_score_correction_bias",    {EXPERTS},            KEEP_FLOATS,    AT(moe.router_bias),      FP8_NEVER, {0, 0.001F}},
{IN_MOE,     "mlp.shared_experts.gate_proj.weight", {SHARED, HIDDEN},     KEEP_MATRIX,    AT(mlp.gate),             FP8_ALL,   UNIT},
{IN_MOE,     "mlp.shared_experts.up_proj.weight",   {SHARED, HIDDEN},     KEEP_MATRIX,    AT(mlp.up),               FP8_ALL,   UNIT},
{IN_MOE,     "mlp.shared_experts.down_proj.weight", {HIDDEN, SHARED},     KEEP_MATRIX,    AT(mlp.down),             FP8_ALL,   FAINT},
{IN_MOE,     "mlp.experts.#.gate_proj.weight",      {ROUTED, HIDDEN},     KEEP_EXPERTS,   AT(moe.resident.gate),    FP8_ALL,   UNIT},
{IN_MOE,     "mlp.experts.#.up_proj.weight",        {ROUTED, HIDDEN},     KEEP_EXPERTS,   AT(moe.resident.up),      FP8_ALL,   UNIT},
{IN_MOE,     "mlp.experts.#.down_proj.weight",      {HIDDEN, ROUTED},     KEEP_EXPERTS,   AT(moe.resident.down),    FP8_ALL,   FAINT},

{IN_MTP,     "enorm.weight",                        {HIDDEN},             KEEP_FLOATS,    AT(mtp.token_norm),       FP8_NEVER, NORM},
{IN_MTP,     "hnorm.weight",                        {HIDDEN},             KEEP_FLOATS,    AT(mtp.hidden_norm),      FP8_NEVER, NORM},
{IN_MTP,     "eh_proj.weight",                      {HIDDEN, HIDDEN_2},   KEEP_MATRIX,    AT(mtp.join),             FP8_ASKED, UNIT},
{IN_MTP,     "shared_head.norm.weight",             {HIDDEN},             KEEP_FLOATS,    AT(mtp.final_norm),       FP8_NEVER, NORM},

{IN_TOWER,   "patch_embed.proj.weight",             {V_WIDTH, THREE, FRAMES, PATCH, PATCH}, KEEP_PADDED,    TOP(tower.patch.weight),  FP8_NEVER, UNIT},
{IN_TOWER,   "patch_embed.proj.bias",               {V_WIDTH},            KEEP_FLOATS,    TOP(tower.patch.bias),    FP8_NEVER, FAINT},
{IN_BLOCK,   "norm1.weight",                        {V_WIDTH},            KEEP_FLOATS,    IN(attention_norm),       FP8_NEVER, NORM},
{IN_BLOCK,   "norm2.weight",                        {V_WIDTH},            KEEP_FLOATS,    IN(mlp_norm),             FP8_NEVER, NORM},
{IN_BLOCK,   "attn.q_norm.weight",                  {V_HEAD},             KEEP_FLOATS,    IN(q_norm),               FP8_NEVER, NORM},
{IN_BLOCK,   "attn.k_norm.weight",                  {V_HEAD},             KEEP_FLOATS,    IN(k_norm),               FP8_NEVER, NORM},
{IN_BLOCK,   "attn.qkv.weight",                     {V_QKV, V_WIDTH},     KEEP_MATRIX,    IN(qkv.weight),           FP8_NEVER, UNIT},
{IN_BIASES,  "attn.qkv.bias",                       {V_QKV},              KEEP_FLOATS,    IN(qkv.bias),             FP8_NEVER, FAINT},
{IN_BLOCK,   "attn.proj.weight",                    {V_WIDTH, V_WIDTH},   KEEP_MATRIX,    IN(out.weight),           FP8_NEVER, FAINT},
{IN_BIASES,  "attn.proj.bias",                      {V_WIDTH},            KEEP_FLOATS,    IN(out.bias),             FP8_NEVER, FAINT},
{IN_BLOCK,   "mlp.gate_proj.weight",                {V_MLP, V_WIDTH},     KEEP_MATRIX,    IN(gate.weight),          FP8_NEVER, UNIT},
{IN_BIASES,  "mlp.gate_proj.bias",                  {V_MLP},              KEEP_FLOATS,    IN(gate.bias),            FP8_NEVER, FAINT},
{IN_BLOCK,   "mlp.up_proj.weight",                  {V_MLP, V_WIDTH},     KEEP_MATRIX,    IN(up.weight),            FP8_NEVER, UNIT},
{IN_BIASES,  "mlp.up_proj.bias",                    {V_MLP},              KEEP_FLOATS,    IN(up.bias),              FP8_NEVER, FAINT},
{IN_BLOCK,   "mlp.down_proj.weight",                {V_WIDTH, V_MLP},     KEEP_MATRIX,    IN(down.weight),          FP8_NEVER, FAINT},
{IN_BIASES,  "mlp.down_proj.bias",                  {V_WIDTH},            KEEP_FLOATS,    IN(down.bias),            FP8_NEVER, FAINT},
{IN_TOWER,   "post_layernorm.weight",               {V_WIDTH},            KEEP_FLOATS,    TOP(tower.final_norm),    FP8_NEVER, NORM},
{IN_TOWER,   "downsample.weight",                   {HIDDEN, V_WIDTH, MERGE, MERGE}, KEEP_MATRIX,    TOP(tower.downsample.weight), FP8_NEVER, UNIT},
{IN_TOWER,   "downsample.bias",                     {HIDDEN},             KEEP_FLOATS,    TOP(tower.downsample.bias), FP8_NEVER, FAINT},
{IN_TOWER,   "merger.proj.weight",                  {HIDDEN, HIDDEN},     KEEP_MATRIX,    TOP(tower.projection),    FP8_NEVER, UNIT},
{IN_TOWER,   "merger.post_projection_norm.weight",  {HIDDEN},             KEEP_FLOATS,    TOP(tower.merger_norm),   FP8_NEVER, NORM},
{IN_TOWER,   "merger.post_projection_norm.bias",    {HIDDEN},             KEEP_FLOATS,    TOP(tower.merger_norm_bias), FP8_NEVER, FAINT},
{IN_TOWER,   "merger.gate_proj.weight",             {MERGER, HIDDEN},     KEEP_MATRIX,    TOP(tower.merger.gate),   FP8_NEVER, UNIT},
{IN_TOWER,   "merger.up_proj.weight",               {MERGER, HIDDEN},     KEEP_MATRIX,    TOP(tower.merger.up),     FP8_NEVER, UNIT},
{IN_TOWER,   "merger.down_proj.weight",             {HIDDEN, MERGER},     KEEP_MATRIX,    TOP(tower.merger.down),   FP8_NEVER, UNIT},
};

/* clang-format on */

static tensor_shape shape_of(const tensor_rule *rule, const model_config *c)
{
    const int32_t sizes[N_SIZES] = {
        [ONE] = 1,
        [THREE] = 3,
        [VOCAB] = c->vocab_size,
        [HIDDEN] = c->hidden_size,
        [HIDDEN_2] = 2 * c->hidden_size,
        [STREAMS] = c->residual.n_streams * c->hidden_size,
        [MIXES] = c->residual.n_streams * (2 + c->residual.n_streams),
        [KDA_HEADS] = c->kda.n_heads,
        [KDA_HEAD] = c->kda.head_dim,
        [KDA_ALL] = c->kda.n_heads * c->kda.head_dim,
        [TAPS] = c->kda.n_taps,
        [Q_RANK] = c->mla.q_rank,
        [KV_RANK] = c->mla.kv_rank,
        [KV_ROW] = c->mla.kv_rank + c->mla.rope_dim,
        [Q_ALL] = c->mla.n_heads * (c->mla.nope_dim + c->mla.rope_dim),
        [KV_ALL] = c->mla.n_heads * (c->mla.nope_dim + c->mla.v_dim),
        [V_ALL] = c->mla.n_heads * c->mla.v_dim,
        [IDX_HEADS] = c->indexer.n_heads,
        [IDX_HEAD] = c->indexer.head_dim,
        [IDX_ALL] = c->indexer.n_heads * c->indexer.head_dim,
        [POOL] = c->indexer.pool,
        [GQA_HEAD] = c->gqa.head_dim,
        [GQA_Q] = c->gqa.n_heads * c->gqa.head_dim,
        [GQA_KV] = c->gqa.n_kv_heads * c->gqa.head_dim,
        [DENSE] = c->dense_width,
        [EXPERTS] = c->moe.n_experts,
        [ROUTED] = c->moe.width,
        [SHARED] = c->moe.shared_width,
        [V_WIDTH] = c->tower.width,
        [V_QKV] = 3 * c->tower.width,
        [V_HEAD] = c->tower.width / MAX(c->tower.n_heads, 1),
        [V_MLP] = c->tower.mlp_width,
        [MERGER] = c->tower.merger_width,
        [FRAMES] = c->tower.n_frames,
        [PATCH] = c->tower.patch_side,
        [MERGE] = c->tower.merge,
    };
    tensor_shape shape = {0};
    for (size_t i = 0; i < COUNT_OF(rule->shape) && rule->shape[i] != NO_SIZE; i++)
        shape.sizes[shape.rank++] = sizes[rule->shape[i]];
    return shape;
}

static weight_format implied_format(const tensor_rule *rule, const model_config *c)
{
    const declared_formats *declared = &c->formats;
    if (rule->keeping == KEEP_EXPERTS)
        return rule->shape[1] == ROUTED ? declared->experts_down : declared->experts;
    if (declared->matrices == FORMAT_FP8_BLOCK)
        return rule->fp8 >= (c->architecture == ARCHITECTURE_DSA ? FP8_DSA : FP8_ALL) ? FORMAT_FP8_BLOCK
                                                                                      : FORMAT_BF16;
    bool is_large = rule->fp8 != FP8_NEVER || rule->scope == IN_HEAD || rule->keeping == KEEP_EMBEDDING;
    return is_large ? declared->matrices : FORMAT_BF16;
}

/* A tensor is split along the one of its sizes that grows with the heads or with a block's inner width. */
static void find_split(model_tensor *t, const tensor_rule *rule)
{
    static const split_set by_size[N_SIZES] = {
        [KDA_HEADS] = SPLIT_KDA, [KDA_ALL] = SPLIT_KDA,   [Q_ALL] = SPLIT_MLA,  [KV_ALL] = SPLIT_MLA,
        [V_ALL] = SPLIT_MLA,     [GQA_Q] = SPLIT_GQA,     [GQA_KV] = SPLIT_GQA, [DENSE] = SPLIT_DENSE,
        [SHARED] = SPLIT_SHARED, [ROUTED] = SPLIT_ROUTED,
    };
    t->splits_columns = by_size[rule->shape[1]] != SPLIT_NONE;
    t->split = rule->scope == IN_HEAD ? SPLIT_HEAD : by_size[rule->shape[t->splits_columns]];
    t->has_kv_heads = rule->shape[0] == GQA_KV;
}

static void add_scopes(tensor_list *list, const model_config *c, int32_t layer, const bool has[N_SCOPES])
{
    list->items = xrealloc(list->items, list->count + COUNT_OF(rules), sizeof *list->items);
    for (const tensor_rule *rule = rules; rule < rules + COUNT_OF(rules); rule++) {
        if (!has[rule->scope])
            continue;
        list->items[list->count++] = (model_tensor){
            .name = rule->name,
            .layer = layer,
            .is_in_tower = rule->scope >= IN_TOWER,
            .keeping = rule->keeping,
            .field = rule->field,
            .shape = shape_of(rule, c),
            .n_parts = rule->keeping == KEEP_EXPERTS ? c->moe.n_experts
                       : rule->keeping == KEEP_TAPS  ? 3
                                                     : 1,
            .may_become_fp8 = rule->fp8 != FP8_NEVER,
            .stored_format = implied_format(rule, c),
            .dummy = rule->dummy,
        };
        find_split(&list->items[list->count - 1], rule);
    }
}

static void add_layer(tensor_list *list, const model_config *c, int32_t layer)
{
    layer_config kind = config_layer(c, layer);
    bool is_mtp = layer >= c->n_layers;
    const bool has[N_SCOPES] = {
        [IN_LAYER] = true,
        [IN_MHC] = c->residual.n_streams > 1 && !is_mtp,
        [IN_KDA] = kind.mixer == MIXER_KDA,
        [IN_MLA] = kind.mixer == MIXER_MLA,
        [IN_INDEXER] = kind.has_indexer,
        [IN_POOLS] = kind.has_indexer && c->architecture == ARCHITECTURE_FLASH,
        [IN_GQA] = kind.mixer == MIXER_GQA,
        [IN_QK_NORM] = kind.mixer == MIXER_GQA && c->gqa.has_norms,
        [IN_DENSE] = kind.feed_forward == FEED_FORWARD_DENSE,
        [IN_MOE] = kind.feed_forward == FEED_FORWARD_EXPERTS,
        [IN_MTP] = is_mtp,
    };
    add_scopes(list, c, layer, has);
}

void tensors_add_model(tensor_list *list, const model_config *config, bool has_head)
{
    add_scopes(list, config, NO_LAYER, (const bool[N_SCOPES]){[IN_MODEL] = true, [IN_HEAD] = has_head});
    for (int32_t layer = 0; layer < config_count_layers(config); layer++)
        add_layer(list, config, layer);
}

void tensors_add_mtp_layer(tensor_list *list, const model_config *config, int32_t layer)
{
    add_layer(list, config, layer);
}

void tensors_add_tower(tensor_list *list, const model_config *config)
{
    add_scopes(list, config, NO_LAYER, (const bool[N_SCOPES]){[IN_TOWER] = true});
    for (int32_t block = 0; block < config->tower.depth; block++)
        add_scopes(list, config, block,
                   (const bool[N_SCOPES]){[IN_BLOCK] = true, [IN_BIASES] = config->tower.has_biases});
}

void tensor_list_free(tensor_list *list)
{
    for (size_t i = 0; i < list->count; i++)
        free(list->items[i].stored);
    free(list->items);
    *list = (tensor_list){0};
}
