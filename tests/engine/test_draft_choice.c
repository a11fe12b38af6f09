/* Which drafts the scheduler has each sequence verify. No model runs: each sequence's tokens are written in
 * advance, and a step's time follows from its size. */
#include "base/error.h"
#include "engine/scheduler/scheduler.h"
#include "ops/random.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include <cmocka.h>

enum { MAX_SEQS = 64, N_PROMPT = 50, N_STEPS = 200, LENGTH = N_PROMPT + (N_STEPS + 2) * (1 + MAX_DRAFTS) };

typedef enum {
    TEXT_NEW,       /* no token occurs twice */
    TEXT_COPIED,    /* the prompt, again and again */
    TEXT_MISLEADING /* the same two tokens keep coming, and what follows them is always new */
} text_kind;

typedef struct {
    sequence seq;
    text_kind text;
    double model_chance; /* of each of the drafter's drafts being right */
    int32_t n_drafts, n_found;
} job;

typedef struct {
    glim_model model;
    scheduler scheduler;
    double draft_cost; /* of one more token for each sequence, in plain steps */
    job jobs[MAX_SEQS];
    int32_t n_jobs, n_verify_steps;
} server;

static int32_t token_at(const job *j, int32_t position)
{
    if (j->text == TEXT_MISLEADING && position % 3 < 2)
        return position % 3;
    return j->text == TEXT_COPIED ? position % N_PROMPT : position;
}

static server *server_create(int32_t n_model_drafts, double draft_cost)
{
    server *s = xcalloc(1, sizeof *s);
    s->model = (glim_model){
        .max_num_batched_tokens = 8192, .max_model_drafts = n_model_drafts, .has_prompt_lookup = true};
    s->draft_cost = draft_cost;
    scheduler_init(&s->scheduler, &s->model, &(glim_options){0},
                   (cache_sizes){.n_slots = MAX_SEQS, .n_pages = MAX_SEQS * pages_for(LENGTH)});
    return s;
}

static void server_free(server *s)
{
    for (job *j = s->jobs; j < s->jobs + s->n_jobs; j++) {
        scheduler_remove(&s->scheduler, &j->seq);
        sequence_destroy(&j->seq);
    }
    scheduler_destroy(&s->scheduler);
    free(s);
}

static job *add(server *s, text_kind text, double model_chance)
{
    job *j = &s->jobs[s->n_jobs++];
    *j = (job){.text = text, .model_chance = model_chance};
    int32_t prompt[N_PROMPT];
    for (int32_t i = 0; i < N_PROMPT; i++)
        prompt[i] = token_at(j, i);
    sequence_init(&j->seq, prompt, N_PROMPT, LENGTH - N_PROMPT);
    lookup_options options = {.max_drafts = MAX_DRAFTS, .min_match = 2, .max_match = 2};
    j->seq.drafts.lookup = prompt_lookup_create(options, prompt, N_PROMPT, NULL);
    scheduler_add(&s->scheduler, &j->seq);
    return j;
}

static bool is_right(const scheduled_seq *item, int32_t draft)
{
    const job *j = (const job *)item->seq;
    int32_t position = item->position + 1 + draft;
    if (item->match_length > 0)
        return j->seq.drafts.found[draft] == token_at(j, position);
    return (double)(random_bits((uint64_t)item->slot, (uint64_t)position) % 1000) < 1000 * j->model_chance;
}

static void finish_item(server *s, const scheduled_seq *item)
{
    job *j = (job *)item->seq;
    int32_t n_drafts = item->kind == SEQ_VERIFY ? item->n_tokens - 1 : 0, n_accepted = 0;
    while (n_accepted < n_drafts && is_right(item, n_accepted))
        n_accepted++;
    if (n_drafts > 0)
        scheduler_record_verification(&s->scheduler, item, n_accepted);
    j->n_drafts += n_drafts;
    j->n_found += item->match_length > 0 ? n_drafts : 0;
    for (int32_t i = 0; item->n_outputs > 0 && i <= n_accepted; i++, j->seq.n_tokens++)
        j->seq.tokens[j->seq.n_tokens] = token_at(j, j->seq.n_tokens);
}

