#include "model/layers/parallel_attention.h"

#include "model/layers/gathered_cache.h"
#include "model/layers/token_split.h"
#include "ops/communicator.h"

/* Attention by shard takes this many tokens at a time, since its buffers grow with the number of ranks. */
enum { SHARD_TILE_TOKENS = 1024 };

static bool is_by_shard(const model_config *config)
{
    return config_kv_shard(config).size > 1;
}

static bool selects_by_token(const model_config *config, int32_t n_tokens)
{
    return !is_by_shard(config) && config->parallel.is_split[SPLIT_MLA] && splits_tokens(config, n_tokens);
}

static bool attends_by_token(const forward_pass *pass)
{
    return selects_by_token(pass->config, pass->batch.n_tokens) && !pass->comms->is_tp_slow;
}

/* ---- Buffers ---- */

static void lay_out_candidates(candidate_buffers *b, token_allocator *memory, const model_config *config)
{
    int64_t n_best = config->checkpoint.indexer.top_k / config->checkpoint.indexer.pool;
    b->own_info = bump_alloc(&memory->memory, memory->n_tokens, sizeof *b->own_info);
    memory->n_tokens = MIN(memory->n_tokens, SHARD_TILE_TOKENS);
    b->keys = token_alloc_ints(memory, n_best);
    b->logits = token_alloc_floats(memory, n_best);
    b->counts = token_alloc_ints(memory, 1);
    memory->n_tokens *= config_kv_shard(config).size;
    b->all_keys = token_alloc_ints(memory, n_best);
    b->all_logits = token_alloc_floats(memory, n_best);
}

void parallel_attention_lay_out(mla_buffers *b, token_allocator *memory, const model_config *config)
{
    const mla_config *c = &config->checkpoint.mla;
    int64_t n_heads = config_local_heads(config, SPLIT_MLA).count;
    if (!is_by_shard(config) && !selects_by_token(config, (int32_t)memory->n_tokens))
        return;
    b->exchange.own_rope = token_alloc(memory, n_heads * c->rope_dim);
    if (is_by_shard(config)) {
        gathered_cache_lay_out(&b->gathered, memory, config);
        int64_t n_rows_by_token = b->gathered.max_pages > 0 ? memory->n_tokens : 0;
        lay_out_candidates(&b->candidates, memory, config);
        memory->n_tokens = MAX(memory->n_tokens, n_rows_by_token);
    }
    for (int i = 0; i < 2; i++) {
        b->exchange.latents[i] = token_alloc(memory, n_heads * c->kv_rank);
        b->exchange.ropes[i] = token_alloc(memory, n_heads * c->rope_dim);
        b->exchange.lse[i] = token_alloc_floats(memory, n_heads);
    }
}

/* ---- Exchanging rows ---- */

/* A run of tensor-parallel ranks that work for each other. The lists have an entry for every tensor-parallel
 * rank, which is empty outside the group, so the group needs no communicator of its own. */
typedef struct {
    int32_t size;
    token_range own;                     /* the tokens that this rank works on */
    token_range tokens[MAX_GROUP_RANKS]; /* those that each rank works on */
    token_range rows[MAX_GROUP_RANKS];   /* each rank's rows for this rank's tokens, in an exchange buffer */
} exchange_group;

static token_range part_of_rank(const model_config *config, token_range divided, int32_t tp_rank)
{
    token_range part = tokens_of_rank(config, divided.count, tp_rank);
    part.first += divided.first;
    return part;
}

static exchange_group group_by_token(const forward_pass *pass, token_range divided)
{
    const model_config *config = pass->config;
    exchange_group group = {.size = config->parallel.tp_size,
                            .own = part_of_rank(config, divided, config->parallel.tp_rank)};
    for (int32_t rank = 0; rank < group.size; rank++) {
        group.tokens[rank] = part_of_rank(config, divided, rank);
        group.rows[rank] = (token_range){.first = rank * group.own.count, .count = group.own.count};
    }
    return group;
}

static exchange_group group_by_shard(const forward_pass *pass, token_range tile)
{
    kv_shard own = config_kv_shard(pass->config);
    int32_t first_rank = pass->config->parallel.tp_rank - own.rank;
    exchange_group group = {.size = own.size, .own = tile};
    for (int32_t i = 0; i < group.size; i++) {
        group.tokens[first_rank + i] = tile;
        group.rows[first_rank + i] = (token_range){.first = i * tile.count, .count = tile.count};
    }
    return group;
}

