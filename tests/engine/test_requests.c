/* What glim.h promises of one request: how it ends, what text it gets, and what is refused. */
#include "replies.h"

#include <math.h>
#include <semaphore.h>
#include <stdlib.h>
#include <time.h>

static const char MODEL[] = "tiny/tiny-flash";
static const char FRANCE[] = "The user asks about France.</think>The capital of France is Paris.";

static device *cpu;
static glim_engine *engine;

static int open_engine(void **state)
{
    (void)state;
    error err;
    cpu = device_open(DEVICE_CPU, &err);
    engine = open_tiny(cpu, (glim_options){.model = MODEL});
    return 0;
}

static int close_engine(void **state)
{
    (void)state;
    glim_close(engine);
    device_close(cpu);
    return 0;
}

static reply reply_to_case(const char *name, int32_t max_tokens)
{
    reference r = reference_read(MODEL, name);
    reply result = reply_to_ids(engine, &r.prompt, max_tokens);
    reference_free(&r);
    return result;
}

static void expect_reply(reply *r, glim_finish finish, const char *text)
{
    run_together(r, 1);
    assert_int_equal(r->finish, finish);
    assert_string_equal(r->text.data, text);
    assert_nothing_is_held(engine);
    reply_release(r);
}

static void test_the_end_token_is_listed_but_adds_no_text(void **state)
{
    (void)state;
    /* It also outranks a length limit that falls on it. */
    const int32_t limits[] = {GLIM_REST_OF_CONTEXT, 15};
    for (size_t i = 0; i < COUNT_OF(limits); i++) {
        reply r = reply_to_case("chat-france", limits[i]);
        r.request.skip_special_tokens = false;
        expect_reply(&r, GLIM_FINISH_STOP, FRANCE);
        assert_int_equal(r.n_tokens, 15);
    }
}

static void test_ignored_end_tokens_are_text_unless_skipped(void **state)
{
    (void)state;
    reply r = reply_to_case("chat-france", 15);
    r.request.ignore_eos = true;
    expect_reply(&r, GLIM_FINISH_LENGTH, FRANCE);

    r = reply_to_case("chat-france", 15);
    r.request.ignore_eos = true;
    r.request.skip_special_tokens = false;
    expect_reply(&r, GLIM_FINISH_LENGTH,
                 "The user asks about France.</think>The capital of France is Paris.<|user|>");
}

static void test_a_stop_token_ends_the_output_even_with_ignore_eos(void **state)
{
    (void)state;
    int32_t stop = tokenizer_find(glim_describe(engine)->tokenizer, span_of("</think>"));
    reply r = reply_to_case("chat-france", 100);
    r.request.ignore_eos = true;
    r.request.stop_token_ids = &stop;
    r.request.n_stop_token_ids = 1;
    expect_reply(&r, GLIM_FINISH_STOP, "The user asks about France.");
    assert_int_equal(r.tokens[r.n_tokens - 1].id, stop);
}

static void test_a_stop_string_may_start_and_end_inside_tokens(void **state)
{
    (void)state;
    reply r = reply_to_case("chat-france", 100);
    r.request.stop = (glim_text[]){{"never", 5}, {"ance is Pa", 10}};
    r.request.n_stop = 2;
    expect_reply(&r, GLIM_FINISH_STOP, "The user asks about France.</think>The capital of Fr");
}

static void test_text_held_for_a_stop_string_is_sent_when_the_output_ends(void **state)
{
    (void)state;
    reply r = reply_to_case("chat-france", 100);
    r.request.stop = &(glim_text){"Paris. And", 10};
    r.request.n_stop = 1;
    expect_reply(&r, GLIM_FINISH_STOP, FRANCE);
}

static void test_a_stop_string_can_be_kept_and_waits_for_min_tokens(void **state)
{
    (void)state;
    reply r = reply_to_case("chat-france", 100);
    r.request.stop = &(glim_text){"Fran", 4};
    r.request.n_stop = 1;
    r.request.include_stop_str_in_output = true;
    r.request.min_tokens = 7;
    expect_reply(&r, GLIM_FINISH_STOP, "The user asks about France.</think>The capital of Fran");
}

static void test_no_output_only_scores_the_prompt(void **state)
{
    (void)state;
    reply r = reply_to_case("france", 0);
    r.request.prompt_logprobs = 2;
    run_together(&r, 1);
    assert_int_equal(r.finish, GLIM_FINISH_LENGTH);
    assert_int_equal(r.n_tokens, 0);
    assert_int_equal(r.n_prompt_scores, r.prompt.count - 1);
    for (size_t i = 0; i < r.n_prompt_scores; i++) {
        assert_int_equal(r.prompt_scores[i].id, r.prompt.ids[i + 1]);
        assert_int_equal(r.prompt_scores[i].n_top, 2);
        assert_true(r.prompt_scores[i].logprob <= r.prompt_scores[i].top_logprobs[0]);
    }
    reply_release(&r);

    r = reply_to_case("france", 0);
    r.request.n_prompt = 1;
    r.request.prompt_logprobs = 2;
    expect_reply(&r, GLIM_FINISH_LENGTH, "");
    assert_int_equal(r.n_prompt_scores, 0);
}

