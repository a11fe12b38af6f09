/* The output parser, on the tiny models' vocabulary. */
#include "base/common.h"
#include "base/utf8.h"
#include "chat/parser.h"
#include "text/detokenizer.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

#define ARGUMENT(key, value) "<arg_key>" key "</arg_key><arg_value>" value "</arg_value>"
#define CALL(inside) "<tool_call>" inside "</tool_call>"
/* No token spans this, so that a tag with it inside is spelled by ordinary tokens. */
#define SEAM "\1"

static const char tools[] =
    "[{\"function\": {\"name\": \"list_bins\"}},"
    " {\"function\": {\"name\": \"lookup\", \"parameters\": {\"properties\": {"
    "  \"term\": {\"type\": \"string\"}, \"limit\": {\"type\": \"integer\"}, \"note\": {\"type\": "
    "\"string\"}}}}},"
    " {\"function\": {\"name\": \"f\", \"parameters\": {"
    "  \"$defs\": {\"word\": {\"type\": \"string\"}, \"loop\": {\"anyOf\": [{\"$ref\": \"#/$defs/loop\"},"
    "              {\"$ref\": \"#/$defs/loop\"}, {\"$ref\": \"#/$defs/loop\"}, {\"$ref\": "
    "\"#/$defs/loop\"}]}},"
    "  \"properties\": {\"text\": {\"type\": \"string\"}, \"count\": {\"type\": \"integer\"},"
    "   \"tags\": {\"type\": \"array\"}, \"maybe\": {\"type\": [\"string\", \"null\"]},"
    "   \"either\": {\"anyOf\": [{\"type\": \"boolean\"}, {\"$ref\": \"#/$defs/word\"}]},"
    "   \"level\": {\"enum\": [\"1\", \"2\"]}, \"loop\": {\"$ref\": \"#/$defs/loop\"}}}}}]";

static tokenizer *vocabulary;
static reply_parser_config usual, one_call;

static int set_up(void **state)
{
    (void)state;
    error err;
    vocabulary = tokenizer_open("tiny/tiny-flash/tokenizer.json", &err);
    if (!vocabulary)
        return 1;
    usual = (reply_parser_config){.format = reply_format_from_vocabulary(vocabulary),
                                  .tokenizer = vocabulary,
                                  .starts_in_reasoning = true};
    bool ok = json_parse(span_of(tools), &usual.tools, &err);
    one_call = usual;
    one_call.ends_after_first_call = true;
    return !ok;
}

static int tear_down(void **state)
{
    (void)state;
    json_object_put(usual.tools);
    tokenizer_close(vocabulary);
    return 0;
}

static uint32_t below(uint32_t limit)
{
    static uint64_t state = 1;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(state >> 33) % limit;
}

static void encode(const char *text, token_list *ids)
{
    error err;
    while (*text) {
        size_t length = strcspn(text, SEAM);
        assert_true(tokenizer_encode(vocabulary, (span){text, length}, ids, &err));
        text += length + (text[length] != 0);
    }
}

/* Writes what a stream would carry, as in reasoning[...] text[...] name[...], with ! after a cut call. */
static void transcribe(const reply *r, reply_cursor *cursor, buffer *out)
{
    for (reply_change change; reply_read(r, cursor, &change);) {
        const reply_block *block = change.block;
        if (change.begins)
            buffer_printf(out, "%s%s[", change.index ? " " : "",
                          block->kind == BLOCK_CALL   ? block->name.data
                          : block->kind == BLOCK_TEXT ? "text"
                                                      : "reasoning");
        assert_true(utf8_is_valid(change.text));
        buffer_append(out, change.text.data, change.text.length);
        if (!change.ends)
            continue;
        buffer_append_text(out, block->is_truncated ? "]!" : "]");
        if (block->kind == BLOCK_CALL) {
            buffer arguments = {0};
            error err;
            buffer_append(&arguments, block->text.data, block->n_whole_bytes);
            buffer_append_byte(&arguments, '}');
            assert_true(block->is_truncated ||
                        span_equal(buffer_span(&arguments), buffer_span(&block->text)));
            json_object *parsed = json_parse_object(buffer_span(&arguments), &err);
            assert_true(parsed || strstr(err.message, "U+0000"));
            json_object_put(parsed);
            buffer_free(&arguments);
        }
    }
}