/* A tensor to move, and the size of one rank's part of a token. One whose rows are empty is left out. */
typedef struct {
    const void *from;
    void *to;
    int32_t row_bytes;
} moved_rows;

static void exchange(const forward_pass *pass, const token_range *sent, const token_range *received,
                     moved_rows first, moved_rows second)
{
    op_all_to_all(pass->ops, &(all_to_all_args){.n_tokens = pass->batch.n_tokens,
                                                .n_parts = second.row_bytes > 0 ? 2 : 1,
                                                .ranks = block_tp_group(pass->config, pass->comms),
                                                .sent = sent,
                                                .received = received,
                                                .parts = {{first.from, first.to, first.row_bytes},
                                                          {second.from, second.to, second.row_bytes}}});
}

/* An all-to-all moves [rank, token, row], while attention takes [token, rank, row] as all of a token's heads.
 */
typedef enum { TO_TOKEN_MAJOR, TO_RANK_MAJOR } transposition;

static block_copy transposed(const exchange_group *group, transposition way, moved_rows rows)
{
    int64_t row_bytes = rows.row_bytes;
    strided_blocks rank_major = {.token_stride = row_bytes, .block_stride = group->own.count * row_bytes};
    strided_blocks token_major = {.token_stride = group->size * row_bytes, .block_stride = row_bytes};
    block_copy copy = {.from = way == TO_TOKEN_MAJOR ? rank_major : token_major,
                       .to = way == TO_TOKEN_MAJOR ? token_major : rank_major,
                       .n_blocks = group->size,
                       .block_bytes = rows.row_bytes};
    copy.from.base = (void *)rows.from;
    copy.to.base = rows.to;
    return copy;
}

static void transpose(const forward_pass *pass, const exchange_group *group, transposition way,
                      moved_rows first, moved_rows second)
{
    op_copy_blocks(pass->ops, &(copy_blocks_args){
                                  .n_tokens = group->own.count,
                                  .n_parts = second.row_bytes > 0 ? 2 : 1,
                                  .parts = {transposed(group, way, first), transposed(group, way, second)}});
}

static token_range tile_from(int32_t first, int32_t end)
{
    return (token_range){.first = first, .count = MIN(SHARD_TILE_TOKENS, end - first)};
}

/* ---- Selecting ---- */

token_range parallel_attention_indexed_tokens(const forward_pass *pass)
{
    const model_config *config = pass->config;
    int32_t n_tokens = pass->batch.n_tokens;
    return selects_by_token(config, n_tokens) ? tokens_of_rank(config, n_tokens, config->parallel.tp_rank)
                                              : (token_range){.count = n_tokens};
}

/* Whether some token may have more keys than it selects. If none has, `select` reads no query. */
static bool needs_logits(const forward_pass *pass)
{
    const indexer_config *c = &pass->config->checkpoint.indexer;
    return pass->batch.max_length / c->pool > c->top_k / c->pool;
}

void parallel_attention_prepare_select(const forward_pass *pass)
{
    if (is_by_shard(pass->config) && needs_logits(pass))
        op_shard_batch(pass->ops, &(shard_batch_args){.batch = pass->batch,
                                                      .own_info = pass->buffers->mla.candidates.own_info,
                                                      .shard = config_kv_shard(pass->config),
                                                      .pool = pass->config->checkpoint.indexer.pool});
}

/* Narrows a selection to some of its tokens, whose queries it has among all the others. */
static select_args select_only(const forward_pass *pass, select_args args, token_range tokens)
{
    args.batch = batch_slice(args.batch, tokens);
    args.queries = block_row(args.queries, tokens.first, block_bytes(pass, args.n_heads * args.width));
    args.weights = block_row(args.weights, tokens.first, args.n_heads * (int64_t)sizeof(float));
    return args;
}

/* The best keys of all are among the best of each shard. This finds those, gives every rank all of them, and
 * returns how many each rank has room for. */
static int32_t gather_candidates(const forward_pass *pass, select_args args, token_range tile)
{
    const candidate_buffers *b = &pass->buffers->mla.candidates;
    args.batch.token_info = b->own_info;
    args.batch.max_length = CEIL_DIV(args.batch.max_length, PAGE_TOKENS) * args.cache.rows_per_page;
    args = select_only(pass, args, tile);
    args.top_k = MIN(args.top_k / args.pool, args.batch.max_length);
    args.pool = 1;
    args.max_selected = args.top_k;
    args.positions = b->keys;
    args.counts = b->counts;
    args.has_logits = true;
    args.logits = b->logits;
    op_select(pass->ops, &args);

    exchange_group group = group_by_shard(pass, (token_range){.count = tile.count});
    int32_t row_bytes = args.top_k * (int32_t)sizeof(float);
    exchange(pass, group.tokens, group.rows, (moved_rows){b->keys, b->all_keys, row_bytes},
             (moved_rows){b->logits, b->all_logits, row_bytes});
    return args.top_k;
}