static void test_requests_without_a_seed_differ(void **state)
{
    (void)state;
    reply replies[2];
    for (reply *r = replies; r < replies + 2; r++) {
        *r = reply_to_case("france", 8);
        r->request.sampling = (glim_sampling){.temperature = 50, .top_p = 1};
    }
    run_together(replies, 2);
    assert_string_not_equal(replies[0].text.data, replies[1].text.data);
    reply_release(&replies[0]);
    reply_release(&replies[1]);
}

static bool first_samples_are_equal(glim_options options)
{
    reply replies[2];
    options.model = MODEL;
    for (reply *r = replies; r < replies + 2; r++) {
        glim_engine *fresh = open_tiny(cpu, options);
        *r = reply_to_text(fresh, "Tell me a story.", 12);
        r->request.sampling = (glim_sampling){.temperature = 50, .top_p = 1};
        r->request.ignore_eos = true;
        run_together(r, 1);
        glim_close(fresh);
        reply_release(r);
    }
    for (size_t i = 0; i < COUNT_OF(replies[0].tokens); i++)
        if (replies[0].tokens[i].id != replies[1].tokens[i].id)
            return false;
    return true;
}

static void test_two_engines_sample_alike_only_if_they_are_given_a_seed(void **state)
{
    (void)state;
    assert_false(first_samples_are_equal((glim_options){0}));
    assert_true(first_samples_are_equal((glim_options){.has_seed = true}));
    assert_true(first_samples_are_equal((glim_options){.seed = 5}));
}

static void count_final_events(void *user, const glim_event *event)
{
    *(int *)user += event->finish == GLIM_FINISH_CANCELLED;
}

static void test_closing_cancels_what_is_unfinished(void **state)
{
    (void)state;
    glim_engine *other = open_tiny(
        cpu,
        (glim_options){.model = MODEL, .skip_tokenizer = true, .max_num_seqs = 1, .max_model_len = 9999});
    glim_request asked = glim_request_defaults(other);
    asked.prompt = &(int32_t){1};
    asked.n_prompt = 1;
    asked.ignore_eos = true;
    int n_cancelled = 0;
    glim_error err;
    for (int i = 0; i < 3; i++)
        assert_true(glim_submit(other, &asked, count_final_events, &n_cancelled, &err));

    asked.stop = &(glim_text){"a", 1};
    asked.n_stop = 1;
    assert_false(glim_validate(other, &asked, &err));
    assert_non_null(strstr(err.message, "need a tokenizer"));
    glim_close(other);
    assert_int_equal(n_cancelled, 3);
}

typedef struct {
    glim_request asked;
    int32_t n_requests, n_left;
    double seconds; /* of the engine's thread, from the first cancellation to the last */
    sem_t has_ended;
} exodus;

static double thread_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* Or else only the shorter queue would fit in the processor's caches, and each of its requests cost a third.
 */
static void empty_the_caches(void)
{
    static volatile uint8_t bytes[256 << 20];
    for (size_t i = 0; i < sizeof bytes; i += 64)
        bytes[i]++;
}

static void count_leaver(void *user, const glim_event *event)
{
    exodus *e = user;
    INVARIANT(event->finish == GLIM_FINISH_CANCELLED);
    if (e->n_left-- == e->n_requests) {
        empty_the_caches();
        e->seconds = thread_seconds();
    }
    if (e->n_left == 0) {
        e->seconds = thread_seconds() - e->seconds;
        sem_post(&e->has_ended);
    }
}

/* On the engine's thread, so that none gets to run. */
static void come_and_leave(void *user, const glim_event *event)
{
    (void)event;
    exodus *e = user;
    glim_error err;
    glim_request_id *ids = xcalloc((size_t)e->n_requests, sizeof *ids);
    for (int32_t i = 0; i < e->n_requests; i++)
        ids[i] = glim_submit(engine, &e->asked, count_leaver, e, &err);
    for (int32_t i = e->n_requests - 1; i >= 0; i--)
        glim_cancel(engine, ids[i]);
    free(ids);
}

