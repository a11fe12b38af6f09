/* Lets pytest compare the text code with Python's. Each line of input is a JSON request, answered by a line
 * with "result" or "error".
 *
 *   {"open": PATH}                              the tokenizer for the requests that follow; gives its size
 *   {"encode": TEXT}                            gives ids
 *   {"decode": IDS, "skip_special": BOOL}       gives the bytes that each id adds, and then the end
 *   {"template": SOURCE, "variables": OBJECT}   gives the output
 *   {"json": TEXT}                              gives the text, parsed and written again
 *   {"grammar": {KIND: SOURCE}, "walks": N}     gives the ids of N random outputs, null for one without end
 *   {"grammar": {KIND: SOURCE}, "match": [IDS]} gives whether each list of ids is a whole output
 *   {"pcre2": PATTERN, "texts": [TEXT]}         gives whether PCRE2 finds the pattern in each, null if it
 * gave up */
#include "chat/arguments.h"
#include "ops/random.h"
#include "text/detokenizer.h"
#include "text/grammar.h"
#include "text/jinja.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdio.h>
#include <stdlib.h>

static bool open_tokenizer(tokenizer **t, const json_object *request, buffer *result, error *err)
{
    tokenizer_close(*t);
    *t = tokenizer_open(json_span(json_field(request, "open")).data, err);
    if (*t)
        buffer_printf(result, "%d", tokenizer_size(*t));
    return *t != NULL;
}

static void write_ids(buffer *result, const token_list *list)
{
    buffer_append_byte(result, '[');
    for (size_t i = 0; i < list->count; i++)
        buffer_printf(result, i > 0 ? ",%d" : "%d", list->ids[i]);
    buffer_append_byte(result, ']');
}

static bool encode(const tokenizer *t, const json_object *request, buffer *result, error *err)
{
    token_list list = {0};
    bool ok = tokenizer_encode(t, json_span(json_field(request, "encode")), &list, err);
    write_ids(result, &list);
    token_list_free(&list);
    return ok;
}

static bool decode(const tokenizer *t, const json_object *request, buffer *result, error *err)
{
    detokenizer d = {.tokenizer = t};
    if (!json_get_bool(request, "skip_special", &d.skip_special, err))
        return false;
    const json_object *ids = json_field(request, "decode");
    buffer piece = {0};
    for (size_t i = 0; i <= json_object_array_length(ids); i++) {
        buffer_truncate(&piece, 0);
        if (i < json_object_array_length(ids))
            detokenizer_push(&d, json_object_get_int(json_object_array_get_idx(ids, i)), &piece);
        else
            detokenizer_finish(&d, &piece);
        /* In hexadecimal, since the JSON writer would repair invalid text. */
        buffer_append_text(result, i > 0 ? ",\"" : "[\"");
        for (size_t at = 0; at < piece.length; at++)
            buffer_printf(result, "%02x", (uint8_t)piece.data[at]);
        buffer_append_byte(result, '"');
    }
    buffer_append_byte(result, ']');
    buffer_free(&piece);
    return true;
}

static bool render(const json_object *request, buffer *result, error *err)
{
    buffer text = {0};
    jinja_template *template = jinja_compile(json_span(json_field(request, "template")), err);
    bool ok = template && jinja_render(template, json_field(request, "variables"), NULL, &text, NULL, err);
    json_write_string(result, buffer_span(&text));
    jinja_free(template);
    buffer_free(&text);
    return ok;
}

static bool rewrite_json(const json_object *request, buffer *result, error *err)
{
    json_object *value;
    if (!json_parse(json_span(json_field(request, "json")), &value, err))
        return false;
    buffer text = {0};
    json_write(&text, value, NULL);
    json_write_string(result, buffer_span(&text));
    json_object_put(value);
    buffer_free(&text);
    return true;
}