/* Points the selection at a later token. */
static int32_t *positions_from(const forward_pass *pass, int32_t token)
{
    return block_row(pass->buffers->selected, token, pass->buffers->max_selected * (int64_t)sizeof(int32_t));
}

static int32_t *counts_from(const forward_pass *pass, int32_t token)
{
    return block_row(pass->buffers->n_selected, token, sizeof(int32_t));
}

static void select_by_shard(const forward_pass *pass, select_args whole, token_range tile)
{
    int32_t n_candidates = needs_logits(pass) ? gather_candidates(pass, whole, tile) : 0;
    op_merge_topk(pass->ops, &(merge_topk_args){.batch = batch_slice(whole.batch, tile),
                                                .keys = pass->buffers->mla.candidates.all_keys,
                                                .logits = pass->buffers->mla.candidates.all_logits,
                                                .positions = positions_from(pass, tile.first),
                                                .counts = counts_from(pass, tile.first),
                                                .shard = config_kv_shard(pass->config),
                                                .n_candidates = n_candidates,
                                                .pool = whole.pool,
                                                .top_k = whole.top_k,
                                                .max_selected = whole.max_selected});
}

/* A rank's selection for its own tokens follows that of the tokens that go by shard. */
static void select_in_gathered_cache(const forward_pass *pass, select_args args, token_range divided)
{
    args.batch = gathered_cache_batch(pass);
    args.cache = gathered_cache_index_keys(pass, args.cache);
    args.positions = positions_from(pass, divided.first);
    args.counts = counts_from(pass, divided.first);
    args = select_only(pass, args, part_of_rank(pass->config, divided, pass->config->parallel.tp_rank));
    op_select(pass->ops, &args);
}

/* Ranks that go on to attend for all tokens all-gather the selection. */
static void select_by_token(const forward_pass *pass, select_args args)
{
    token_range own = parallel_attention_indexed_tokens(pass);
    args.batch = batch_slice(args.batch, own);
    args.weights = block_row(args.weights, own.first, args.n_heads * (int64_t)sizeof(float));
    if (attends_by_token(pass)) {
        op_select(pass->ops, &args);
        return;
    }
    int32_t n_rows = tokens_per_rank(pass->config, pass->batch.n_tokens);
    args.positions = positions_from(pass, pass->config->parallel.tp_rank * n_rows);
    args.counts = counts_from(pass, pass->config->parallel.tp_rank * n_rows);
    op_select(pass->ops, &args);
    op_gather(pass->ops,
              &(gather_args){.n_tokens = n_rows,
                             .n_parts = 2,
                             .ranks = block_tp_group(pass->config, pass->comms),
                             .parts = {{args.positions, pass->buffers->selected,
                                        args.max_selected * (int32_t)sizeof(int32_t)},
                                       {args.counts, pass->buffers->n_selected, sizeof(int32_t)}}});
}

void parallel_attention_select(const forward_pass *pass, select_args whole)
{
    if (is_by_shard(pass->config)) {
        token_range gathering = gathered_cache_tokens(pass);
        for (int32_t first = 0; first < gathering.first; first += SHARD_TILE_TOKENS)
            select_by_shard(pass, whole, tile_from(first, gathering.first));
        if (gathering.count > 0)
            select_in_gathered_cache(pass, whole, gathering);
    } else if (attends_by_token(pass) ||
               (selects_by_token(pass->config, whole.batch.n_tokens) && needs_logits(pass))) {
        select_by_token(pass, whole);
    } else {
        op_select(pass->ops, &whole);
    }
}

/* ---- Attending ---- */

/* Leaves out the channels between the heads' rotary parts, which need not travel. */
static void compact_rope(const forward_pass *pass, const attend_args *whole)
{
    int64_t head_stride = block_bytes(pass, whole->q_rope_stride);
    int64_t rope_bytes = block_bytes(pass, whole->rope_width);
    block_copy copy = {.from = {(void *)whole->q_rope, whole->n_heads * head_stride, head_stride},
                       .to = {pass->buffers->mla.exchange.own_rope, whole->n_heads * rope_bytes, rope_bytes},
                       .n_blocks = whole->n_heads,
                       .block_bytes = (int32_t)rope_bytes};
    if (rope_bytes > 0)
        op_copy_blocks(pass->ops,
                       &(copy_blocks_args){.n_tokens = whole->batch.n_tokens, .n_parts = 1, .parts = {copy}});
}

