/* What a step message carries to the ranks. */
#include "engine/scheduler/scheduler.h"
#include "engine/worker/step_message.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

enum { STEP_TOKENS = 10, SIDE = 4, PICTURE_TOKENS = SIDE * SIDE, N_PICTURES = 3 };

static vision_image *picture_of(uint8_t shade)
{
    static const vision_config config = {
        .patch_side = 1, .merge = 1, .min_tokens = 1, .max_tokens = PICTURE_TOKENS};
    uint8_t rgb[3 * PICTURE_TOKENS];
    return vision_image_create(&config, memset(rgb, shade, sizeof rgb), SIDE, SIDE);
}

/* The first image comes again after another, which may have replaced it in the vision encoder's cache. */
static void test_an_image_that_spans_steps_brings_its_pixels_to_the_first(void **state)
{
    (void)state;
    static const int32_t prompt[N_PICTURES * PICTURE_TOKENS];

    vision_image *dark = picture_of(1), *light = picture_of(200);
    glim_placed_picture placed[N_PICTURES] = {{dark, 0}, {light, PICTURE_TOKENS}, {dark, 2 * PICTURE_TOKENS}};
    sequence seq;
    sequence_init(&seq, prompt, COUNT_OF(prompt), 1);
    sequence_set_images(&seq, placed, N_PICTURES);
    scheduler s;
    glim_model model = {.max_num_batched_tokens = STEP_TOKENS};
    scheduler_init(&s, &model, &(glim_options){0}, (cache_sizes){.n_slots = 1, .n_pages = 1});
    scheduler_add(&s, &seq);

    buffer bytes = {0};
    step_writer writer = {.pages_per_slot = 1};
    int32_t n_tokens = 0;
    for (const scheduler_output *next; (next = scheduler_plan(&s));) {
        step_message_write(&writer, &bytes, next, (step_launch){0});
        step_message o = step_message_read(buffer_span(&bytes));
        for (const step_image_run *run = o.image_runs; run < o.image_runs + o.header.n_image_runs; run++) {
            const vision_image *sent = (const vision_image *)(o.bytes + run->image_at),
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
    vision_image_release(dark);
    vision_image_release(light);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_an_image_that_spans_steps_brings_its_pixels_to_the_first),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