static double seconds_to_cancel(int32_t n_requests)
{
    double least = INFINITY;
    for (int run = 0; run < 3; run++) {
        exodus e = {glim_request_defaults(engine), n_requests, .n_left = n_requests};
        e.asked.prompt = &(int32_t){1}, e.asked.n_prompt = 1, e.asked.max_tokens = 1;
        glim_request nothing = e.asked;
        nothing.max_tokens = 0;
        glim_error err;
        sem_init(&e.has_ended, 0, 0);
        assert_true(glim_submit(engine, &nothing, come_and_leave, &e, &err));
        sem_wait(&e.has_ended);
        sem_destroy(&e.has_ended);
        least = fmin(least, e.seconds);
    }
    return least;
}

/* It prints a ratio, which would be near 100 if each cancellation searched the queue. */
static void test_every_request_of_a_long_queue_can_be_cancelled_at_once(void **state)
{
    (void)state;
    double usual = seconds_to_cancel(1600), tenfold = seconds_to_cancel(16000);
    print_message("%.1f ms, and %.1f times that\n", 1e3 * usual, tenfold / usual);
}

static void test_others_fill_the_queue_and_a_request_may_itself_pass_the_limit(void **state)
{
    (void)state;
    size_t first = 0, second = 0, third = 0;
    assert_true(engine_hold_places(engine, &first, 1, 2) && engine_hold_places(engine, &second, 1, 2));
    assert_false(engine_hold_places(engine, &third, 1, 2));
    assert_true(engine_hold_places(engine, &first, 100, 2));
    assert_false(engine_hold_places(engine, &second, 100, 2));
    assert_true(first == 100 && second == 1 && third == 0);
    assert_true(engine_hold_places(engine, &second, 0, 2) && engine_hold_places(engine, &first, 0, 2));
    assert_true(engine_hold_places(engine, &third, 1, 1) && engine_hold_places(engine, &third, 0, 1));
}

/* What a request's callback finds. The engine's thread is in that callback, so it admits nothing meanwhile.
 */
typedef struct {
    glim_submission follower;
    bool has_room_beside_running, has_room_beside_waiting, has_room_for_a_second;
    sem_t has_ended;
} queue_probe;

static bool has_room(size_t limit)
{
    size_t n_held = 0;
    return engine_hold_places(engine, &n_held, 1, limit) && engine_hold_places(engine, &n_held, 0, limit);
}

static void end_probe(void *user, const glim_event *event)
{
    if (event->finish != GLIM_UNFINISHED)
        sem_post(&((queue_probe *)user)->has_ended);
}

static void probe_queue(void *user, const glim_event *event)
{
    queue_probe *probe = user;
    if (event->finish != GLIM_UNFINISHED)
        return;
    size_t n_held = 0;
    probe->has_room_beside_running = engine_hold_places(engine, &n_held, 1, 1);
    engine_submit_held(engine, &probe->follower, 1, end_probe, &n_held);
    probe->has_room_beside_waiting = has_room(1);
    probe->has_room_for_a_second = has_room(2);
}

static void test_a_sequence_counts_once_while_it_waits_and_not_at_all_once_it_runs(void **state)
{
    (void)state;
    static const int32_t prompt[] = {1, 2, 3};
    queue_probe probe = {.follower = {.request = glim_request_defaults(engine), .user = &probe}};
    sem_init(&probe.has_ended, 0, 0);
    probe.follower.request.prompt = prompt;
    probe.follower.request.n_prompt = COUNT_OF(prompt);
    probe.follower.request.max_tokens = 2;
    probe.follower.request.ignore_eos = true;
    glim_submission leader = probe.follower;
    size_t n_held = 0;
    assert_true(engine_hold_places(engine, &n_held, 1, 1));
    engine_submit_held(engine, &leader, 1, probe_queue, &n_held);
    sem_wait(&probe.has_ended);
    assert_true(probe.has_room_beside_running);
    assert_false(probe.has_room_beside_waiting);
    assert_true(probe.has_room_for_a_second);
    assert_true(n_held == 0 && has_room(1));
}

static void expect_refusal(const glim_request *asked, const char *words)
{
    glim_error err;
    assert_int_equal(glim_submit(engine, asked, NULL, NULL, &err), 0);
    if (!strstr(err.message, words))
        assert_string_equal(err.message, words);
    assert_non_null(err.field);
}

/* Spoils a valid request in one way. */
#define EXPECT_REFUSAL(spoil, words)                                                                         \
    do {                                                                                                     \
        glim_request r = valid;                                                                              \
        spoil;                                                                                               \
        expect_refusal(&r, words);                                                                           \
    } while (0)