static grammar *compile(grammar_compiler *c, const json_object *asked, error *err)
{
    static const struct {
        const char *key;
        answer_kind kind;
    } answers[] = {{"schema", ANSWER_SCHEMA},
                   {"regex", ANSWER_REGEX},
                   {"choice", ANSWER_CHOICES},
                   {"ebnf", ANSWER_GRAMMAR},
                   {"text", ANSWER_TEXT}};
    grammar_spec spec = {
        .answer = ANSWER_NONE,
        .is_parallel = json_field(asked, "parallel") != NULL,
        .reads_as_string = argument_is_read_as_string,
    };
    for (size_t i = 0; i < COUNT_OF(answers); i++) {
        if (json_field(asked, answers[i].key)) {
            spec.answer = answers[i].kind;
            spec.value = json_field(asked, answers[i].key);
        }
    }
    json_object *listed = json_field(asked, "tools");
    if (!listed)
        return grammar_compile(c, &spec, err);
    grammar_tool *tools = xcalloc(json_object_object_length(listed), sizeof *tools);
    json_object_object_foreach(listed, name, parameters)
    {
        span lark = json_span(json_field(json_field(asked, "lark"), name));
        tools[spec.n_tools++] = (grammar_tool){.name = span_of(name),
                                               .parameters = parameters,
                                               .is_strict = json_field(json_field(asked, "strict"), name),
                                               .has_format = lark.length > 0,
                                               .lark = lark};
    }
    spec.tools = tools;
    grammar *g = grammar_compile(c, &spec, err);
    free(tools);
    return g;
}

/* A token that closes something is picked half of the time, if one is allowed, so that most walks end. */
static int32_t random_allowed(const tokenizer *t, const uint32_t *mask, uint64_t key, token_list picks[2])
{
    picks[0].count = picks[1].count = 0;
    for (int32_t word = 0; word <= tokenizer_size(t) / 32; word++) {
        for (uint32_t bits = mask[word]; bits != 0; bits &= bits - 1) {
            int32_t id = 32 * word + __builtin_ctz(bits);
            span text = tokenizer_bytes(t, id);
            bool closes = text.length == 0 || strchr("\"]},<", text.data[0]);
            token_list_append(&picks[closes], id);
        }
    }
    bool closes = picks[0].count == 0 || (picks[1].count > 0 && random_bits(key, 0) % 2 == 0);
    return picks[closes].count > 0 ? picks[closes].ids[random_bits(key, 1) % picks[closes].count] : -1;
}

static bool walk(const tokenizer *t, grammar *g, uint64_t seed, buffer *result, error *err)
{
    enum { MAX_TOKENS = 1500 };
    int32_t end = tokenizer_size(t), id = -1;
    grammar_matcher *m = grammar_matcher_create(g, end + 1, &end, 1);
    uint32_t *mask = xcalloc(end / 32 + 1, sizeof *mask);
    token_list output = {0}, picks[2] = {0};
    bool ok = true;
    while (ok && id != end && output.count < MAX_TOKENS) {
        ok = grammar_matcher_fill_mask(m, mask, err);
        id = random_allowed(t, mask, noise_key(seed, (int32_t)output.count), picks);
        ok = ok && (grammar_matcher_accept(m, id) || fail(err, "token %d is allowed but not accepted", id));
        if (id != end)
            token_list_append(&output, id);
    }
    if (id == end)
        write_ids(result, &output);
    else
        buffer_append_text(result, "null");
    token_list_free(&output);
    token_list_free(&picks[0]);
    token_list_free(&picks[1]);
    free(mask);
    grammar_matcher_free(m);
    return ok;
}

static bool matches(const tokenizer *t, grammar *g, const json_object *ids)
{
    int32_t end = tokenizer_size(t);
    grammar_matcher *m = grammar_matcher_create(g, end + 1, &end, 1);
    uint32_t *mask = xcalloc(end / 32 + 1, sizeof *mask);
    bool is_match = true;
    for (size_t i = 0; is_match && i <= json_object_array_length(ids); i++) {
        int32_t id =
            i < json_object_array_length(ids) ? json_object_get_int(json_object_array_get_idx(ids, i)) : end;
        error ignored;
        is_match = grammar_matcher_fill_mask(m, mask, &ignored) && mask[id / 32] >> id % 32 & 1 &&
                   grammar_matcher_accept(m, id);
    }
    free(mask);
    grammar_matcher_free(m);
    return is_match;
}

