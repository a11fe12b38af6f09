/* What a step's order carries to the ranks. */
#include "engine/order.h"
#include "engine/scheduler.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

enum { STEP_ROWS = 10, SIDE = 4, PICTURE_TOKENS = SIDE * SIDE, N_PICTURES = 3 };

static picture *picture_of(uint8_t shade)
{
    static const tower_config config = {
        .patch_side = 1, .merge = 1, .min_tokens = 1, .max_tokens = PICTURE_TOKENS};
    uint8_t rgb[3 * PICTURE_TOKENS];
    return picture_create(&config, memset(rgb, shade, sizeof rgb), SIDE, SIDE);
}

/* The first picture comes again after another, which may have pushed it out of the tower. */
static void test_a_picture_that_spans_steps_brings_its_pixels_to_the_first(void **state)
{
    (void)state;
    static const int32_t prompt[N_PICTURES * PICTURE_TOKENS];
    static const model_config config;
    picture *dark = picture_of(1), *light = picture_of(200);
    glim_placed_picture placed[N_PICTURES] = {{dark, 0}, {light, PICTURE_TOKENS}, {dark, 2 * PICTURE_TOKENS}};
    sequence seq;
    sequence_init(&seq, prompt, COUNT_OF(prompt), 1);
    sequence_set_pictures(&seq, placed, N_PICTURES);
    scheduler s;
    scheduler_init(&s, STEP_ROWS, (cache_sizes){.n_slots = 1, .n_pages = 1});
    scheduler_add(&s, &seq);

    buffer bytes = {0};
    prefix_key latest = {0};
    int32_t n_tokens = 0;
    for (const step *next; (next = scheduler_plan(&s));) {
        order_write(&bytes, next, (step_fit){0}, &config, &latest);
        order o = order_read(buffer_span(&bytes));
        for (const ordered_picture *run = o.picture_runs; run < o.picture_runs + o.header.n_picture_runs;
             run++) {
            const picture *sent = (const picture *)(o.bytes + run->picture_at),
                          *original = placed[n_tokens / PICTURE_TOKENS].picture;
            assert_memory_equal(&sent->digest, &original->digest, sizeof sent->digest);
            assert_int_equal(sent->n_bytes, run->first_token == 0 ? original->n_bytes : 0);
            assert_memory_equal(sent->pixels, original->pixels, sent->n_bytes);
            n_tokens += run->n_tokens;
        }
    }
    assert_int_equal(n_tokens, COUNT_OF(prompt));
    buffer_free(&bytes);
    scheduler_destroy(&s);
    sequence_destroy(&seq);
    picture_release(dark);
    picture_release(light);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_picture_that_spans_steps_brings_its_pixels_to_the_first),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