static void test_invalid_requests_are_refused_by_name(void **state)
{
    (void)state;
    static const int32_t zeros[513], too_high[] = {960}, negative[] = {-1};
    static const glim_logit_bias biases[] = {{7, 1}, {7, 2}, {8, 101}, {960, 0}};
    static const glim_text empty = {"", 0}, half_a_character = {"\xE8\x8C", 2};
    glim_request valid = glim_request_defaults(engine);
    valid.prompt = zeros;
    valid.n_prompt = 500;
    valid.max_tokens = 12;
    glim_error err;
    assert_true(glim_validate(engine, &valid, &err));

    const char *too_long = "This model's maximum context length is 512 tokens";
    EXPECT_REFUSAL(r.max_tokens = 13, too_long);
    EXPECT_REFUSAL(r.max_tokens = INT32_MAX, too_long);
    EXPECT_REFUSAL((r.n_prompt = 513, r.max_tokens = 0), too_long);
    EXPECT_REFUSAL((r.n_prompt = 512, r.max_tokens = GLIM_REST_OF_CONTEXT), too_long);
    EXPECT_REFUSAL(r.n_prompt = 0, "empty");
    EXPECT_REFUSAL(r.max_tokens = -2, "max_tokens");
    EXPECT_REFUSAL((r.prompt = too_high, r.n_prompt = 1), "token id 960 in prompt");
    EXPECT_REFUSAL((r.prompt = negative, r.n_prompt = 1), "token id -1 in prompt");
    EXPECT_REFUSAL((r.stop_token_ids = too_high, r.n_stop_token_ids = 1), "stop_token_ids");
    EXPECT_REFUSAL(r.sampling.temperature = -1, "temperature");
    EXPECT_REFUSAL(r.sampling.temperature = NAN, "temperature");
    EXPECT_REFUSAL(r.sampling.top_p = 0, "top_p");
    EXPECT_REFUSAL(r.sampling.top_p = NAN, "top_p");
    EXPECT_REFUSAL(r.sampling.top_k = -2, "top_k");
    EXPECT_REFUSAL(r.min_tokens = 13, "min_tokens");
    EXPECT_REFUSAL(r.min_p = NAN, "min_p");
    EXPECT_REFUSAL(r.presence_penalty = 2.5F, "presence_penalty");
    EXPECT_REFUSAL(r.frequency_penalty = -3, "frequency_penalty");
    EXPECT_REFUSAL(r.repetition_penalty = 0, "repetition_penalty");
    EXPECT_REFUSAL((r.logit_bias = biases, r.n_logit_bias = 2), "in logit_bias twice");
    EXPECT_REFUSAL((r.logit_bias = biases + 2, r.n_logit_bias = 1), "logit_bias must be from -100");
    EXPECT_REFUSAL((r.logit_bias = biases + 3, r.n_logit_bias = 1), "token id 960 in logit_bias");
    EXPECT_REFUSAL(r.starts_in_reasoning = true, "reasoning_end_id");
    EXPECT_REFUSAL(r.answer_start_id = -2, "answer_start_id");
    EXPECT_REFUSAL(r.thinking_token_budget = -2, "thinking_token_budget");
    EXPECT_REFUSAL(r.logprobs = 21, "logprobs");
    EXPECT_REFUSAL(r.prompt_logprobs = -2, "prompt_logprobs");
    EXPECT_REFUSAL((r.stop = &empty, r.n_stop = 1), "stop string");
    EXPECT_REFUSAL((r.stop = &half_a_character, r.n_stop = 1), "UTF-8");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_end_token_is_listed_but_adds_no_text),
        cmocka_unit_test(test_ignored_end_tokens_are_text_unless_skipped),
        cmocka_unit_test(test_a_stop_token_ends_the_output_even_with_ignore_eos),
        cmocka_unit_test(test_a_stop_string_may_start_and_end_inside_tokens),
        cmocka_unit_test(test_text_held_for_a_stop_string_is_sent_when_the_output_ends),
        cmocka_unit_test(test_a_stop_string_can_be_kept_and_waits_for_min_tokens),
        cmocka_unit_test(test_no_output_only_scores_the_prompt),
        cmocka_unit_test(test_requests_without_a_seed_differ),
        cmocka_unit_test(test_two_engines_sample_alike_only_if_they_are_given_a_seed),
        cmocka_unit_test(test_closing_cancels_what_is_unfinished),
        cmocka_unit_test(test_every_request_of_a_long_queue_can_be_cancelled_at_once),
        cmocka_unit_test(test_others_fill_the_queue_and_a_request_may_itself_pass_the_limit),
        cmocka_unit_test(test_a_sequence_counts_once_while_it_waits_and_not_at_all_once_it_runs),
        cmocka_unit_test(test_invalid_requests_are_refused_by_name),
    };
    return cmocka_run_group_tests(tests, open_engine, close_engine);
}
