/* The one description of a sequence's state. A page holds the KV cache of PAGE_TOKENS tokens, and a slot
 * holds a sequence's recurrent state, whose size does not depend on its length. This says what each layer
 * keeps in either. Whatever allocates, reads or copies state takes its sizes from here. */
#pragma once

#include "ops/ops.h"

typedef enum {
    STATE_LATENTS,       /* in pages */
    STATE_INDEX_KEYS,    /* in pages */
    STATE_KEYS_VALUES,   /* in pages */
    STATE_KPOOL_TAIL,    /* in slots */
    STATE_KDA_RECURRENT, /* in slots */
    STATE_KDA_CONV,      /* in slots */
    N_STATE_KINDS
} state_kind;

/* A rank holds the same heads of all components in one head set. Each kind of state is a set, except that a
 * draft model's keys and values have their own, since a dense target's have another number of heads. */
enum { DRAFT_MODEL_HEADS = N_STATE_KINDS, N_HEAD_SETS };

/* The number format of MLA's latents and of the indexer's keys. */
typedef enum { CACHE_AS_ACTIVATIONS, CACHE_FP8, CACHE_BF16 } cache_format;

/* The heads of a layer whose state one rank holds, out of n_whole. */
typedef struct {
    int32_t first, count, n_whole;
} head_range;

/* What decides one layer's state. The members of a part that the layer lacks are 0. */
typedef struct {
    int32_t latent_width, rope_width;
    int32_t index_width, index_pool;
    int32_t kda_heads, kda_head_dim, kda_taps;
    int32_t kv_width; /* of all key heads and value heads */
    head_range heads; /* of KDA, or of keys and values */
    kv_shard shard;   /* of the latents and the indexer's keys */
    bool is_of_draft_model;
} layer_shape;

/* One kind of state of one layer, in one page or slot. */
typedef struct {
    bool is_paged, is_fp8;
    int32_t n_rows, row_bytes;
    int64_t bytes;  /* with padding; 0 if the layer lacks it */
    int64_t offset; /* the bytes of all earlier components of a page, or of a slot */
    /* These describe it for a KV transfer to ranks that hold other heads. It consists of n_runs runs, each
     * with head_bytes for every head, and then tail_bytes for every head. A component that all ranks
     * replicate counts as one head with one run, padding included. Where context parallelism can divide a
     * page, a few of its rows count as a head, and their FP8 scales as its tail. */
    head_range heads;
    int32_t head_set, n_runs;
    int64_t head_bytes, tail_bytes;
} state_component;

typedef struct {
    dtype type;         /* of all that is neither FP8 nor always F32 */
    cache_format cache; /* never CACHE_BF16 where that is `type` */
    int64_t page_bytes; /* all that PAGE_TOKENS tokens take, over all layers; may be 0 */
    int64_t slot_bytes; /* all that a sequence takes besides; may be 0 */
    int32_t n_layers;
    state_component components[][N_STATE_KINDS]; /* [n_layers] */
} state_layout;

/* Release it with free(). */
state_layout *state_layout_create(dtype type, cache_format cache, const layer_shape *layers,
                                  int32_t n_layers);

/* Borrowed device memory, which needs no clearing. Each component's pages lie together, as do its slots,
 * so that the scattered reads of one layer need few TLB entries. */
typedef struct {
    const state_layout *layout;
    uint8_t *pages; /* n_pages * layout->page_bytes; null while planning */
    uint8_t *slots; /* n_slots * layout->slot_bytes; null while planning */
    int32_t n_pages, n_slots;
} state_memory;

paged_view state_paged_view(const state_memory *memory, int32_t layer, state_kind kind);
slot_view state_slot_view(const state_memory *memory, int32_t layer, state_kind kind);
