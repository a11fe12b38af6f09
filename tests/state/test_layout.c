/* The sizes and places of a sequence's state. */
#include "ops/cpu_fixture.h"
#include "state/layout.h"

TEST(the_released_models_take_their_known_sizes)
{
    layer_shape layers[78];
    for (int i = 0; i < 45; i++)
        layers[i] = i % 4 == 3 ? (layer_shape){.latent_width = 512, .index_width = 128, .index_pool = 4}
                               : (layer_shape){.kda_heads = 64, .kda_head_dim = 128, .kda_taps = 4};
    state_layout *flash = state_layout_create(DTYPE_BF16, false, layers, 45);
    assert_int_equal(flash->page_bytes, 11968 * PAGE_TOKENS);
    assert_int_equal(flash->slot_bytes, 142606336 + 5013504 + 16896);
    free(flash);
    flash = state_layout_create(DTYPE_BF16, true, layers, 45);
    assert_int_equal(flash->page_bytes, 6171 * PAGE_TOKENS);
    assert_int_equal(flash->components[3][STATE_LATENTS].row_bytes, 528);
    free(flash);

    for (int i = 0; i < 78; i++)
        layers[i] = (layer_shape){.latent_width = 512, .rope_width = 64, .index_width = 128, .index_pool = 1};
    state_layout *dsa = state_layout_create(DTYPE_BF16, false, layers, 78);
    assert_int_equal(dsa->page_bytes, 109824 * PAGE_TOKENS);
    assert_int_equal(dsa->slot_bytes, 0);
    free(dsa);
    dsa = state_layout_create(DTYPE_BF16, true, layers, 78);
    assert_int_equal(dsa->page_bytes, 61464 * PAGE_TOKENS);
    assert_int_equal(dsa->components[0][STATE_LATENTS].row_bytes, 656);
    free(dsa);
}

/* Claims bytes that must be aligned and still unclaimed. */
static void claim(uint8_t *bytes, int64_t n_bytes)
{
    assert_int_equal((uintptr_t)bytes % 16, 0);
    expect_poison(bytes, n_bytes);
    memset(bytes, 0, n_bytes);
}

TEST(no_two_components_overlap_at_awkward_sizes)
{
    enum { N_PAGES = 3, N_SLOTS = 5 };
    static const int32_t pages[N_PAGES] = {2, 0, 1};
    static const layer_shape layers[] = {{.latent_width = 45, .index_width = 7, .index_pool = 8},
                                         {.kda_heads = 3, .kda_head_dim = 5, .kda_taps = 3},
                                         {.latent_width = 45}};
    state_layout *layout = state_layout_create(DTYPE_F32, false, layers, COUNT_OF(layers));
    state_memory m = {layout, poisoned(N_PAGES * layout->page_bytes), poisoned(N_SLOTS * layout->slot_bytes),
                      N_PAGES, N_SLOTS};
    for (int32_t position = 0; position < N_PAGES * PAGE_TOKENS; position++) {
        claim(paged_row(state_paged_view(&m, 0, STATE_LATENTS), pages, position), 45 * sizeof(float));
        claim(paged_row(state_paged_view(&m, 2, STATE_LATENTS), pages, position), 45 * sizeof(float));
        if (position % 8 == 0)
            claim(paged_row(state_paged_view(&m, 0, STATE_INDEX_KEYS), pages, position / 8),
                  7 * sizeof(float));
    }
    for (int32_t slot = 0; slot < N_SLOTS; slot++) {
        claim(slot_state(state_slot_view(&m, 0, STATE_KPOOL_TAIL), slot), sizeof(float[7][2][7]));
        claim(slot_state(state_slot_view(&m, 1, STATE_KDA_RECURRENT), slot), sizeof(float[3][5][5]));
        claim(slot_state(state_slot_view(&m, 1, STATE_KDA_CONV), slot), sizeof(float[2][3][3][5]));
    }
    free(layout);
}

TEST(no_two_fp8_rows_or_scales_overlap_at_awkward_sizes)
{
    enum { N_PAGES = 3, RANK = 135, ROPE = 6, KEY = 7, POOL = 32 };
    static const int32_t pages[N_PAGES] = {2, 0, 1};
    static const layer_shape layer = {RANK, ROPE, .index_width = KEY, .index_pool = POOL};
    state_layout *layout = state_layout_create(DTYPE_F32, true, &layer, 1);
    state_memory m = {layout, poisoned(N_PAGES * layout->page_bytes), .n_pages = N_PAGES};
    paged_view keys = state_paged_view(&m, 0, STATE_INDEX_KEYS);
    for (int32_t position = 0; position < N_PAGES * PAGE_TOKENS; position++) {
        uint8_t *row = paged_row(state_paged_view(&m, 0, STATE_LATENTS), pages, position);
        claim(row, RANK);
        claim(row + fp8_latent_scales_at(RANK), sizeof(float[2]));
        claim(row + fp8_latent_rope_at(RANK), sizeof(bf16[ROPE]));
        if (position % POOL == 0)
            claim(paged_row(keys, pages, position / POOL), KEY);
        if (position % PAGE_TOKENS == 0)
            claim((uint8_t *)fp8_key_scale(keys, pages, position / POOL), sizeof(float[PAGE_TOKENS / POOL]));
    }
    free(layout);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_FIXTURE(the_released_models_take_their_known_sizes),
        WITH_FIXTURE(no_two_components_overlap_at_awkward_sizes),
        WITH_FIXTURE(no_two_fp8_rows_or_scales_overlap_at_awkward_sizes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