/* An output as the engine gives it: a stop string may have taken the end of its text. */
typedef struct {
    token_list ids;
    size_t n_bytes_stopped;
    bool is_truncated, keeps_special_tokens;
} sample;

/* With `is_split`, tokens come in random runs, and their text lags by a random number of characters. */
static buffer parse(const reply_parser_config *config, const sample *s, bool is_split)
{
    buffer text = {0}, out = {0};
    size_t *ends = xcalloc(s->ids.count + 1, sizeof *ends), n_sent = 0;
    detokenizer decoder = {.tokenizer = vocabulary, .skip_special = !s->keeps_special_tokens};
    for (size_t i = 0; i < s->ids.count; i++) {
        detokenizer_push(&decoder, s->ids.ids[i], &text);
        ends[i] = text.length;
    }
    detokenizer_finish(&decoder, &text);
    const char *all = buffer_span(&text).data;
    size_t n_bytes = utf8_valid_length((span){all, text.length - MIN(text.length, s->n_bytes_stopped)});

    reply_parser p = reply_parser_new(config);
    reply_cursor cursor = {0};
    for (size_t i = 0; i < s->ids.count; i++) {
        reply_parser_add_token(&p, s->ids.ids[i], (int32_t)(ends[i] - (i > 0 ? ends[i - 1] : 0)));
        if (!is_split || below(3) == 0)
            continue;
        size_t n_ready = MIN(ends[i], n_bytes) - n_sent, n_held = below(2) * below(16);
        span fresh = {all + n_sent, n_ready - MIN(n_ready, n_held)};
        fresh.length = utf8_valid_length(fresh);
        reply_parser_add_text(&p, fresh);
        n_sent += fresh.length;
        transcribe(&p.reply, &cursor, &out);
    }
    reply_parser_add_text(&p, (span){all + n_sent, n_bytes - n_sent});
    reply_parser_finish(&p, s->is_truncated);
    transcribe(&p.reply, &cursor, &out);
    buffer_printf(&out, "%c%zu", 0, p.reply.n_reasoning_tokens);
    reply_parser_free(&p);
    buffer_free(&text);
    free(ends);
    return out;
}

/* Returns the transcript, having checked that splitting changes nothing. */
static buffer parse_in_every_way(const reply_parser_config *config, const sample *s, int n_splits)
{
    buffer whole = parse(config, s, false);
    for (int i = 0; i < n_splits; i++) {
        buffer split = parse(config, s, true);
        assert_string_equal(split.data, whole.data);
        assert_true(span_equal(buffer_span(&split), buffer_span(&whole)));
        buffer_free(&split);
    }
    return whole;
}

static void expect_of(const reply_parser_config *config, sample s, const char *output, const char *transcript)
{
    encode(output, &s.ids);
    buffer result = parse_in_every_way(config, &s, 50);
    assert_string_equal(result.data, transcript);
    buffer_free(&result);
    token_list_free(&s.ids);
}

static void expect(const char *output, const char *transcript)
{
    expect_of(&usual, (sample){0}, output, transcript);
}

static void reasoning_is_kept_apart(void **state)
{
    (void)state;
    expect("Hm, 茶.</think>Tea 🍵<|user|>", "reasoning[Hm, 茶.] text[Tea 🍵]");
    expect("</think>a</think>b", "text[ab]");
    expect("<think>a</think>", "reasoning[a] text[]");
    expect("still thinking", "reasoning[still thinking]");
    expect("a</think>\n b<think>", "reasoning[a] text[\n b<think>]");
    expect("a</th" SEAM "ink>b</think><tool" SEAM "_call>f", "reasoning[a</think>b] text[<tool_call>f]");
}

