/* Biases, penalties, budgets and grammars through the step loop, on a tiny model and a fake GPU. */
#include "fake_gpu.h"
#include "replies.h"
#include "text/grammar.h"
#include "text/regex_grammar.h"

static const char MODEL[] = "tiny/tiny-flash";
static const char FRANCE[] = "[gMASK]<sop><|system|>Reasoning Effort: Max<|user|>"
                             "What is the capital of France?<|assistant|><think>";
static const char COUNT[] =
    "[gMASK]<sop><|system|>Reasoning Effort: Max<|user|>Count to 99<|assistant|><think>";
static const char THOUGHT[] = "The user asks about France.";

static device *gpu;
static glim_engine *engine;
static grammar_compiler *compiler;

/* Three long outputs cannot all fit. */
static int open_engine(void **state)
{
    (void)state;
    gpu = fake_gpu_open((size_t)8 << 30);
    engine = open_tiny(gpu, (glim_options){.model = MODEL, .num_pages = 4, .max_num_batched_tokens = 37});
    compiler = grammar_compiler_create(glim_describe(engine)->tokenizer);
    return 0;
}

static int close_engine(void **state)
{
    (void)state;
    grammar_compiler_free(compiler);
    glim_close(engine);
    device_close(gpu);
    return 0;
}

static int32_t id_of(const char *text)
{
    int32_t id = tokenizer_find(glim_describe(engine)->tokenizer, span_of(text));
    assert_true(id >= 0);
    return id;
}

static grammar *compile(const char *pattern)
{
    error err;
    grammar *g = grammar_of_regex(compiler, span_of(pattern), &err);
    assert_non_null(g);
    return g;
}

static reply reasoned_reply(const char *prompt, int32_t max_tokens)
{
    reply r = reply_to_text(engine, prompt, max_tokens);
    r.request.starts_in_reasoning = true;
    r.request.reasoning_end_id = id_of("</think>");
    return r;
}

static void test_a_bias_forces_a_token_and_min_tokens_puts_off_the_end(void **state)
{
    (void)state;
    const glim_logit_bias biases[] = {{id_of("<|user|>"), 100}, {id_of("q"), 60}, {id_of("!"), -100}};
    reply replies[3];
    for (int32_t i = 0; i < 3; i++) {
        replies[i] = reply_to_text(engine, FRANCE, 10);
        replies[i].request.logit_bias = biases;
        replies[i].request.n_logit_bias = COUNT_OF(biases);
        replies[i].request.min_tokens = 2 * i;
    }
    run_together(replies, 3);
    for (int32_t i = 0; i < 3; i++) {
        assert_int_equal(replies[i].finish, GLIM_FINISH_STOP);
        assert_string_equal(replies[i].text.data, &"qqqq"[4 - 2 * i]);
        reply_release(&replies[i]);
    }
}

static void test_min_p_of_one_leaves_only_the_best_token(void **state)
{
    (void)state;
    reply replies[2];
    for (int32_t i = 0; i < 2; i++) {
        replies[i] = reply_to_text(engine, FRANCE, 10);
        replies[i].request.sampling = (glim_sampling){.temperature = 20, .top_p = 1};
        replies[i].request.min_p = (float)i;
    }
    run_together(replies, 2);
    assert_null(strstr(replies[0].text.data, THOUGHT));
    assert_non_null(strstr(replies[1].text.data, THOUGHT));
    reply_release(&replies[0]);
    reply_release(&replies[1]);
}

static float penalised(const reply *r, int32_t index, int32_t id, float logprob)
{
    int32_t count = 0;
    for (int32_t i = 0; i < index; i++)
        count += r->tokens[i].id == id;
    return logprob - (float)count * r->request.frequency_penalty -
           (count > 0 ? r->request.presence_penalty : 0);
}

/* Returns how often the penalties changed the choice. */
static int32_t assert_takes_the_best_after_penalties(const reply *r)
{
    int32_t n_changed = 0;
    for (int32_t i = 0; i < r->n_tokens; i++) {
        const glim_token *t = &r->tokens[i];
        for (int32_t j = 0; j < t->n_top; j++)
            assert_true(penalised(r, i, t->id, t->logprob) + 1e-3F >=
                        penalised(r, i, t->top_ids[j], t->top_logprobs[j]));
        n_changed += t->id != t->top_ids[0];
    }
    return n_changed;
}

enum { N_LONG = 4, LONG_TOKENS = 70 };

