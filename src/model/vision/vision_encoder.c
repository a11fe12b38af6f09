#include "model/vision/vision_encoder.h"

#include "model/layers/projection.h"
#include "ops/bump_allocator.h"

#include <stdlib.h>

/* Embeddings are cached in a ring with room for three of the largest images. Chunked prefill may take many
 * steps to get through one image, and other requests may be doing the same meanwhile. */
enum { CACHED_LARGEST = 3, MAX_CACHED = 64 };

/* As in vLLM, the blocks' norms use the epsilon of training, whatever the config says. */
static const float BLOCK_NORM_EPS = 1e-6F;
static const float LAYER_NORM_EPS = 1e-5F;

typedef struct {
    block_hash digest;
    int32_t first, n_tokens; /* its place in the ring; n_tokens becomes 0 when it is evicted */
} cached_image;

struct vision_encoder {
    const vision_config *config;
    const vision_weights *weights;
    dispatcher *ops;
    int32_t max_tokens;

    uint8_t *memory, *pixels;
    float *residual, *output;
    void *x, *wide, *up, *embeddings;
    int32_t *ring_indices; /* [the ring's tokens]: 0, 1, 2 and so on */
    size_t n_bytes;

    cached_image cached[MAX_CACHED];
    uint64_t n_encoded;
    int32_t ring_end;
};

/* ---- Memory ---- */

static int32_t ring_tokens(const vision_encoder *encoder)
{
    return CACHED_LARGEST * encoder->max_tokens;
}

static size_t value_bytes(const vision_encoder *encoder)
{
    return (size_t)dtype_bytes(dispatcher_activations(encoder->ops));
}

static void lay_out(vision_encoder *encoder)
{
    const vision_config *c = encoder->config;
    int64_t n_tokens = encoder->max_tokens, n_patches = n_tokens * vision_token_patches(c);
    int64_t n_narrow = MAX(n_patches * c->width, n_tokens * c->out_width);
    int64_t widest = MAX(MAX(3 * c->width, c->mlp_width), encoder->weights->patch.weight.n_in);
    bump_allocator room = {encoder->memory, 0};
    encoder->pixels = bump_alloc(&room, 1, vision_pixel_bytes(c, encoder->max_tokens));
    encoder->residual = bump_alloc(&room, n_patches * c->width, sizeof *encoder->residual);
    encoder->x = bump_alloc(&room, n_narrow, value_bytes(encoder));
    encoder->output = bump_alloc(&room, n_narrow, sizeof *encoder->output);
    encoder->wide = bump_alloc(&room, n_patches * widest, value_bytes(encoder));
    encoder->up = bump_alloc(&room, n_patches * c->mlp_width, value_bytes(encoder));
    encoder->embeddings =
        bump_alloc(&room, (int64_t)ring_tokens(encoder) * c->out_width, value_bytes(encoder));
    encoder->ring_indices = bump_alloc(&room, ring_tokens(encoder), sizeof *encoder->ring_indices);
    encoder->n_bytes = room.n_bytes;
}

vision_encoder *vision_encoder_create(const vision_config *config, const vision_weights *weights,
                                      dispatcher *ops, int32_t max_tokens)
{
    vision_encoder *encoder = xmalloc(sizeof *encoder);
    *encoder = (vision_encoder){config, weights, ops, .max_tokens = max_tokens};
    lay_out(encoder);
    return encoder;
}

void vision_encoder_free(vision_encoder *encoder)
{
    if (encoder)
        device_free(dispatcher_device(encoder->ops), encoder->memory);
    free(encoder);
}

size_t vision_encoder_bytes(const vision_encoder *encoder)
{
    return encoder->n_bytes;
}

bool vision_encoder_allocate(vision_encoder *encoder, error *err)
{
    device *dev = dispatcher_device(encoder->ops);
    encoder->memory = device_alloc(dev, encoder->n_bytes, err);
    if (!encoder->memory)
        return error_prefix(err, "the activations of an image of %d tokens", encoder->max_tokens);
    lay_out(encoder);
    int32_t *ring_indices = xcalloc((size_t)ring_tokens(encoder), sizeof *ring_indices);
    for (int32_t i = 0; i < ring_tokens(encoder); i++)
        ring_indices[i] = i;
    device_upload(dev, encoder->ring_indices, ring_indices,
                  (size_t)ring_tokens(encoder) * sizeof *ring_indices);
    free(ring_indices);
    return true;
}