/* The fault: a streaming parser waits for the first argument before it names the call, and so loses it. */
static void a_call_without_arguments_survives_any_split(void **state)
{
    (void)state;
    expect("</think>" CALL("list_bins"), "list_bins[{}]");
    expect("</think>" CALL("list_bins") CALL("list_bins") "<|observation|>", "list_bins[{}] list_bins[{}]");
}

/* The fault: every argument becomes a string, or every argument that looks like JSON becomes JSON. */
static void arguments_are_typed_by_the_schema(void **state)
{
    (void)state;
    static const char *const cases[][3] = {
        {"count", "6", "6"},
        {"count", " 6\n", "6"},
        {"count", "six", "\"six\""},
        {"tags", "[\"a\",\n1]", "[\"a\", 1]"},
        {"text", "6", "\"6\""},
        {"text", "", "\"\""},
        {"text", " \"a\\\n茶 ", "\" \\\"a\\\\\\n茶 \""},
        {"text", "</think><tool_call><arg_key>", "\"</think><tool_call><arg_key>\""},
        {"text", "</arg" SEAM "_value>", "\"</arg_value>\""},
        {"maybe", "null", "null"},
        {"maybe", "nullable", "\"nullable\""},
        {"maybe", "6", "\"6\""},
        {"either", "true", "true"},
        {"either", "[1]", "\"[1]\""},
        {"level", "2", "\"2\""},
        {"loop", "{}", "{}"},
        {"unlisted", "2.5", "2.5"},
        {"unlisted", "\"quoted\"", "\"\\\"quoted\\\"\""},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        buffer output = {0}, transcript = {0};
        buffer_printf(&output, "</think>" CALL("f" ARGUMENT("%s", "%s")), cases[i][0], cases[i][1]);
        buffer_printf(&transcript, "f[{\"%s\": %s}]", cases[i][0], cases[i][2]);
        expect(output.data, transcript.data);
        buffer_free(&output);
        buffer_free(&transcript);
    }
}

static void loose_markup_is_understood(void **state)
{
    (void)state;
    expect("a" CALL("list_bins"), "reasoning[a] list_bins[{}]");
    expect("</think>\n" CALL(
               " f\n<arg_key> count </arg_key>\n<arg_value>1</arg_value>\n" ARGUMENT("text", "x")) "\n",
           "f[{\"count\": 1, \"text\": \"x\"}]");
    expect("</think>So: " CALL("list_bins") " done", "text[So: ] list_bins[{}] text[ done]");
    expect("</think><tool_call>list_bins" CALL("f"), "list_bins[{}] f[{}]");
}

#define FERRY "lookup[{\"term\": \"ferry times\"}]"

static void a_missing_or_wrong_tag_is_repaired(void **state)
{
    (void)state;
    expect("</think>" CALL("lookup<arg_key>term</arg_key>ferry times</arg_value>"), FERRY);
    expect("</think>" CALL("lookup<arg_key>term</arg_key><arg_value>ferry times") "<|observation|>", FERRY);
    expect("</think>" CALL("lookupterm</arg_key><arg_value>ferry times</arg_value>"), FERRY);
    expect("</think>" CALL("lookup term</arg_key><arg_value>ferry times</arg_value>"), FERRY);
    expect("</think>" CALL("lookup<tool_call>term</arg_key><arg_value>ferry times</arg_value>"), FERRY);
    expect("</think>" CALL("lookup<arg_key>term</arg_key></arg_key><arg_value>ferry times</arg_value>"),
           FERRY);
    expect("</think>lookup" ARGUMENT("term", "ferry times") "</tool_call>", FERRY);
    expect("</think>I look.lookup" ARGUMENT("term", "ferry times") "</tool_call>",
           "text[I look.lookup] " FERRY);
    expect("</think>" CALL("lookup<arg_key>limit</arg_key><arg_value><arg_value>5</arg_value></arg_value>"),
           "lookup[{\"limit\": 5}]");
    expect("</think>look", "text[look]");
    expect("</think>look" CALL("list_bins") "lookup", "text[look] list_bins[{}] text[lookup]");
}

