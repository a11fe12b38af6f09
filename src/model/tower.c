#include "model/tower.h"

#include "model/blocks.h"
#include "ops/carver.h"

#include <stdlib.h>

/* The embeddings are a ring with room for this many of the largest pictures, since a prompt may take many
 * steps to read one while others do the same. */
enum { CACHED_LARGEST = 3, MAX_CACHED = 64 };

/* Other engines force this in the blocks, as the value that training used, whatever the config says. */
static const float BLOCK_NORM_EPS = 1e-6F;
static const float LAYER_NORM_EPS = 1e-5F;

typedef struct {
    prefix_key digest;
    int32_t first, n_tokens; /* in the ring; no tokens once they are overwritten */
} cached_picture;

struct tower {
    const tower_config *config;
    const tower_weights *weights;
    dispatcher *ops;
    int32_t max_tokens;

    uint8_t *memory, *pixels;
    float *residual, *output;
    void *x, *wide, *up, *embeddings;
    int32_t *counting; /* [the ring's tokens]: 0, 1, 2 and so on */
    size_t n_bytes;

    cached_picture cached[MAX_CACHED];
    uint64_t n_encoded;
    int32_t ring_end;
};

/* ---- Memory ---- */

static int32_t ring_tokens(const tower *t)
{
    return CACHED_LARGEST * t->max_tokens;
}

static size_t value_bytes(const tower *t)
{
    return (size_t)dtype_bytes(dispatcher_activations(t->ops));
}

static void lay_out(tower *t)
{
    const tower_config *c = t->config;
    int64_t n_tokens = t->max_tokens, n_patches = n_tokens * tower_token_patches(c);
    int64_t n_narrow = MAX(n_patches * c->width, n_tokens * c->out_width);
    int64_t widest = MAX(MAX(3 * c->width, c->mlp_width), t->weights->patch.weight.n_in);
    carver room = {t->memory, 0};
    t->pixels = carve(&room, 1, tower_pixel_bytes(c, t->max_tokens));
    t->residual = carve(&room, n_patches * c->width, sizeof *t->residual);
    t->x = carve(&room, n_narrow, value_bytes(t));
    t->output = carve(&room, n_narrow, sizeof *t->output);
    t->wide = carve(&room, n_patches * widest, value_bytes(t));
    t->up = carve(&room, n_patches * c->mlp_width, value_bytes(t));
    t->embeddings = carve(&room, (int64_t)ring_tokens(t) * c->out_width, value_bytes(t));
    t->counting = carve(&room, ring_tokens(t), sizeof *t->counting);
    t->n_bytes = room.n_bytes;
}

tower *tower_create(const tower_config *config, const tower_weights *weights, dispatcher *ops,
                    int32_t max_tokens)
{
    tower *t = xmalloc(sizeof *t);
    *t = (tower){config, weights, ops, .max_tokens = max_tokens};
    lay_out(t);
    return t;
}

void tower_free(tower *t)
{
    if (t)
        device_free(dispatcher_device(t->ops), t->memory);
    free(t);
}

size_t tower_bytes(const tower *t)
{
    return t->n_bytes;
}

bool tower_allocate(tower *t, error *err)
{
    device *dev = dispatcher_device(t->ops);
    t->memory = device_alloc(dev, t->n_bytes, err);
    if (!t->memory)
        return error_prefix(err, "the activations of a picture of %d tokens", t->max_tokens);
    lay_out(t);
    int32_t *counting = xcalloc((size_t)ring_tokens(t), sizeof *counting);
    for (int32_t i = 0; i < ring_tokens(t); i++)
        counting[i] = i;
    device_upload(dev, t->counting, counting, (size_t)ring_tokens(t) * sizeof *counting);
    free(counting);
    return true;
}

/* ---- The forward pass ---- */

static void project(const tower *t, int32_t n_rows, matrix weight, const void *x)
{
    op_linear(t->ops, &(linear_args){n_rows, 1, {dense_to_f32(weight, x, t->output)}});
}

/* Of the output and its bias. */
static add_norm_args addition(const tower *t, int32_t n_rows, const float *bias, const float *norm)
{
    return (add_norm_args){n_rows,
                           t->config->width,
                           t->output,
                           t->residual,
                           t->x,
                           bias,
                           norm,
                           .n_interleaved = 1,
                           .norm_eps = BLOCK_NORM_EPS};
}

static void embed_patches(const tower *t, int32_t n_rows, patch_order order)
{
    const tower_config *c = t->config;
    matrix weight = t->weights->patch.weight;
    patches_args patches = {
        n_rows, t->pixels, t->wide, order, c->patch_side, c->n_frames, .out_stride = weight.n_in};
    memcpy(patches.mean, c->mean, sizeof c->mean);
    memcpy(patches.deviation, c->deviation, sizeof c->deviation);
    op_patches(t->ops, &patches);
    project(t, n_rows, weight, t->wide);
}