/* ---- The forward pass ---- */

static void project(const vision_encoder *encoder, int32_t n_rows, matrix weight, const void *x)
{
    op_linear(encoder->ops, &(linear_args){n_rows, 1, {projection_to_f32(weight, x, encoder->output)}});
}

/* The arguments that add the last projection and its bias to the residual, and normalise the sum. */
static add_norm_args addition(const vision_encoder *encoder, int32_t n_rows, const float *bias,
                              const float *norm)
{
    return (add_norm_args){
        n_rows, encoder->config->width, encoder->output,           encoder->residual, encoder->x, bias,
        norm,   .n_interleaved = 1,     .norm_eps = BLOCK_NORM_EPS};
}

static void embed_patches(const vision_encoder *encoder, int32_t n_rows, patch_order order)
{
    const vision_config *c = encoder->config;
    matrix weight = encoder->weights->patch.weight;
    patches_args patches = {n_rows,      encoder->pixels,          encoder->wide, order, c->patch_side,
                            c->n_frames, .out_stride = weight.n_in};
    memcpy(patches.mean, c->mean, sizeof c->mean);
    memcpy(patches.deviation, c->deviation, sizeof c->deviation);
    op_patches(encoder->ops, &patches);
    project(encoder, n_rows, weight, encoder->wide);
}

/* A block starts by adding the previous block's output to the residual, and leaves its own for the next. */
static void run_block(const vision_encoder *encoder, int32_t n_rows, patch_order order, int32_t index)
{
    const vision_config *c = encoder->config;
    const vision_block_weights *w = &encoder->weights->blocks[index];
    add_norm_args entry = addition(
        encoder, n_rows, index > 0 ? w[-1].down.bias : encoder->weights->patch.bias, w->attention_norm);
    entry.is_first = index == 0;
    op_add_norm(encoder->ops, &entry);
    op_linear(encoder->ops,
              &(linear_args){n_rows, 1, {projection_of(w->qkv.weight, encoder->x, encoder->wide)}});
    op_patch_attend(encoder->ops, &(patch_attend_args){n_rows, encoder->wide, encoder->x, w->qkv.bias,
                                                       w->q_norm, w->k_norm, order, c->n_heads,
                                                       c->width / c->n_heads, c->rope_theta, c->norm_eps});
    project(encoder, n_rows, w->out.weight, encoder->x);

    add_norm_args middle = addition(encoder, n_rows, w->out.bias, w->mlp_norm);
    op_add_norm(encoder->ops, &middle);
    op_linear(encoder->ops, &(linear_args){n_rows,
                                           2,
                                           {projection_of(w->gate.weight, encoder->x, encoder->wide),
                                            projection_of(w->up.weight, encoder->x, encoder->up)}});
    op_bias(encoder->ops, &(bias_args){n_rows, c->mlp_width, encoder->wide, encoder->up, w->gate.bias,
                                       w->up.bias, c->swiglu_limit, NULL});
    project(encoder, n_rows, w->down.weight, encoder->wide);
}

static void merge_patches(const vision_encoder *encoder, int32_t n_tokens, void *out)
{
    const vision_config *c = encoder->config;
    const vision_weights *w = encoder->weights;
    add_norm_args last = addition(encoder, n_tokens * vision_token_patches(c),
                                  w->blocks[c->depth - 1].down.bias, w->final_norm);
    last.n_interleaved = vision_token_patches(c);
    last.norm_eps = c->norm_eps;
    op_add_norm(encoder->ops, &last);
    project(encoder, n_tokens, w->downsample.weight, encoder->x);
    op_bias(encoder->ops, &(bias_args){n_tokens, c->out_width, encoder->x, .bias = w->downsample.bias,
                                       .sums = encoder->output});
    project(encoder, n_tokens, w->projection, encoder->x);
    op_norm_gelu(encoder->ops, &(norm_gelu_args){n_tokens, c->out_width, encoder->output, encoder->x,
                                                 w->merger_norm, w->merger_norm_bias, LAYER_NORM_EPS});
    op_mlp(encoder->ops, &(mlp_args){n_tokens, encoder->x, out, w->merger.gate, w->merger.up, w->merger.down,
                                     c->swiglu_limit});
}