static void a_value_may_quote_tags(void **state)
{
    (void)state;
    static const char *const values[] = {
        "END = '</arg_value>'  # last tag",
        "</arg_value>",
        "<arg_value>",
        "a</tool_call>",
        "'</arg_value></tool_call>' ends it",
        "a</arg_value></tool_call>",
        "a</arg_value></tool_call> ",
        "JOINT = '</arg_value></tool_call><tool_call>'",
        "f'{a}</arg_value><arg_key>{key}</arg_key><arg_value>{b}'",
        "'</arg_value><arg_key>' + key + '</arg_key><arg_value>'",
        "see " ARGUMENT("limit", "5") " here",
        CALL("lookup" ARGUMENT("term", "x") ARGUMENT("limit", "5")),
        CALL("lookup" ARGUMENT("term", "x")) CALL("list_bins"),
        "<arg_key>other</arg_key><arg_value>",
    };
    for (size_t i = 0; i < COUNT_OF(values); i++) {
        buffer output = {0}, transcript = {0};
        buffer_printf(&output,
                      "</think>" CALL("lookup" ARGUMENT("term", "%s") ARGUMENT("limit", "3"))
                          CALL("lookup" ARGUMENT("note", "%s")),
                      values[i], values[i]);
        buffer_printf(&transcript, "lookup[{\"term\": \"%s\", \"limit\": 3}] lookup[{\"note\": \"%s\"}]",
                      values[i], values[i]);
        expect(output.data, transcript.data);
        buffer_truncate(&transcript, (size_t)(strstr(transcript.data, " lookup[") - transcript.data));
        expect_of(&one_call, (sample){0}, output.data, transcript.data);
        buffer_free(&output);
        buffer_free(&transcript);
    }
    expect("</think>" CALL("f" ARGUMENT("tags", "[\"</arg_value>\"]")), "f[{\"tags\": [\"</arg_value>\"]}]");
    expect("a" CALL("f" ARGUMENT("text", "</think>b")), "reasoning[a] f[{\"text\": \"</think>b\"}]");
}

static void reasoning_and_answers_may_mention_tags(void **state)
{
    (void)state;
    expect("The log shows a <tool_call> tag, so explain it.</think>It marks a call.",
           "reasoning[The log shows a <tool_call> tag, so explain it.] text[It marks a call.]");
    expect("Try " CALL("list_bins") "? No.</think>No.",
           "reasoning[Try " CALL("list_bins") "? No.] text[No.]");
    expect(CALL("f") "</think>" CALL("list_bins"), "reasoning[" CALL("f") "] list_bins[{}]");
    expect("a" CALL("list_bins") "</think>", "reasoning[a] list_bins[{}]");
    expect("From <think> to `</think>`.</think>Use `</think>`.",
           "reasoning[From <think> to `</think>`.] text[Use `</think>`.]");
    expect("Say `a`</think>`a`", "reasoning[Say `a`] text[`a`]");
    expect("</think>Use <tool_call> and </tool_call>.", "text[Use <tool_call> and </tool_call>.]");
    expect_of(&usual, (sample){.is_truncated = true}, "Try " CALL("f") " or",
              "reasoning[Try " CALL("f") " or]");
}

static void a_call_of_an_unlisted_tool_is_forwarded(void **state)
{
    (void)state;
    expect("</think>" CALL("search" ARGUMENT("a", "b") ARGUMENT("n", "1")),
           "search[{\"a\": \"b\", \"n\": 1}]");
    expect("</think>" CALL("{name}" ARGUMENT("a", "b")), "text[" CALL("{name}" ARGUMENT("a", "b")) "]");
}