static void ask_for_long_replies(reply *replies, grammar *g)
{
    for (reply *r = replies; r < replies + N_LONG; r++) {
        *r = reasoned_reply(COUNT, LONG_TOKENS);
        r->request.ignore_eos = true;
        r->request.logprobs = GLIM_MAX_LOGPROBS;
    }
    replies[1].request.repetition_penalty = 100;
    replies[2].request.frequency_penalty = 2;
    replies[2].request.presence_penalty = 1;
    replies[3].request.grammar = g;
    replies[3].request.frequency_penalty = 0.5F;
}

/* The fault: counts or a grammar's place are lost, or inherited, when a request changes slots. */
static void test_penalties_and_grammars_outlast_preemption(void **state)
{
    (void)state;
    reply alone[N_LONG], together[N_LONG];
    grammar *g = compile("(a1b2c3d4e5f6g7h8i9){20}");
    ask_for_long_replies(alone, g);
    ask_for_long_replies(together, g);
    for (int32_t i = 0; i < N_LONG; i++)
        run_together(&alone[i], 1);
    assert_string_not_equal(alone[1].text.data, alone[0].text.data);
    assert_true(assert_takes_the_best_after_penalties(&alone[2]) > 0);
    assert_non_null(strstr(alone[3].text.data, "</think>a1b2c3d4e5f6g7h8i9a1b2c3"));

    uint64_t n_preemptions = glim_read_stats(engine).n_preemptions;
    run_together(together, N_LONG);
    assert_true(glim_read_stats(engine).n_preemptions >= n_preemptions + 2);
    for (int32_t i = 0; i < N_LONG; i++) {
        assert_same_tokens(&alone[i], &together[i]);
        reply_release(&alone[i]);
        reply_release(&together[i]);
    }
    grammar_release(g);
}

/* The fault: the grammar is fed the end of the reasoning, or misses the first token after it. */
static void test_a_grammar_starts_right_after_the_reasoning_wherever_that_ends(void **state)
{
    (void)state;
    enum { N_THOUGHT_TOKENS = 6, N_BUDGETS = N_THOUGHT_TOKENS + 4 };
    grammar *g = compile("\\{xyz\\}");
    for (int has_grammar = 0; has_grammar < 2; has_grammar++) {
        reply replies[N_BUDGETS];
        for (int32_t i = 0; i < N_BUDGETS; i++) {
            replies[i] = reasoned_reply(FRANCE, 20);
            replies[i].request.grammar = has_grammar ? g : NULL;
            replies[i].request.thinking_token_budget = i + GLIM_NO_BUDGET;
        }
        run_together(replies, N_BUDGETS);
        for (reply *r = replies; r < replies + N_BUDGETS; r++) {
            int32_t budget = r->request.thinking_token_budget;
            int32_t end = budget == GLIM_NO_BUDGET ? N_THOUGHT_TOKENS : MIN(budget, N_THOUGHT_TOKENS);
            assert_int_equal(r->tokens[end].id, id_of("</think>"));
            const char *answer = strstr(r->text.data, "</think>");
            assert_memory_equal(r->text.data, THOUGHT, (size_t)(answer - r->text.data));
            if (has_grammar)
                assert_string_equal(answer, "</think>{xyz}");
            else if (end == N_THOUGHT_TOKENS)
                assert_string_equal(answer, "</think>The capital of France is Paris.");
            reply_release(r);
        }
    }
    grammar_release(g);
    assert_nothing_is_held(engine);
}

static void test_the_device_has_a_forward_pass_queued_while_masks_are_made(void **state)
{
    (void)state;
    reply r = reply_to_text(engine, FRANCE, 10);
    r.request.grammar = compile("q{100}");
    int64_t n_idle_waits = fake_gpu_read_counts(gpu).n_idle_waits;
    run_together(&r, 1);
    assert_string_equal(r.text.data, "qqqqqqqqqq");
    assert_int_equal(fake_gpu_read_counts(gpu).n_idle_waits, n_idle_waits + 1);
    grammar_release(r.request.grammar);
    reply_release(&r);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_device_has_a_forward_pass_queued_while_masks_are_made),
        cmocka_unit_test(test_a_bias_forces_a_token_and_min_tokens_puts_off_the_end),
        cmocka_unit_test(test_min_p_of_one_leaves_only_the_best_token),
        cmocka_unit_test(test_penalties_and_grammars_outlast_preemption),
        cmocka_unit_test(test_a_grammar_starts_right_after_the_reasoning_wherever_that_ends),
    };
    return cmocka_run_group_tests(tests, open_engine, close_engine);
}
