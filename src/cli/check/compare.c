#include "cli/check/compare.h"

#include "base/common.h"

#include <math.h>

/* Servers spell a token that is part of a character in different ways, but agree on its bytes. */
static bool is_same_token(const json_object *a, const json_object *b)
{
    const char *key = json_field(a, "bytes") && json_field(b, "bytes") ? "bytes" : "token";
    return json_object_equal(json_field(a, key), json_field(b, key));
}

/* A server writes null for a log-probability that is NaN or infinite. */
static double logprob_of(const json_object *token)
{
    const json_object *value = json_field(token, "logprob");
    return value ? json_object_get_double(value) : -INFINITY;
}

static double gap_between(const json_object *a, const json_object *b)
{
    return logprob_of(a) == logprob_of(b) ? 0 : fabs(logprob_of(a) - logprob_of(b));
}

/* Returns the mean difference over the top alternatives that both servers list, or NaN if they share none.
 * The chosen token alone would hide most differences, since its log-probability is usually near 0. */
static double gap_at(const json_object *a, const json_object *b)
{
    const json_object *ours = json_field(a, "top_logprobs"), *theirs = json_field(b, "top_logprobs");
    double sum = 0;
    int32_t count = 0;
    for (size_t i = 0; i < json_count(ours); i++) {
        const json_object *our = json_object_array_get_idx(ours, i);
        size_t j = 0;
        while (j < json_count(theirs) && !is_same_token(our, json_object_array_get_idx(theirs, j)))
            j++;
        if (j < json_count(theirs)) {
            sum += gap_between(our, json_object_array_get_idx(theirs, j));
            count++;
        }
    }
    return count > 0 ? sum / count : is_same_token(a, b) ? gap_between(a, b) : NAN;
}

static void describe_token(buffer *out, const json_object *tokens, size_t at)
{
    if (at == json_count(tokens)) {
        buffer_append_text(out, "the end");
        return;
    }
    const json_object *token = json_object_array_get_idx(tokens, at);
    check_append_quoted(out, json_span(json_field(token, "token")));
    buffer_printf(out, " (%.3f)", logprob_of(token));
}

bool probe_answers_agree(const probe_answer *a, const probe_answer *b, double tolerance, buffer *description)
{
    if (a->n_prompt_tokens != b->n_prompt_tokens && a->n_prompt_tokens > 0 && b->n_prompt_tokens > 0)
        buffer_printf(description, "the prompts have %d and %d tokens; ", a->n_prompt_tokens,
                      b->n_prompt_tokens);
    size_t n_ours = json_count(a->tokens), n_theirs = json_count(b->tokens), n_same = 0;
    double widest = 0;
    for (; n_same < MIN(n_ours, n_theirs); n_same++) {
        const json_object *our = json_object_array_get_idx(a->tokens, n_same);
        const json_object *their = json_object_array_get_idx(b->tokens, n_same);
        double gap = gap_at(our, their);
        if (gap > tolerance && widest <= tolerance)
            buffer_printf(description, "log-probabilities diverge at token %zu, by %.3f; ", n_same + 1, gap);
        widest = fmax(widest, gap);
        if (!is_same_token(our, their))
            break;
    }
    if (n_same == n_ours && n_same == n_theirs) {
        buffer_printf(description, "the same %zu tokens, with log-probabilities within %.3f", n_same, widest);
        return widest <= tolerance;
    }
    buffer_printf(description, "tokens diverge at token %zu: ", n_same + 1);
    describe_token(description, a->tokens, n_same);
    buffer_append_text(description, " against ");
    describe_token(description, b->tokens, n_same);
    return false;
}