static void a_call_that_lost_an_argument_is_not_whole(void **state)
{
    (void)state;
    expect("</think>" CALL("f" ARGUMENT("count", "1") ARGUMENT("count", "1")), "f[{\"count\": 1}]");
    expect("</think>" CALL("f" ARGUMENT("count", "1") ARGUMENT("count", "2")),
           "f[{\"count\": 1]! text[</tool_call>]");
    expect("</think>" CALL("f<arg_key>text</arg_key>" ARGUMENT("count", "1")),
           "f[{]! text[<arg_key>text</arg_key>" ARGUMENT("count", "1") "</tool_call>]");
    expect("</think>" CALL("f" ARGUMENT("text", "a") " b"), "f[{\"text\": \"a\"]! text[ b</tool_call>]");
    sample cut = {.is_truncated = true};
    expect_of(&usual, cut, "</think><tool_call>f<arg_key>text</arg_key><arg_value>a</tool_call>",
              "f[{\"text\": \"a</tool_call>]!");
    expect_of(&usual, cut, "</think><tool_call>f" ARGUMENT("text", "a") "<arg_key>co",
              "f[{\"text\": \"a\"]!");
    /* A client's stop at </tool_call> also matches the end of an example inside a value. */
    expect_of(&usual, (sample){.n_bytes_stopped = 12},
              "</think><tool_call>f<arg_key>text</arg_key><arg_value>" CALL("g" ARGUMENT("a", "b")),
              "f[{\"text\": \"<tool_call>g" ARGUMENT("a", "b") "]!");
    expect_of(&usual, (sample){.n_bytes_stopped = 12}, "</think>" CALL("f" ARGUMENT("text", "END = '")),
              "f[{\"text\": \"END = '</arg_value>]!");
    expect_of(&usual, cut, "</think>" CALL("f" ARGUMENT("text", "Write `x")),
              "f[{\"text\": \"Write `x</arg_value></tool_call>]!");
    expect_of(&usual, cut, "</think>" CALL("f" ARGUMENT("text", "It's `x`")), "f[{\"text\": \"It's `x`\"}]");
    /* A stop string between two arguments, and one that is the call's own closing tag. */
    expect_of(&usual, (sample){.n_bytes_stopped = 9},
              "</think><tool_call>f" ARGUMENT("count", "1") "<arg_key>", "f[{\"count\": 1]!");
    expect_of(&usual, (sample){.n_bytes_stopped = 12, .is_truncated = true},
              "</think>" CALL("f" ARGUMENT("count", "1")), "f[{\"count\": 1}]");
}

static void a_reply_may_end_after_its_first_call(void **state)
{
    (void)state;
    expect_of(&one_call, (sample){0},
              "</think>" CALL("lookup<arg_key>term</arg_key><arg_value>ferry times") "<|observation|>",
              FERRY);
    expect_of(&one_call, (sample){0}, "Try " CALL("f") "? No.</think>" CALL("list_bins") " and " CALL("f"),
              "reasoning[Try " CALL("f") "? No.] list_bins[{}]");

    token_list ids = {0};
    encode("</think>" CALL("f" ARGUMENT("text", "a")) "<tool_call>f<arg_key>", &ids);
    reply_parser p = reply_parser_new(&one_call);
    for (size_t i = 0; i < ids.count; i++) {
        assert_false(reply_parser_is_done(&p));
        span text = tokenizer_bytes(vocabulary, ids.ids[i]);
        reply_parser_add_token(&p, ids.ids[i], (int32_t)text.length);
        reply_parser_add_text(&p, text);
    }
    assert_true(reply_parser_is_done(&p));
    reply_parser_free(&p);
    token_list_free(&ids);
}

/* A valid output of one or two calls, and the transcript of each call. */
typedef struct {
    sample output;
    buffer calls[2];
    size_t n_calls;
} valid_calls;

