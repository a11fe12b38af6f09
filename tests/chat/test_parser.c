/* The output parser, on the tiny models' vocabulary. */
#include "base/common.h"
#include "base/utf8.h"
#include "chat/parser.h"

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
    " {\"function\": {\"name\": \"f\", \"parameters\": {"
    "  \"$defs\": {\"word\": {\"type\": \"string\"}, \"loop\": {\"anyOf\": [{\"$ref\": \"#/$defs/loop\"},"
    "              {\"$ref\": \"#/$defs/loop\"}, {\"$ref\": \"#/$defs/loop\"}, {\"$ref\": "
    "\"#/$defs/loop\"}]}},"
    "  \"properties\": {\"text\": {\"type\": \"string\"}, \"count\": {\"type\": \"integer\"},"
    "   \"tags\": {\"type\": \"array\"}, \"maybe\": {\"type\": [\"string\", \"null\"]},"
    "   \"either\": {\"anyOf\": [{\"type\": \"boolean\"}, {\"$ref\": \"#/$defs/word\"}]},"
    "   \"level\": {\"enum\": [\"1\", \"2\"]}, \"loop\": {\"$ref\": \"#/$defs/loop\"}}}}}]";

static tokenizer *vocabulary;
static parser_setup usual;

static int set_up(void **state)
{
    (void)state;
    error err;
    vocabulary = tokenizer_open("tiny/tiny-flash/tokenizer.json", &err);
    if (!vocabulary)
        return 1;
    usual = (parser_setup){.format = find_reply_format(vocabulary),
                           .tokenizer = vocabulary,
                           .skips_special_tokens = true,
                           .starts_in_reasoning = true};
    return !json_parse(span_of(tools), &usual.tools, &err);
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

/* Writes what a stream would carry, as in thought[...] text[...] name[...], with ! after a cut call. */
static void transcribe(const reply *r, reply_cursor *cursor, buffer *out)
{
    for (reply_change change; reply_read(r, cursor, &change);) {
        const reply_block *block = change.block;
        if (change.begins)
            buffer_printf(out, "%s%s[", change.index ? " " : "",
                          block->kind == BLOCK_CALL   ? block->name.data
                          : block->kind == BLOCK_TEXT ? "text"
                                                      : "thought");
        assert_true(utf8_is_valid(change.text));
        buffer_append(out, change.text.data, change.text.length);
        if (!change.ends)
            continue;
        buffer_append_text(out, block->is_cut ? "]!" : "]");
        if (block->kind == BLOCK_CALL) {
            buffer arguments = {0};
            error err;
            buffer_append(&arguments, block->text.data, block->n_whole_bytes);
            buffer_append_byte(&arguments, '}');
            assert_true(block->is_cut || span_equal(buffer_span(&arguments), buffer_span(&block->text)));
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
    bool is_cut;
} sample;

/* With `is_split`, tokens come in random runs, and their text lags by a random number of characters. */
static buffer parse(const parser_setup *setup, const sample *s, bool is_split)
{
    buffer text = {0}, out = {0};
    size_t *ends = xcalloc(s->ids.count + 1, sizeof *ends), n_sent = 0;
    detokenizer decoder = {.tokenizer = vocabulary, .skip_special = setup->skips_special_tokens};
    for (size_t i = 0; i < s->ids.count; i++) {
        detokenizer_push(&decoder, s->ids.ids[i], &text);
        ends[i] = text.length;
    }
    detokenizer_finish(&decoder, &text);
    const char *all = buffer_span(&text).data;
    size_t n_bytes = utf8_valid_length((span){all, text.length - MIN(text.length, s->n_bytes_stopped)});

    reply_parser p = parser_new(setup);
    reply_cursor cursor = {0};
    for (size_t i = 0; i < s->ids.count; i++) {
        parser_add_token(&p, s->ids.ids[i]);
        if (!is_split || below(3) == 0)
            continue;
        size_t n_ready = MIN(ends[i], n_bytes) - n_sent, n_held = below(2) * below(16);
        span fresh = {all + n_sent, n_ready - MIN(n_ready, n_held)};
        fresh.length = utf8_valid_length(fresh);
        parser_add_text(&p, fresh);
        n_sent += fresh.length;
        transcribe(&p.reply, &cursor, &out);
    }
    parser_add_text(&p, (span){all + n_sent, n_bytes - n_sent});
    parser_finish(&p, s->is_cut);
    transcribe(&p.reply, &cursor, &out);
    buffer_printf(&out, "%c%zu", 0, p.reply.n_reasoning_tokens);
    parser_free(&p);
    buffer_free(&text);
    free(ends);
    return out;
}

/* Returns the transcript, having checked that splitting changes nothing. */
static buffer parse_in_every_way(const parser_setup *setup, const sample *s, int n_splits)
{
    buffer whole = parse(setup, s, false);
    for (int i = 0; i < n_splits; i++) {
        buffer split = parse(setup, s, true);
        assert_string_equal(split.data, whole.data);
        assert_true(span_equal(buffer_span(&split), buffer_span(&whole)));
        buffer_free(&split);
    }
    return whole;
}

static void expect_of(const parser_setup *setup, sample s, const char *output, const char *transcript)
{
    encode(output, &s.ids);
    buffer result = parse_in_every_way(setup, &s, 50);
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
    expect("Hm, 茶.</think>Tea 🍵<|user|>", "thought[Hm, 茶.] text[Tea 🍵]");
    expect("</think>a</think>b", "text[ab]");
    expect("<think>a</think>", "thought[a] text[]");
    expect("still thinking", "thought[still thinking]");
    expect("a</think>\n b<think>", "thought[a] text[\n b<think>]");
    expect("a</th" SEAM "ink>b</think><tool" SEAM "_call>f", "thought[a</think>b] text[<tool_call>f]");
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
    expect("a" CALL("list_bins"), "thought[a] list_bins[{}]");
    expect("</think>\n" CALL(
               " f\n<arg_key> count </arg_key>\n<arg_value>1</arg_value>\n" ARGUMENT("text", "x")) "\n",
           "f[{\"count\": 1, \"text\": \"x\"}]");
    expect("</think>So: " CALL("list_bins") " done", "text[So: ] list_bins[{}] text[ done]");
    expect("</think><tool_call>list_bins" CALL("f"), "list_bins[{}] f[{}]");
    expect("</think>" CALL("g" ARGUMENT("a", "b")), "text[" CALL("g" ARGUMENT("a", "b")) "]");
}

static void an_unfinished_call_does_not_pass_for_whole(void **state)
{
    (void)state;
    sample cut = {.is_cut = true};
    expect_of(&usual, cut, "</think><tool_call>f", "text[<tool_call>f]");
    expect_of(&usual, cut, "</think><tool_call>f" ARGUMENT("count", "1"), "f[{\"count\": 1]!");
    expect("</think><tool_call>f<arg_key>text</arg_key><arg_value>ab", "f[{\"text\": \"ab]!");
    expect("</think><tool_call>f" ARGUMENT("count", "1"), "f[{\"count\": 1}]");
}

static void what_a_stop_string_took_stays_out(void **state)
{
    (void)state;
    expect_of(&usual, (sample){.n_bytes_stopped = 3}, "a</think>The capital", "thought[a] text[The capi]");
    expect_of(&usual, (sample){.n_bytes_stopped = 9}, "a</think>b", "thought[a]");
}

static void only_the_parts_of_the_format_are_parsed(void **state)
{
    (void)state;
    parser_setup s = usual;
    s.tools = NULL;
    expect_of(&s, (sample){0}, CALL("f") "</think>a", "thought[" CALL("f") "] text[a]");
    s.starts_in_reasoning = false;
    expect_of(&s, (sample){0}, "<think>a</think>" CALL("f"), "thought[a] text[" CALL("f") "]");
    s.format.has_thinking = false;
    expect_of(&s, (sample){0}, "<think>a</think>b", "text[<think>a</think>b]");
}

static void the_prompt_says_where_the_model_stands(void **state)
{
    (void)state;
    static const struct {
        const char *prompt;
        thought_state state;
    } cases[] = {
        {"<|assistant|><think>", THOUGHT_OPEN},
        {"<|assistant|><think>\nSo", THOUGHT_OPEN},
        {"<|assistant|><think></think>\n\n", THOUGHT_NONE},
        {"<|user|>What is <think>?<|assistant|>\n", THOUGHT_UNDECIDED},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        token_list ids = {0};
        encode(cases[i].prompt, &ids);
        assert_int_equal(thought_after(&usual.format, vocabulary, &ids), cases[i].state);
        assert_int_equal(thought_after(&(reply_format){0}, vocabulary, &ids), THOUGHT_NONE);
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
        sample s = {.n_bytes_stopped = below(2) * below(20), .is_cut = below(2)};
        for (uint32_t n = below(24); n > 0; n--) {
            uint32_t kind = below(6);
            if (kind == 0)
                token_list_append(&s.ids, usual.format.ids[below(N_TAGS)]);
            else if (kind == 1) /* parts of characters, special tokens and ids without text among them */
                token_list_append(&s.ids, (int32_t)below((uint32_t)tokenizer_size(vocabulary) + 8));
            else
                encode(pieces[below(COUNT_OF(pieces))], &s.ids);
        }
        parser_setup setup = usual;
        setup.starts_in_reasoning = below(2);
        setup.skips_special_tokens = below(2);
        buffer result = parse_in_every_way(&setup, &s, 4);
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
        cmocka_unit_test(an_unfinished_call_does_not_pass_for_whole),
        cmocka_unit_test(what_a_stop_string_took_stays_out),
        cmocka_unit_test(only_the_parts_of_the_format_are_parsed),
        cmocka_unit_test(the_prompt_says_where_the_model_stands),
        cmocka_unit_test(any_split_of_any_output_parses_alike),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