/* It starts with the output of what came before still to be added, and ends likewise. */
static void run_block(const tower *t, int32_t n_rows, patch_order order, int32_t index)
{
    const tower_config *c = t->config;
    const tower_block_weights *w = &t->weights->blocks[index];
    add_norm_args entry =
        addition(t, n_rows, index > 0 ? w[-1].down.bias : t->weights->patch.bias, w->attention_norm);
    entry.is_first = index == 0;
    op_add_norm(t->ops, &entry);
    op_linear(t->ops, &(linear_args){n_rows, 1, {dense(w->qkv.weight, t->x, t->wide)}});
    op_patch_attend(t->ops,
                    &(patch_attend_args){n_rows, t->wide, t->x, w->qkv.bias, w->q_norm, w->k_norm, order,
                                         c->n_heads, c->width / c->n_heads, c->rope_theta, c->norm_eps});
    project(t, n_rows, w->out.weight, t->x);

    add_norm_args middle = addition(t, n_rows, w->out.bias, w->mlp_norm);
    op_add_norm(t->ops, &middle);
    op_linear(
        t->ops,
        &(linear_args){n_rows, 2, {dense(w->gate.weight, t->x, t->wide), dense(w->up.weight, t->x, t->up)}});
    op_bias(t->ops, &(bias_args){n_rows, c->mlp_width, t->wide, t->up, w->gate.bias, w->up.bias,
                                 c->swiglu_limit, NULL});
    project(t, n_rows, w->down.weight, t->wide);
}

static void merge_patches(const tower *t, int32_t n_tokens, void *out)
{
    const tower_config *c = t->config;
    const tower_weights *w = t->weights;
    add_norm_args last =
        addition(t, n_tokens * tower_token_patches(c), w->blocks[c->depth - 1].down.bias, w->final_norm);
    last.n_interleaved = tower_token_patches(c);
    last.norm_eps = c->norm_eps;
    op_add_norm(t->ops, &last);
    project(t, n_tokens, w->downsample.weight, t->x);
    op_bias(t->ops,
            &(bias_args){n_tokens, c->out_width, t->x, .bias = w->downsample.bias, .sums = t->output});
    project(t, n_tokens, w->projection, t->x);
    op_norm_gelu(t->ops, &(norm_gelu_args){n_tokens, c->out_width, t->output, t->x, w->merger_norm,
                                           w->merger_norm_bias, LAYER_NORM_EPS});
    op_mlp(t->ops,
           &(mlp_args){n_tokens, t->x, out, w->merger.gate, w->merger.up, w->merger.down, c->swiglu_limit});
}

static void encode(const tower *t, picture_grid grid, void *out)
{
    int32_t n_rows = grid_tokens(grid) * tower_token_patches(t->config);
    patch_order order = {grid.columns, t->config->merge};
    embed_patches(t, n_rows, order);
    for (int32_t block = 0; block < t->config->depth; block++)
        run_block(t, n_rows, order, block);
    merge_patches(t, grid_tokens(grid), out);
}

static matrix embedding_table(const tower *t)
{
    weight_format format = dispatcher_activations(t->ops) == DTYPE_F32 ? FORMAT_F32 : FORMAT_BF16;
    return (matrix){format, ring_tokens(t), t->config->out_width, t->embeddings, NULL};
}

static void plan_picture(void *user, int32_t n_tokens)
{
    const tower *t = user;
    encode(t, (picture_grid){n_tokens, 1}, NULL);
    op_embed(t->ops, &(embed_args){.batch.n_rows = n_tokens, .table = embedding_table(t), .n_streams = 1});
}

void tower_plan(tower *t)
{
    dispatcher_plan_rows(t->ops, t->max_tokens, plan_picture, t);
}

/* ---- The cache. The device's stream orders its uses, so anything may be overwritten at any time. ---- */

static const cached_picture *make_room(tower *t, const picture *p)
{
    int32_t n_tokens = grid_tokens(p->grid),
            first = t->ring_end + n_tokens <= ring_tokens(t) ? t->ring_end : 0;
    t->ring_end = first + n_tokens;
    for (cached_picture *old = t->cached; old < t->cached + MAX_CACHED; old++)
        if (old->first < t->ring_end && first < old->first + old->n_tokens)
            old->n_tokens = 0;
    cached_picture *entry = &t->cached[t->n_encoded++ % MAX_CACHED];
    *entry = (cached_picture){p->digest, first, n_tokens};
    return entry;
}

static const cached_picture *find_or_encode(tower *t, const picture *p)
{
    for (const cached_picture *known = t->cached; known < t->cached + MAX_CACHED; known++)
        if (known->n_tokens > 0 && memcmp(&known->digest, &p->digest, sizeof p->digest) == 0)
            return known;
    INVARIANT(p->n_bytes > 0 && grid_tokens(p->grid) <= t->max_tokens);
    const cached_picture *entry = make_room(t, p);
    device_upload(dispatcher_device(t->ops), t->pixels, p->pixels, p->n_bytes);
    encode(t, p->grid,
           (uint8_t *)t->embeddings + (size_t)entry->first * (size_t)t->config->out_width * value_bytes(t));
    return entry;
}

void tower_embed(tower *t, picture_rows rows, const embed_args *text)
{
    size_t row_bytes = (size_t)text->n_streams * (size_t)t->config->out_width * value_bytes(t);
    embed_args seen = {
        .batch = {.n_rows = rows.n_tokens, .rows = text->batch.rows + rows.first_row},
        .streams = (uint8_t *)text->streams + (size_t)rows.first_row * row_bytes,
        .tokens = t->counting + find_or_encode(t, rows.of)->first + rows.first_token,
        .table = embedding_table(t),
        .n_streams = text->n_streams,
    };
    op_embed(t->ops, &seen);
}

uint64_t tower_count_encoded(const tower *t)
{
    return t->n_encoded;
}