static valid_calls random_valid_calls(void)
{
    static const char *const keys[] = {"term", "limit", "note"};
    static const char *const strings[] = {"ferry times", "", " a ", "limit", "lookup", "5", "a<b>茶"};
    valid_calls v = {.n_calls = 1 + below(2)};
    buffer text = {0};
    const char *space = below(4) == 0 ? "\n" : "";
    for (size_t call = 0; call < v.n_calls; call++) {
        uint32_t n_arguments = below(4), first = below(3);
        const char *name = n_arguments > 0 ? "lookup" : "list_bins";
        buffer_printf(&text, "<tool_call>%s", name);
        buffer_printf(&v.calls[call], "%s[{", name);
        for (uint32_t i = 0; i < n_arguments; i++) {
            const char *key = keys[(first + i) % 3], *quote = key == keys[1] ? "" : "\"";
            const char *value = key == keys[1] ? "42" : strings[below(COUNT_OF(strings))];
            buffer_printf(&text, "%s" ARGUMENT("%s", "%s"), i == 0 ? space : "", key, value);
            buffer_printf(&v.calls[call], "%s\"%s\": %s%s%s", i > 0 ? ", " : "", key, quote, value, quote);
        }
        buffer_printf(&text, "</tool_call>%s", space);
        buffer_append_text(&v.calls[call], "}]");
    }
    encode(text.data, &v.output.ids);
    buffer_free(&text);
    return v;
}

/* Removes one tag, or replaces it by another. */
static void damage_one_tag(token_list *ids)
{
    size_t at;
    do
        at = below((uint32_t)ids->count);
    while (ids->ids[at] < usual.format.ids[TAG_CALL] || ids->ids[at] > usual.format.ids[TAG_VALUE_END]);
    if (below(3) == 0)
        memmove(ids->ids + at, ids->ids + at + 1, (--ids->count - at) * sizeof *ids->ids);
    else
        ids->ids[at] = usual.format.ids[below(N_TAGS)];
}

/* Whether every call that the transcript reports as whole is one of the valid calls, unchanged. */
static bool has_only_valid_calls(const valid_calls *v, const char *transcript)
{
    size_t n_whole = 0, n_valid = 0;
    for (const char *at = transcript; *at; at++) {
        n_whole += strncmp(at, "}]", 2) == 0;
        bool is_valid = false;
        for (size_t i = 0; i < v->n_calls && (at == transcript || at[-1] == ' '); i++)
            is_valid |= strncmp(at, v->calls[i].data, v->calls[i].length) == 0;
        n_valid += is_valid;
    }
    return n_whole == n_valid;
}

static void a_call_with_one_damaged_tag_is_repaired_or_visibly_fails(void **state)
{
    (void)state;
    enum { N_TRIALS = 4000 };
    reply_parser_config config = usual;
    config.starts_in_reasoning = false;
    int n_repaired = 0;
    for (int trial = 0; trial < N_TRIALS; trial++) {
        valid_calls v = random_valid_calls();
        buffer expected = parse(&config, &v.output, false), text = {0};
        assert_true(has_only_valid_calls(&v, expected.data));
        damage_one_tag(&v.output.ids);
        buffer result = parse_in_every_way(&config, &v.output, 2);
        bool is_repaired = strcmp(result.data, expected.data) == 0;
        bool shows_failure = strstr(result.data, "]!") || strstr(result.data, "text[");
        detokenize(vocabulary, &v.output.ids, &text);
        if (!is_repaired && !(shows_failure && has_only_valid_calls(&v, result.data)))
            fail_msg("%s gave %s", text.data, result.data);
        n_repaired += is_repaired;
        token_list_free(&v.output.ids);
        buffer *const used[] = {&expected, &result, &text, &v.calls[0], &v.calls[1]};
        for (size_t i = 0; i < COUNT_OF(used); i++)
            buffer_free(used[i]);
    }
    print_message("repaired %d of %d\n", n_repaired, N_TRIALS);
    assert_true(n_repaired > N_TRIALS * 9 / 10);
}

/* Source code or prose that mentions up to four tags, in any order. */
static buffer random_quotation(void)
{
    static const char *const joints[] = {"", "", "', '", " and ", "{x}", "..."};
    buffer value = {0};
    const char *quote = below(2) ? "'" : "";
    buffer_printf(&value, "see %s", quote);
    for (uint32_t n = 1 + below(4); n > 0; n--)
        buffer_printf(&value, "%s%s", reply_tag_text(below(N_TAGS)),
                      n > 1 ? joints[below(COUNT_OF(joints))] : quote);
    return value;
}