static void run(server *s)
{
    for (int32_t i = 0; i < N_STEPS; i++) {
        const scheduler_output *step = scheduler_plan(&s->scheduler);
        for (int32_t item = 0; item < step->n_items; item++)
            finish_item(s, &step->items[item]);
        scheduler_record_time(&s->scheduler, step, 1 + s->draft_cost * (step_decode_width(step) - 1), false);
        scheduler_complete(&s->scheduler, step);
        s->n_verify_steps += step->verify_width > 0;
    }
}

static void test_a_copy_is_drafted_in_full_and_new_text_not_at_all(void **state)
{
    (void)state;
    server *s = server_create(0, 0.05);
    const job *copier = add(s, TEXT_COPIED, 0), *writer = add(s, TEXT_NEW, 0);
    run(s);
    assert_true(copier->seq.n_tokens > 14 * N_STEPS);
    assert_int_equal(writer->n_drafts, 0);
    server_free(s);
}

static void test_matches_that_keep_failing_are_seldom_tried(void **state)
{
    (void)state;
    server *s = server_create(0, 0.05);
    const job *misled = add(s, TEXT_MISLEADING, 0);
    run(s);
    assert_in_range(misled->n_found, 1, N_STEPS / 8); /* it has a match in every third step */
    server_free(s);
}

static void test_one_match_does_not_pad_a_large_batch(void **state)
{
    (void)state;
    for (int32_t n_copiers = 1; n_copiers <= MAX_SEQS; n_copiers *= MAX_SEQS) {
        server *s = server_create(0, 0.2);
        for (int32_t i = 0; i < MAX_SEQS; i++)
            add(s, i < n_copiers ? TEXT_COPIED : TEXT_NEW, 0);
        run(s);
        assert_true(n_copiers == 1 ? s->n_verify_steps == 0 : s->n_verify_steps > N_STEPS * 9 / 10);
        server_free(s);
    }
}

static void test_verifying_stops_where_it_measures_too_slow(void **state)
{
    (void)state;
    int32_t n_drafts[2];
    for (int32_t is_slow = 0; is_slow < 2; is_slow++) {
        server *s = server_create(0, is_slow ? 1 : 0.05);
        const job *copier = add(s, TEXT_COPIED, 0);
        add(s, TEXT_NEW, 0);
        run(s);
        n_drafts[is_slow] = copier->n_drafts;
        server_free(s);
    }
    assert_true(n_drafts[1] < n_drafts[0] / 8);
}

static void test_each_sequence_gets_its_better_source_and_its_own_length(void **state)
{
    (void)state;
    server *s = server_create(5, 0.05);
    const job *copier = add(s, TEXT_COPIED, 0.8), *misled = add(s, TEXT_MISLEADING, 0.9);
    const job *predictable = add(s, TEXT_NEW, 0.9), *erratic = add(s, TEXT_NEW, 0.1);
    run(s);
    assert_true(copier->n_found > copier->n_drafts * 9 / 10);
    assert_true(misled->n_found < misled->n_drafts / 20);
    assert_true(predictable->n_drafts > 4 * N_STEPS);
    assert_in_range(erratic->n_drafts, N_STEPS - 1, 2 * N_STEPS);
    server_free(s);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_copy_is_drafted_in_full_and_new_text_not_at_all),
        cmocka_unit_test(test_matches_that_keep_failing_are_seldom_tried),
        cmocka_unit_test(test_one_match_does_not_pad_a_large_batch),
        cmocka_unit_test(test_verifying_stops_where_it_measures_too_slow),
        cmocka_unit_test(test_each_sequence_gets_its_better_source_and_its_own_length),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