/* The tokenizer, and the compiler that has indexed its vocabulary. */
typedef struct {
    tokenizer *tokenizer;
    grammar_compiler *grammars;
} session;

static bool follow_grammar(session *s, const json_object *request, buffer *result, error *err)
{
    s->grammars = s->grammars ? s->grammars : grammar_compiler_create(s->tokenizer);
    grammar *g = compile(s->grammars, json_field(request, "grammar"), err);
    const json_object *outputs = json_field(request, "match");
    bool ok = g != NULL;
    buffer_append_byte(result, '[');
    for (size_t i = 0; ok && i < json_count(outputs); i++)
        buffer_printf(result, "%s%s", i > 0 ? "," : "",
                      matches(s->tokenizer, g, json_object_array_get_idx(outputs, i)) ? "true" : "false");
    for (int seed = 0; ok && seed < json_object_get_int(json_field(request, "walks")); seed++) {
        buffer_append_text(result, seed > 0 ? "," : "");
        ok = walk(s->tokenizer, g, seed, result, err) || error_prefix(err, "walk %d", seed);
    }
    buffer_append_byte(result, ']');
    grammar_release(g);
    return ok;
}

/* PCRE2 is the reference for glim's own regexes. */
static bool match_with_pcre2(const json_object *request, buffer *result, error *err)
{
    span pattern = json_span(json_field(request, "pcre2"));
    int code;
    PCRE2_SIZE offset;
    pcre2_code *compiled = pcre2_compile((PCRE2_SPTR)pattern.data, pattern.length,
                                         PCRE2_UTF | PCRE2_DOLLAR_ENDONLY, &code, &offset, NULL);
    if (!compiled)
        return fail(err, "PCRE2's error %d at byte %zu", code, offset);
    pcre2_match_data *match = pcre2_match_data_create_from_pattern(compiled, NULL);
    const json_object *texts = json_field(request, "texts");
    buffer_append_byte(result, '[');
    for (size_t i = 0; i < json_count(texts); i++) {
        span text = json_span(json_object_array_get_idx(texts, i));
        code = pcre2_match(compiled, (PCRE2_SPTR)text.data, text.length, 0, 0, match, NULL);
        buffer_printf(result, "%s%s", i > 0 ? "," : "",
                      code > 0                      ? "true"
                      : code == PCRE2_ERROR_NOMATCH ? "false"
                                                    : "null");
    }
    buffer_append_byte(result, ']');
    pcre2_match_data_free(match);
    pcre2_code_free(compiled);
    return true;
}

static bool answer(session *s, const json_object *request, buffer *result, error *err)
{
    if (json_field(request, "template"))
        return render(request, result, err);
    if (json_field(request, "json"))
        return rewrite_json(request, result, err);
    if (json_field(request, "pcre2"))
        return match_with_pcre2(request, result, err);
    if (json_field(request, "open")) {
        grammar_compiler_free(s->grammars);
        s->grammars = NULL;
        return open_tokenizer(&s->tokenizer, request, result, err);
    }
    if (!s->tokenizer)
        return fail(err, "no tokenizer is open");
    if (json_field(request, "grammar"))
        return follow_grammar(s, request, result, err);
    return json_field(request, "encode") ? encode(s->tokenizer, request, result, err)
                                         : decode(s->tokenizer, request, result, err);
}

int main(void)
{
    session s = {0};
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; (length = getline(&line, &capacity, stdin)) > 0;) {
        error err;
        buffer result = {0};
        json_object *request = json_parse_object((span){line, (size_t)length}, &err);
        bool ok = request && answer(&s, request, &result, &err);
        if (!ok) {
            buffer_truncate(&result, 0);
            json_write_string(&result, span_of(err.message));
        }
        printf("{\"%s\": %s}\n", ok ? "result" : "error", result.data);
        fflush(stdout);
        json_object_put(request);
        buffer_free(&result);
    }
    free(line);
    grammar_compiler_free(s.grammars);
    tokenizer_close(s.tokenizer);
    return 0;
}
