/* State moves between different tensor-parallel and context-parallel sizes. Every word is numbered by what it
 * means in the whole model, and is found through the kernels' own views. */
#include "ops/random.h"
#include "state/kv_pack.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

enum { N_HEADS = 4, HEAD_DIM = 8, N_TAPS = 4, N_ITEMS = 5, N_PAGES = 3, N_LAYERS = 3, POOL = 4 };

typedef struct {
    state_layout *layout;
    state_memory memory;
    head_range heads;
    kv_shard shard;
    int32_t items[N_PAGES + 1];
} rank;

/* Poisoned. Its KV cache is sharded over all `size` ranks. */
static rank make_rank(int32_t index, int32_t size, uint64_t seed)
{
    head_range heads = {index * N_HEADS / size, N_HEADS / size, N_HEADS};
    const layer_shape shapes[N_LAYERS] = {
        {.kda_heads = heads.count, .kda_head_dim = HEAD_DIM, .kda_taps = N_TAPS, .heads = heads},
        {.latent_width = 136, .rope_width = 8, .index_width = 40, .index_pool = POOL, .shard = {index, size}},
        {.kv_width = 2 * heads.count * HEAD_DIM, .heads = heads},
    };
    rank r = {state_layout_create(DTYPE_F32, CACHE_FP8, shapes, N_LAYERS), .heads = heads,
              .shard = {index, size}};
    size_t page_bytes = N_ITEMS * (size_t)r.layout->page_bytes,
           slot_bytes = N_ITEMS * (size_t)r.layout->slot_bytes;
    r.memory = (state_memory){r.layout, memset(xmalloc(page_bytes), 0xFF, page_bytes),
                              memset(xmalloc(slot_bytes), 0xFF, slot_bytes), N_ITEMS, N_ITEMS};
    for (int32_t i = 0; i <= N_PAGES; i++)
        r.items[i] = (int32_t)((seed + 2 * (uint64_t)i) % N_ITEMS);
    return r;
}

static void free_rank(rank *r)
{
    free(r->memory.pages);
    free(r->memory.slots);
    free(r->layout);
}

typedef struct {
    bool writes;
    int32_t n_wrong;
} visit;

static void number_words(visit *v, void *words, int32_t count, uint64_t kind, int32_t row, int32_t first)
{
    for (int32_t i = 0; i < count; i++) {
        uint32_t number = (uint32_t)random_bits(kind * 1000 + (uint64_t)row, (uint64_t)first + (uint64_t)i),
                 *word = (uint32_t *)words + i;
        *word = v->writes ? number : *word;
        v->n_wrong += *word != number;
    }
}

static int32_t number_state(const rank *r, bool writes)
{
    visit v = {writes, 0};
    int32_t slot = r->items[N_PAGES], n_channels = r->heads.count * HEAD_DIM,
            first = r->heads.first * HEAD_DIM;
    float *history = slot_state(state_slot_view(&r->memory, 0, STATE_KDA_CONV), slot);
    number_words(&v, slot_state(state_slot_view(&r->memory, 0, STATE_KDA_RECURRENT), slot),
                 n_channels * HEAD_DIM, 1, 0, first * HEAD_DIM);
    for (int32_t third = 0; third < 3 * (N_TAPS - 1); third++)
        number_words(&v, history + (ptrdiff_t)third * n_channels, n_channels, 2, third, first);
    number_words(&v, slot_state(state_slot_view(&r->memory, 1, STATE_KPOOL_TAIL), slot), (POOL - 1) * 2 * 40,
                 3, 0, 0);

    paged_view latents = state_paged_view(&r->memory, 1, STATE_LATENTS),
               keys = state_paged_view(&r->memory, 1, STATE_INDEX_KEYS);
    for (int32_t token = 0; token < N_PAGES * PAGE_TOKENS; token++) {
        float *both = paged_row(state_paged_view(&r->memory, 2, STATE_KEYS_VALUES), r->items, token);
        number_words(&v, both, n_channels, 7, token, first);
        number_words(&v, both + n_channels, n_channels, 8, token, first);
        if (!shard_holds(r->shard, latents.rows_per_page, token))
            continue;
        int32_t own = shard_rows_before(r->shard, latents.rows_per_page, token);
        number_words(&v, paged_row(latents, r->items, own), (fp8_latent_rope_at(136) + 16) / 4, 4, token, 0);
        number_words(&v, paged_row(keys, r->items, own / POOL), 40 / 4, 5, token / POOL, 0);
        number_words(&v, fp8_key_scale(keys, r->items, own / POOL), 1, 6, token / POOL, 0);
    }
    return v.n_wrong;
}

