/* Real models understand any phrasing, so these are the ones that the tiny models were trained on. */
#include "cli/check/probes.h"

#include "base/common.h"
#include "ops/random.h"

#include <ctype.h>
#include <string.h>

/* The text around the facts is this many times the selection limit, and they lie in its first half. */
enum { LIMITS_A_HAYSTACK = 6, MIN_HAYSTACK_TOKENS = 1200, MAX_HAYSTACK_TOKENS = 1 << 20 };
enum { SAMPLE_SENTENCES = 8 };
static const double SHARE_OF_CONTEXT = 0.75, USUAL_TOKENS_A_SENTENCE = 9;

static const struct {
    const char *name, *question, *accepted;
} plain_probes[N_PLAIN_PROBES] = {
    {"France", "What is the capital of France?", "Paris"},
    {"China", "What is the capital of China?", "Beijing|北京"},
    {"2+2", "What is 2+2?", "4|four"},
    {"greeting", "你好", "你好|您好|嗨|帮|高兴"},
};

/* There are three facts, so that a server that attends to only part of its context cannot pass by luck. */
static const struct {
    const char *animal, *code;
    double place; /* as a share of the haystack */
} facts[N_FACTS] = {{"fox", "4821", 0.1}, {"owl", "7305", 0.3}, {"seal", "9164", 0.5}};

static void append_sentence(buffer *text, int32_t index)
{
    static const char *const words[][6] = {
        {"quiet", "small", "old", "brave", "sleepy", "clever"},
        {"cat", "dog", "bear", "hare", "wolf", "crow"},
        {"walked to", "ran to", "hurried to", "sailed to", "found some coins near", "found some keys near"},
        {"river", "forest", "market", "garden", "tower", "bridge"},
    };
    const char *chosen[COUNT_OF(words)];
    for (size_t i = 0; i < COUNT_OF(words); i++)
        chosen[i] = words[i][random_bits((uint64_t)index, i) % COUNT_OF(words[i])];
    buffer_printf(text, "The %s %s %s the %s. ", chosen[0], chosen[1], chosen[2], chosen[3]);
}

static bool count_prompt_tokens(const remote *r, int32_t n_sentences, int32_t *n_tokens, error *err)
{
    buffer text = {0};
    for (int32_t i = 0; i < n_sentences; i++)
        append_sentence(&text, i);
    probe_answer a;
    bool ok = remote_ask(r, text.data, 1, &a, err);
    *n_tokens = a.n_prompt_tokens;
    probe_answer_free(&a);
    buffer_free(&text);
    return ok;
}

/* Measures a sentence's tokens as the difference between two prompts, since the chat template adds its own.
 */
static bool measure_sentence(const remote *r, double *n_tokens, error *err)
{
    int32_t shorter, longer;
    if (!count_prompt_tokens(r, 1, &shorter, err) ||
        !count_prompt_tokens(r, 1 + SAMPLE_SENTENCES, &longer, err))
        return false;
    *n_tokens = longer - shorter >= SAMPLE_SENTENCES ? (double)(longer - shorter) / SAMPLE_SENTENCES
                                                     : USUAL_TOKENS_A_SENTENCE;
    return true;
}

static void write_haystack(buffer *text, int32_t n_sentences)
{
    for (int32_t i = 0; i <= n_sentences; i++) {
        for (size_t f = 0; f < N_FACTS; f++)
            if (i == (int32_t)(facts[f].place * n_sentences))
                buffer_printf(text, "The code of the %s is %s. ", facts[f].animal, facts[f].code);
        if (i < n_sentences)
            append_sentence(text, i);
    }
}

bool probes_make(probe_set *set, const remote *r, int32_t selection_limit, int32_t context, error *err)
{
    *set = (probe_set){0};
    for (size_t i = 0; i < N_PLAIN_PROBES; i++) {
        probe *p = &set->probes[i];
        snprintf(p->name, sizeof p->name, "%s", plain_probes[i].name);
        buffer_append_text(&p->question, plain_probes[i].question);
        p->accepted = plain_probes[i].accepted;
    }

    double tokens_a_sentence;
    if (!measure_sentence(r, &tokens_a_sentence, err))
        return false;
    double n_tokens = MAX((double)LIMITS_A_HAYSTACK * selection_limit, MIN_HAYSTACK_TOKENS);
    n_tokens = MIN(n_tokens, MAX_HAYSTACK_TOKENS);
    if (context > 0)
        n_tokens = MIN(n_tokens, SHARE_OF_CONTEXT * context);
    for (size_t i = 0; i < N_FACTS; i++) {
        probe *p = &set->probes[N_PLAIN_PROBES + i];
        int32_t distance = (int32_t)((1 - facts[i].place) * n_tokens);
        snprintf(p->name, sizeof p->name, "fact ~%d tokens back", distance);
        write_haystack(&p->question, (int32_t)(n_tokens / tokens_a_sentence));
        buffer_printf(&p->question, "What is the code of the %s?", facts[i].animal);
        p->accepted = facts[i].code;
        p->needs_context = true;
        set->farthest_fact = MAX(set->farthest_fact, distance);
    }
    return true;
}

void probes_free(probe_set *set)
{
    for (size_t i = 0; i < N_PROBES; i++)
        buffer_free(&set->probes[i].question);
}

/* 4 is not a word of "14". Chinese needs no spaces, and none of its bytes counts as a letter. */
static bool has_word(span text, span word)
{
    for (size_t at = 0, end = word.length; end <= text.length; at++, end++)
        if (strncasecmp(text.data + at, word.data, word.length) == 0 &&
            (at == 0 || !isalnum((unsigned char)text.data[at - 1])) &&
            (end == text.length || !isalnum((unsigned char)text.data[end])))
            return true;
    return false;
}

bool probe_accepts(const probe *p, span text)
{
    for (const char *rest = p->accepted; *rest; rest += *rest == '|') {
        span word = {rest, strcspn(rest, "|")};
        if (has_word(text, word))
            return true;
        rest += word.length;
    }
    return false;
}
