/* Lets pytest compare the text code with Python's. Each line of input is a JSON request, answered by a line
 * with "result" or "error".
 *
 *   {"open": PATH}                              the tokenizer for the requests that follow; gives its size
 *   {"encode": TEXT}                            gives ids
 *   {"decode": IDS, "skip_special": BOOL}       gives the bytes that each id adds, and then the end
 *   {"template": SOURCE, "variables": OBJECT}   gives the output
 *   {"json": TEXT}                              gives the text, parsed and written again
 *   {"grammar": {KIND: SOURCE}, "walks": N}     gives the ids of N random outputs, null for one without end
 *   {"grammar": {KIND: SOURCE}, "match": IDS}   gives whether they are a whole output */
#include "ops/random.h"
#include "text/detokenizer.h"
#include "text/grammar.h"
#include "text/jinja.h"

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
    bool ok = template && jinja_render(template, json_field(request, "variables"), &text, err);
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

static grammar *compile(grammar_compiler *c, const json_object *spec, error *err)
{
    if (json_field(spec, "regex"))
        return grammar_of_regex(c, json_span(json_field(spec, "regex")), err);
    if (json_field(spec, "choice"))
        return grammar_of_choices(c, json_field(spec, "choice"), err);
    json_object *listed = json_field(spec, "tools");
    if (!listed)
        return grammar_of_schema(c, json_field(spec, "schema"), err);
    grammar_tool *tools = xcalloc(json_object_object_length(listed), sizeof *tools);
    size_t n_tools = 0;
    json_object_object_foreach(listed, name, parameters)
    {
        tools[n_tools++] = (grammar_tool){span_of(name), parameters};
    }
    grammar *g = grammar_of_tool_calls(c, tools, n_tools, json_field(spec, "parallel") != NULL, err);
    free(tools);
    return g;
}

/* Tokens that close something are favoured, so that most walks end. */
static int32_t random_allowed(const tokenizer *t, const uint32_t *mask, uint64_t key)
{
    int32_t winner = -1;
    float best = -INFINITY;
    for (int32_t id = 0; id <= tokenizer_size(t); id++) {
        if (!(mask[id / 32] >> id % 32 & 1))
            continue;
        span text = tokenizer_bytes(t, id);
        bool closes = text.length == 0 || strchr("\"]},<", text.data[0]);
        float score = gumbel_noise(key, id) + (closes ? 3.0F : 0);
        winner = score > best ? id : winner;
        best = fmaxf(best, score);
    }
    return winner;
}

static bool walk(const tokenizer *t, grammar *g, uint64_t seed, buffer *result, error *err)
{
    enum { MAX_TOKENS = 400 };
    int32_t end = tokenizer_size(t), id = -1;
    grammar_matcher *m = grammar_matcher_create(g, end + 1, &end, 1);
    uint32_t *mask = xcalloc(end / 32 + 1, sizeof *mask);
    token_list output = {0};
    bool ok = true;
    while (ok && id != end && output.count < MAX_TOKENS) {
        ok = grammar_matcher_fill_mask(m, mask, err);
        id = random_allowed(t, mask, noise_key(seed, (int32_t)output.count));
        ok = ok && (grammar_matcher_accept(m, id) || fail(err, "token %d is allowed but not accepted", id));
        if (id != end)
            token_list_append(&output, id);
    }
    if (id == end)
        write_ids(result, &output);
    else
        buffer_append_text(result, "null");
    token_list_free(&output);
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

static bool follow_grammar(const tokenizer *t, const json_object *request, buffer *result, error *err)
{
    grammar_compiler *c = grammar_compiler_create(t);
    grammar *g = compile(c, json_field(request, "grammar"), err);
    grammar_compiler_free(c);
    bool ok = g != NULL;
    if (ok && json_field(request, "match")) {
        buffer_append_text(result, matches(t, g, json_field(request, "match")) ? "true" : "false");
    } else {
        buffer_append_byte(result, '[');
        for (int seed = 0; ok && seed < json_object_get_int(json_field(request, "walks")); seed++) {
            buffer_append_text(result, seed > 0 ? "," : "");
            ok = walk(t, g, seed, result, err);
        }
        buffer_append_byte(result, ']');
    }
    grammar_release(g);
    return ok;
}

static bool answer(tokenizer **t, const json_object *request, buffer *result, error *err)
{
    if (json_field(request, "template"))
        return render(request, result, err);
    if (json_field(request, "json"))
        return rewrite_json(request, result, err);
    if (json_field(request, "open"))
        return open_tokenizer(t, request, result, err);
    if (!*t)
        return fail(err, "no tokenizer is open");
    if (json_field(request, "grammar"))
        return follow_grammar(*t, request, result, err);
    return json_field(request, "encode") ? encode(*t, request, result, err)
                                         : decode(*t, request, result, err);
}

int main(void)
{
    tokenizer *t = NULL;
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; (length = getline(&line, &capacity, stdin)) > 0;) {
        error err;
        buffer result = {0};
        json_object *request = json_parse_object((span){line, (size_t)length}, &err);
        bool ok = request && answer(&t, request, &result, &err);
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
    tokenizer_close(t);
    return 0;
}