static int32_t latent_row_bytes(const forward_pass *pass, const attend_args *whole)
{
    return block_bytes(pass, whole->n_heads * whole->kv_rank);
}

static int32_t lse_row_bytes(const attend_args *whole)
{
    return whole->has_lse ? whole->n_heads * (int32_t)sizeof(float) : 0;
}

/* Attends with the whole group's heads for this rank's tokens, and leaves the results, rank by rank, in the
 * second of each pair of buffers. */
static void attend_for_group(const forward_pass *pass, const exchange_group *group, attend_args args)
{
    const head_exchange_buffers *b = &pass->buffers->mla.exchange;
    moved_rows latents = {b->latents[0], b->latents[1], latent_row_bytes(pass, &args)};
    moved_rows ropes = {b->ropes[0], b->ropes[1], block_bytes(pass, args.n_heads * args.rope_width)};
    moved_rows lse = {b->lse[0], b->lse[1], lse_row_bytes(&args)};
    exchange(pass, group->tokens, group->rows, (moved_rows){args.q_latent, b->latents[0], latents.row_bytes},
             (moved_rows){b->own_rope, b->ropes[0], ropes.row_bytes});
    transpose(pass, group, TO_TOKEN_MAJOR, latents, ropes);

    args.batch = batch_slice(args.batch, group->own);
    args.n_heads *= group->size;
    args.q_latent = b->latents[1];
    args.q_rope = b->ropes[1];
    args.q_rope_stride = args.rope_width;
    args.out = b->latents[0];
    args.lse = b->lse[0];
    op_attend(pass->ops, &args);
    transpose(pass, group, TO_RANK_MAJOR, latents, lse);
}

static void attend_by_token(const forward_pass *pass, attend_args whole, token_range divided)
{
    exchange_group group = group_by_token(pass, divided);
    whole.positions = positions_from(pass, divided.first);
    whole.counts = counts_from(pass, divided.first);
    attend_for_group(pass, &group, whole);
    moved_rows results = {pass->buffers->mla.exchange.latents[1], whole.out, latent_row_bytes(pass, &whole)};
    exchange(pass, group.rows, group.tokens, results, (moved_rows){0});
}

static void attend_to_gathered_cache(const forward_pass *pass, attend_args args, token_range divided)
{
    args.batch = gathered_cache_batch(pass);
    args.cache = gathered_cache_latents(pass, args.cache);
    attend_by_token(pass, args, divided);
}

static void attend_by_shard(const forward_pass *pass, attend_args args, token_range tile)
{
    const head_exchange_buffers *b = &pass->buffers->mla.exchange;
    exchange_group group = group_by_shard(pass, tile);
    int32_t row_bytes = latent_row_bytes(pass, &args);
    /* merge_topk lists a rank's rows as the first of a whole page, and the kernels read no other row. */
    args.cache.rows_per_page = PAGE_TOKENS;
    args.positions = positions_from(pass, tile.first);
    args.counts = counts_from(pass, tile.first);
    args.has_lse = true;
    attend_for_group(pass, &group, args);

    exchange(pass, group.rows, group.rows, (moved_rows){b->latents[1], b->latents[0], row_bytes},
             (moved_rows){b->lse[1], b->lse[0], lse_row_bytes(&args)});
    op_merge_lse(pass->ops, &(merge_lse_args){.n_tokens = tile.count,
                                              .n_parts = group.size,
                                              .n_heads = args.n_heads,
                                              .width = args.kv_rank,
                                              .parts = b->latents[0],
                                              .lse = b->lse[0],
                                              .out = block_row(args.out, tile.first, row_bytes)});
}

void parallel_attention_attend(const forward_pass *pass, attend_args whole)
{
    if (is_by_shard(pass->config)) {
        compact_rope(pass, &whole);
        token_range gathering = gathered_cache_tokens(pass);
        for (int32_t first = 0; first < gathering.first; first += SHARD_TILE_TOKENS)
            attend_by_shard(pass, whole, tile_from(first, gathering.first));
        if (gathering.count > 0)
            attend_to_gathered_cache(pass, whole, gathering);
    } else if (attends_by_token(pass)) {
        compact_rope(pass, &whole);
        attend_by_token(pass, whole, (token_range){.count = whole.batch.n_tokens});
    } else {
        whole.has_old_keys = true; /* the queries have been projected since */
        op_attend(pass->ops, &whole);
    }
}