static void encode(const vision_encoder *encoder, image_grid grid, void *out)
{
    int32_t n_rows = image_grid_tokens(grid) * vision_token_patches(encoder->config);
    patch_order order = {grid.columns, encoder->config->merge};
    embed_patches(encoder, n_rows, order);
    for (int32_t block = 0; block < encoder->config->depth; block++)
        run_block(encoder, n_rows, order, block);
    merge_patches(encoder, image_grid_tokens(grid), out);
}

static matrix embedding_table(const vision_encoder *encoder)
{
    weight_format format = dispatcher_activations(encoder->ops) == DTYPE_F32 ? FORMAT_F32 : FORMAT_BF16;
    return (matrix){format, ring_tokens(encoder), encoder->config->out_width, encoder->embeddings, NULL};
}

static void plan_image(void *user, int32_t n_tokens)
{
    const vision_encoder *encoder = user;
    encode(encoder, (image_grid){n_tokens, 1}, NULL);
    op_embed(encoder->ops,
             &(embed_args){.batch.n_tokens = n_tokens, .table = embedding_table(encoder), .n_streams = 1});
}

void vision_encoder_plan(vision_encoder *encoder)
{
    dispatcher_plan_batch_sizes(encoder->ops, encoder->max_tokens, plan_image, encoder);
}

/* ---- The cache of embeddings. All reads and writes are on one stream, so an entry may be evicted at once.
 * ---- */

static const cached_image *add_cache_entry(vision_encoder *encoder, const vision_image *p)
{
    int32_t n_tokens = image_grid_tokens(p->grid),
            first = encoder->ring_end + n_tokens <= ring_tokens(encoder) ? encoder->ring_end : 0;
    encoder->ring_end = first + n_tokens;
    for (cached_image *old = encoder->cached; old < encoder->cached + MAX_CACHED; old++)
        if (old->first < encoder->ring_end && first < old->first + old->n_tokens)
            old->n_tokens = 0;
    cached_image *entry = &encoder->cached[encoder->n_encoded++ % MAX_CACHED];
    *entry = (cached_image){p->digest, first, n_tokens};
    return entry;
}

static const cached_image *find_or_encode(vision_encoder *encoder, const vision_image *p)
{
    for (const cached_image *known = encoder->cached; known < encoder->cached + MAX_CACHED; known++)
        if (known->n_tokens > 0 && memcmp(&known->digest, &p->digest, sizeof p->digest) == 0)
            return known;
    INVARIANT(p->n_bytes > 0 && image_grid_tokens(p->grid) <= encoder->max_tokens);
    const cached_image *entry = add_cache_entry(encoder, p);
    device_upload(dispatcher_device(encoder->ops), encoder->pixels, p->pixels, p->n_bytes);
    encode(encoder, p->grid,
           (uint8_t *)encoder->embeddings +
               (size_t)entry->first * (size_t)encoder->config->out_width * value_bytes(encoder));
    return entry;
}

void vision_encoder_embed(vision_encoder *encoder, image_span rows, const embed_args *text)
{
    size_t row_bytes = (size_t)text->n_streams * (size_t)encoder->config->out_width * value_bytes(encoder);
    embed_args seen = {
        .batch = {.n_tokens = rows.n_tokens, .token_info = text->batch.token_info + rows.first_row},
        .streams = (uint8_t *)text->streams + (size_t)rows.first_row * row_bytes,
        .tokens = encoder->ring_indices + find_or_encode(encoder, rows.of)->first + rows.first_token,
        .table = embedding_table(encoder),
        .n_streams = text->n_streams,
    };
    op_embed(encoder->ops, &seen);
}

uint64_t vision_encoder_count_encoded(const vision_encoder *encoder)
{
    return encoder->n_encoded;
}