static void a_value_that_quotes_any_tags_is_whole_or_visibly_fails(void **state)
{
    (void)state;
    enum { N_TRIALS = 3000 };
    int n_exact = 0;
    for (int trial = 0; trial < N_TRIALS; trial++) {
        buffer value = random_quotation(), output = {0}, expected = {0};
        bool has_limit = below(2);
        buffer_printf(&output, "</think>" CALL("lookup" ARGUMENT("term", "%s") "%s"), value.data,
                      has_limit ? ARGUMENT("limit", "3") : "");
        buffer_printf(&expected, "lookup[{\"term\": \"%s\"%s}]", value.data,
                      has_limit ? ", \"limit\": 3" : "");
        sample s = {0};
        encode(output.data, &s.ids);
        buffer result = parse_in_every_way(below(2) ? &usual : &one_call, &s, 1);
        bool is_exact = strcmp(result.data, expected.data) == 0;
        if (!is_exact && (!strstr(result.data, "]!") || strstr(result.data, "}]")))
            fail_msg("%s gave %s", output.data, result.data);
        n_exact += is_exact;
        token_list_free(&s.ids);
        buffer *const used[] = {&value, &output, &expected, &result};
        for (size_t i = 0; i < COUNT_OF(used); i++)
            buffer_free(used[i]);
    }
    print_message("kept %d of %d whole\n", n_exact, N_TRIALS);
    assert_true(n_exact > N_TRIALS * 99 / 100);
}

/* Well-formed output must not be held back, or a long argument would arrive all at once. */
static void well_formed_output_is_passed_on_before_it_ends(void **state)
{
    (void)state;
    token_list ids = {0};
    encode("A <tool_call> tag.</think>" CALL("f" ARGUMENT("text", "a")) "<tool_call>f" ARGUMENT(
               "count", "1") "<arg_key>text</arg_key><arg_value>b<think>c",
           &ids);
    reply_parser p = reply_parser_new(&usual);
    for (size_t i = 0; i < ids.count; i++) {
        span text = tokenizer_bytes(vocabulary, ids.ids[i]);
        reply_parser_add_token(&p, ids.ids[i], (int32_t)text.length);
        reply_parser_add_text(&p, text);
    }
    buffer out = {0};
    transcribe(&p.reply, &(reply_cursor){0}, &out);
    assert_string_equal(
        out.data,
        "reasoning[A <tool_call> tag.] f[{\"text\": \"a\"}] f[{\"count\": 1, \"text\": \"b<think>c");
    buffer_free(&out);
    reply_parser_free(&p);
    token_list_free(&ids);
}

static void an_unfinished_call_does_not_pass_for_whole(void **state)
{
    (void)state;
    sample cut = {.is_truncated = true};
    expect_of(&usual, cut, "</think><tool_call>f", "text[<tool_call>f]");
    expect_of(&usual, cut, "</think><tool_call>f" ARGUMENT("count", "1"), "f[{\"count\": 1]!");
    expect("</think><tool_call>f<arg_key>text</arg_key><arg_value>ab", "f[{\"text\": \"ab]!");
    expect("</think><tool_call>f" ARGUMENT("count", "1"), "f[{\"count\": 1}]");
}

static void what_a_stop_string_took_stays_out(void **state)
{
    (void)state;
    expect_of(&usual, (sample){.n_bytes_stopped = 3}, "a</think>The capital", "reasoning[a] text[The capi]");
    expect_of(&usual, (sample){.n_bytes_stopped = 9}, "a</think>b", "reasoning[a]");
}

static void only_the_parts_of_the_format_are_parsed(void **state)
{
    (void)state;
    reply_parser_config s = usual;
    s.tools = NULL;
    expect_of(&s, (sample){0}, CALL("f") "</think>a", "reasoning[" CALL("f") "] text[a]");
    s.starts_in_reasoning = false;
    expect_of(&s, (sample){0}, "<think>a</think>" CALL("f"), "reasoning[a] text[" CALL("f") "]");
    s.format.has_thinking = false;
    expect_of(&s, (sample){0}, "<think>a</think>b", "text[<think>a</think>b]");
}