static void move_shared_heads(dispatcher *ops, const rank *from, const rank *to)
{
    enum { CHUNK_BYTES = 1008 };
    head_ranges theirs = state_layout_heads(from->layout), shared = state_layout_heads(to->layout);
    for (int kind = 0; kind < N_STATE_KINDS; kind++) {
        head_range *own = &shared.of[kind];
        int32_t end = MIN(own->first + own->count, theirs.of[kind].first + theirs.of[kind].count);
        own->first = MAX(own->first, theirs.of[kind].first), own->count = MAX(end - own->first, 0);
    }
    uint64_t checksums[2][N_LAYERS * N_STATE_KINDS] = {{0}};
    kv_pack sent = {&from->memory, shared, N_PAGES, from->items, .checksums = checksums[0]};
    kv_pack received = {&to->memory, shared, N_PAGES, to->items, .checksums = checksums[1]};
    assert_int_equal(kv_pack_bytes(&sent), kv_pack_bytes(&received));
    for (int64_t n_left = kv_pack_bytes(&sent); n_left > 0; n_left -= CHUNK_BYTES) {
        uint32_t stage[CHUNK_BYTES / 4];
        kv_pack_move(&sent, ops, stage, MIN(n_left, CHUNK_BYTES), false);
        kv_pack_move(&received, ops, stage, MIN(n_left, CHUNK_BYTES), true);
    }
    assert_memory_equal(checksums[0], checksums[1], sizeof checksums[0]);
    assert_int_equal(checksums[0][N_STATE_KINDS + STATE_LATENTS] != 0, shared.of[STATE_LATENTS].count > 0);
}

static void take_lengths_from_shapes(state_layout *layout)
{
    layout->components[1][STATE_INDEX_KEYS].tail_bytes = 0;
}

static int32_t count_wrong_words(int32_t n_sources, int32_t n_readers, void (*spoil)(state_layout *))
{
    error err;
    device *cpu = device_open(DEVICE_CPU, &err);
    dispatcher *ops = dispatcher_create(cpu, DTYPE_F32);
    assert_true(dispatcher_allocate(ops, &err));
    int32_t n_wrong = 0;
    for (int32_t reader = 0; reader < n_readers; reader++) {
        rank to = make_rank(reader, n_readers, 1);
        for (int32_t source = 0; source < n_sources; source++) {
            rank from = make_rank(source, n_sources, 4);
            number_state(&from, true);
            if (spoil)
                spoil(from.layout), spoil(to.layout);
            move_shared_heads(ops, &from, &to);
            free_rank(&from);
        }
        n_wrong += number_state(&to, false);
        const uint8_t *other_slot =
            slot_state(state_slot_view(&to.memory, 0, STATE_KDA_CONV), (to.items[N_PAGES] + 1) % N_ITEMS);
        assert_int_equal(other_slot[0], 0xFF);
        free_rank(&to);
    }
    dispatcher_free(ops);
    device_close(cpu);
    return n_wrong;
}

static void test_each_rank_gets_exactly_its_channels_whatever_the_two_sizes(void **state)
{
    (void)state;
    for (int32_t n_sources = 1; n_sources <= N_HEADS; n_sources *= 2)
        for (int32_t n_readers = 1; n_readers <= N_HEADS; n_readers *= 2)
            assert_int_equal(count_wrong_words(n_sources, n_readers, NULL), 0);
}

static void test_a_length_taken_from_the_shape_loses_every_scale(void **state)
{
    (void)state;
    assert_int_equal(count_wrong_words(1, 1, take_lengths_from_shapes), N_PAGES * PAGE_TOKENS);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_each_rank_gets_exactly_its_channels_whatever_the_two_sizes),
        cmocka_unit_test(test_a_length_taken_from_the_shape_loses_every_scale),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
