/* How the scheduler keeps a pipeline's stages busy. No model runs. */
#include "engine/scheduler/scheduler.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

enum { N_STAGES = 3, N_STREAMS = 9, STEP_TOKENS = 256, N_STEPS = 60 };

static const glim_model MODEL = {
    .max_num_batched_tokens = STEP_TOKENS, .is_on_gpu = true, .pipeline_parallel_size = N_STAGES};
static const int32_t PROMPT[4 * STEP_TOKENS];

static void start(scheduler *s, sequence *seqs, int32_t n_seqs, int32_t n_prompt)
{
    scheduler_init(s, &MODEL, &(glim_options){.target_step_ms = -1},
                   (cache_sizes){.n_slots = n_seqs, .n_pages = 64});
    for (sequence *seq = seqs; seq < seqs + n_seqs; seq++) {
        sequence_init(seq, PROMPT, n_prompt, 2 * N_STEPS);
        scheduler_add(s, seq);
    }
}

static void finish_step(scheduler *s, const scheduler_output *step)
{
    for (const scheduled_seq *item = step->items; item < step->items + step->n_items; item++)
        if (item->n_outputs > 0)
            item->seq->tokens[item->seq->n_tokens++] = 0;
    scheduler_complete(s, step);
}

static void stop(scheduler *s, sequence *seqs, int32_t n_seqs)
{
    for (sequence *seq = seqs; seq < seqs + n_seqs; seq++) {
        scheduler_remove(s, seq);
        sequence_destroy(seq);
    }
    scheduler_destroy(s);
}

/* With fewer steps in flight than stages, as when the first stage is the slowest, there are always more
 * streams ready than a step takes. */
static void test_streams_take_equal_turns_in_equal_batches(void **state)
{
    (void)state;
    for (int32_t n_in_flight = 1; n_in_flight <= N_STAGES; n_in_flight++) {
        scheduler s;
        sequence seqs[N_STREAMS];
        const scheduler_output *steps[N_STEPS];
        start(&s, seqs, N_STREAMS, 4);
        finish_step(&s, scheduler_plan(&s));
        for (int32_t i = 0; i < N_STEPS + n_in_flight; i++) {
            if (i >= n_in_flight)
                finish_step(&s, steps[i - n_in_flight]);
            if (i >= N_STEPS)
                continue;
            steps[i] = scheduler_plan(&s);
            assert_non_null(steps[i]);
            assert_int_equal(steps[i]->n_decodes, N_STREAMS / N_STAGES);
        }
        for (const sequence *seq = seqs; seq < seqs + N_STREAMS; seq++)
            assert_int_equal(seq->n_tokens - seq->n_prompt, 1 + N_STEPS / N_STAGES);
        stop(&s, seqs, N_STREAMS);
    }
}

static void test_a_prompts_chunks_fill_the_pipeline_and_its_first_decode_waits_for_them(void **state)
{
    (void)state;
    scheduler s;
    sequence seq;
    const scheduler_output *chunks[N_STAGES];
    start(&s, &seq, 1, N_STAGES * STEP_TOKENS);
    for (int32_t i = 0; i < N_STAGES; i++) {
        chunks[i] = scheduler_plan(&s);
        assert_int_equal(chunks[i]->n_prefill_tokens, STEP_TOKENS);
    }
    for (int32_t i = 0; i < N_STAGES - 1; i++) {
        finish_step(&s, chunks[i]);
        assert_null(scheduler_plan(&s));
    }
    finish_step(&s, chunks[N_STAGES - 1]);
    assert_int_equal(scheduler_plan(&s)->n_decodes, 1);
    stop(&s, &seq, 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_streams_take_equal_turns_in_equal_batches),
        cmocka_unit_test(test_a_prompts_chunks_fill_the_pipeline_and_its_first_decode_waits_for_them),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