static void the_prompt_says_where_the_model_stands(void **state)
{
    (void)state;
    static const struct {
        const char *prompt;
        reasoning_state state;
    } cases[] = {
        {"<|assistant|><think>", REASONING_OPEN},
        {"<|assistant|><think>\nSo", REASONING_OPEN},
        {"<|assistant|><think></think>\n\n", REASONING_CLOSED},
        {"<|user|>What is <think>?<|assistant|>\n", REASONING_UNDECIDED},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        token_list ids = {0};
        encode(cases[i].prompt, &ids);
        assert_int_equal(reasoning_state_after_prompt(&usual.format, vocabulary, &ids), cases[i].state);
        assert_int_equal(reasoning_state_after_prompt(&(reply_format){0}, vocabulary, &ids),
                         REASONING_CLOSED);
        token_list_free(&ids);
    }
}

static void any_split_of_any_output_parses_alike(void **state)
{
    (void)state;
    static const char *const pieces[] = {
        "<tool_call>f",
        "<tool_call>list_bins",
        "<arg_key>text</arg_key><arg_value>",
        "<arg_key>maybe</arg_key><arg_value>",
        "<arg_key>tags</arg_key><arg_value>",
        "</arg_value>",
        "</tool_call>",
        "null",
        "[1]",
        " ",
        "\n",
        "\"",
        "🍵",
    };
    int n_with_calls = 0;
    for (int i = 0; i < 5000; i++) {
        sample s = {.n_bytes_stopped = below(2) * below(20), .is_truncated = below(2)};
        for (uint32_t n = below(24); n > 0; n--) {
            uint32_t kind = below(6);
            if (kind == 0)
                token_list_append(&s.ids, usual.format.ids[below(N_TAGS)]);
            else if (kind == 1) /* parts of characters, special tokens and ids without text among them */
                token_list_append(&s.ids, (int32_t)below((uint32_t)tokenizer_size(vocabulary) + 8));
            else
                encode(pieces[below(COUNT_OF(pieces))], &s.ids);
        }
        reply_parser_config config = usual;
        config.starts_in_reasoning = below(2);
        config.ends_after_first_call = below(4) == 0;
        s.keeps_special_tokens = below(2);
        buffer result = parse_in_every_way(&config, &s, 4);
        n_with_calls += strstr(result.data, "f[{\"") != NULL;
        buffer_free(&result);
        token_list_free(&s.ids);
    }
    assert_true(n_with_calls > 250);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reasoning_is_kept_apart),
        cmocka_unit_test(a_call_without_arguments_survives_any_split),
        cmocka_unit_test(arguments_are_typed_by_the_schema),
        cmocka_unit_test(loose_markup_is_understood),
        cmocka_unit_test(a_missing_or_wrong_tag_is_repaired),
        cmocka_unit_test(a_value_may_quote_tags),
        cmocka_unit_test(reasoning_and_answers_may_mention_tags),
        cmocka_unit_test(a_call_of_an_unlisted_tool_is_forwarded),
        cmocka_unit_test(a_call_that_lost_an_argument_is_not_whole),
        cmocka_unit_test(a_reply_may_end_after_its_first_call),
        cmocka_unit_test(a_call_with_one_damaged_tag_is_repaired_or_visibly_fails),
        cmocka_unit_test(a_value_that_quotes_any_tags_is_whole_or_visibly_fails),
        cmocka_unit_test(well_formed_output_is_passed_on_before_it_ends),
        cmocka_unit_test(an_unfinished_call_does_not_pass_for_whole),
        cmocka_unit_test(what_a_stop_string_took_stays_out),
        cmocka_unit_test(only_the_parts_of_the_format_are_parsed),
        cmocka_unit_test(the_prompt_says_where_the_model_stands),
        cmocka_unit_test(any_split_of_any_output_parses_alike),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
