/* Lets pytest compare the text code with Python's. Each line of input is a JSON request, answered by a line
 * with "result" or "error".
 *
 *   {"open": PATH}                              the tokenizer for the requests that follow; gives its size
 *   {"encode": TEXT}                            gives ids
 *   {"decode": IDS, "skip_special": BOOL}       gives the bytes that each id adds, and then the end
 *   {"template": SOURCE, "variables": OBJECT}   gives the output
 *   {"json": TEXT}                              gives the text, parsed and written again */
#include "text/detokenizer.h"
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

static bool encode(const tokenizer *t, const json_object *request, buffer *result, error *err)
{
    token_list list = {0};
    bool ok = tokenizer_encode(t, json_span(json_field(request, "encode")), &list, err);
    buffer_append_byte(result, '[');
    for (size_t i = 0; i < list.count; i++)
        buffer_printf(result, i > 0 ? ",%d" : "%d", list.ids[i]);
    buffer_append_byte(result, ']');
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
