#include "chat/template.h"

#include "base/common.h"
#include "text/jinja.h"
#include "weights/checkpoint.h"
#include "weights/gguf/text.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_TEMPLATE_BYTES = 1 << 20 };

typedef enum { PARSER_DEFAULT, PARSER_OFF, PARSER_ON } parser_choice;

struct chat_template {
    buffer source;
    jinja_template *jinja; /* null if the checkpoint has none */
    json_object *config;   /* tokenizer_config.json, or null */
    json_object *defaults; /* the operator's variables, or null */
    bool joins_parts;
    parser_choice reasoning, calls;
};

/* ---- Rendering ---- */

/* Copied rather than shared, because json-c's reference counts belong to one thread. */
static void add_special_tokens(json_object *context, const json_object *config)
{
    static const char *const names[] = {"bos_token", "eos_token", "pad_token", "unk_token"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const json_object *token = json_field(config, names[i]), *content = json_field(token, "content");
        if (token)
            json_object_object_add(context, names[i],
                                   json_object_new_string(json_span(content ? content : token).data));
    }
}

/* The variables that transformers gives a template. */
static json_object *new_context(const chat_template *t, const conversation *c)
{
    json_object *context = NULL;
    if (!t->defaults || json_object_deep_copy(t->defaults, &context, NULL) != 0)
        context = json_object_new_object();
    bool has_tools = json_object_array_length(c->tools) > 0;
    json_object_object_add(context, "messages", json_object_get(c->messages));
    json_object_object_add(context, "tools", has_tools ? json_object_get(c->tools) : NULL);
    json_object_object_add(context, "add_generation_prompt",
                           json_object_new_boolean(c->end == CONVERSATION_ASKS));
    add_special_tokens(context, t->config);
    json_object_object_foreach(c->options, key, value)
    {
        json_object_object_add(context, key, json_object_get(value));
    }
    return context;
}

static bool render(const chat_template *t, const conversation *c, buffer *text, error *err)
{
    json_object *context = new_context(t, c);
    bool ok = jinja_render(t->jinja, context, text, err) || error_prefix(err, "the chat template");
    json_object_put(context);
    return ok;
}

/* Cuts off whatever the template puts after the last message's text. */
static bool render_unfinished(const chat_template *t, conversation *c, buffer *text, error *err)
{
    static const char mark[] = "GLIM_END_OF_FINAL_MESSAGE";
    const size_t n_bytes = sizeof mark - 1;
    if (!conversation_mark_end(c, mark))
        return fail(err, "the last message cannot be continued, since it does not end in text");
    if (!render(t, c, text, err))
        return false;
    for (size_t end = text->length; end >= n_bytes; end--) {
        if (memcmp(text->data + end - n_bytes, mark, n_bytes) == 0) {
            buffer_truncate(text, end - n_bytes);
            return true;
        }
    }
    return fail(err, "the last message cannot be continued, since the chat template leaves it out");
}

/* Tokenises the text between the pictures' marks. */
static bool encode_around_marks(span text, const conversation *c, const tokenizer *vocabulary,
                                token_list *out, picture_marks *marks, error *err)
{
    size_t mark_length = strlen(c->picture_mark);
    for (const char *mark;
         mark_length > 0 && (mark = memmem(text.data, text.length, c->picture_mark, mark_length));) {
        char *end;
        size_t number = strtoul(mark + mark_length, &end, 10);
        if (*end != '.' || number >= c->n_pictures || marks->count == c->n_pictures)
            return fail(err, "the chat template repeats or garbles an image");
        if (!tokenizer_encode(vocabulary, (span){text.data, (size_t)(mark - text.data)}, out, err))
            return false;
        marks->items[marks->count++] = (picture_mark){number, out->count};
        text = (span){end + 1, text.length - (size_t)(end + 1 - text.data)};
    }
    return tokenizer_encode(vocabulary, text, out, err);
}

bool chat_template_encode(const chat_template *t, conversation *c, const tokenizer *vocabulary,
                          token_list *out, picture_marks *marks, error *err)
{
    if (!t->jinja)
        return fail(err,
                    "the checkpoint has no chat template, in chat_template.jinja or tokenizer_config.json");
    conversation_settle(c, t->joins_parts);
    buffer text = {0};
    bool ok =
        (c->end == CONVERSATION_CONTINUES ? render_unfinished(t, c, &text, err) : render(t, c, &text, err)) &&
        encode_around_marks(buffer_span(&text), c, vocabulary, out, marks, err);
    buffer_free(&text);
    return ok;
}

json_object *chat_template_describe(const chat_template *t)
{
    json_object *info = json_object_new_object();
    add_special_tokens(info, t->config);
    json_object_object_add(info, "chat_template",
                           t->jinja ? json_object_new_string(buffer_span(&t->source).data) : NULL);
    return info;
}

/* ---- Opening ---- */

/* Puts the file's path in `path`, and says whether the file exists. */
static bool find_file(buffer *path, const char *folder, const char *name)
{
    buffer_truncate(path, 0);
    buffer_printf(path, "%s/%s", folder, name);
    return access(path->data, F_OK) == 0;
}

/* The config holds one template, or a list of named ones. */
static const json_object *template_in_config(const json_object *config)
{
    const json_object *entry = json_field(config, "chat_template");
    if (!json_object_is_type(entry, json_type_array))
        return entry;
    for (size_t i = 0; i < json_object_array_length(entry); i++) {
        const json_object *named = json_object_array_get_idx(entry, i);
        if (json_is_text(json_field(named, "name"), "default"))
            return json_field(named, "template");
    }
    return NULL;
}

static bool read_override(chat_template *t, const char *path_or_text, error *err)
{
    if (access(path_or_text, F_OK) == 0 || !strchr(path_or_text, '{'))
        return buffer_read_file(&t->source, path_or_text, MAX_TEMPLATE_BYTES, err) ||
               error_prefix(err, "--chat-template");
    buffer_append_text(&t->source, path_or_text);
    return true;
}

static bool read_files(chat_template *t, const char *folder, const char *override, buffer *path, error *err)
{
    bool is_gguf = checkpoint_is_gguf(folder);
    if (is_gguf || find_file(path, folder, "tokenizer_config.json")) {
        t->config = is_gguf ? gguf_read_tokenizer_config(folder, err) : json_read_file(path->data, err);
        if (!t->config)
            return false;
    }
    if (override)
        return read_override(t, override, err);
    if (!is_gguf && find_file(path, folder, "chat_template.jinja"))
        return buffer_read_file(&t->source, path->data, MAX_TEMPLATE_BYTES, err);
    span text = json_span(template_in_config(t->config));
    buffer_append(&t->source, text.data, text.length);
    return true;
}

/* Whether the template shows a text part as it shows a string. Trying is surer than reading its source. */
static bool understands_parts(const chat_template *t)
{
    conversation c = conversation_new();
    buffer of_string = {0}, of_part = {0};
    error ignored;
    conversation_begin(&c, "user");
    conversation_set_text(&c, span_of("Hello"));
    bool ok = render(t, &c, &of_string, &ignored);
    conversation_add_text_part(&c, span_of("Hello"));
    ok =
        ok && render(t, &c, &of_part, &ignored) && span_equal(buffer_span(&of_string), buffer_span(&of_part));
    buffer_free(&of_string);
    buffer_free(&of_part);
    conversation_free(&c);
    return ok;
}

static bool load(chat_template *t, const char *folder, const chat_options *options, error *err)
{
    buffer path = {0};
    bool ok = read_files(t, folder, options->template, &path, err);
    buffer_free(&path);
    if (!ok || t->source.length == 0)
        return ok;
    t->jinja = jinja_compile(buffer_span(&t->source), err);
    if (!t->jinja)
        return error_prefix(err, "the chat template of %s", options->template ? "--chat-template" : folder);
    t->joins_parts = options->content_format == CONTENT_FORMAT_AUTO
                         ? !understands_parts(t)
                         : options->content_format == CONTENT_FORMAT_STRING;
    return true;
}

/* `names` has a comma and a space after each. */
static bool choose_parser(const char *flag, const char *names, const char *name, parser_choice *choice,
                          error *err)
{
    if (!name)
        return true;
    *choice = strcmp(name, "none") == 0 ? PARSER_OFF : PARSER_ON;
    for (const char *known = names; *known; known += strcspn(known, ",") + 2)
        if (span_equal((span){known, strcspn(known, ",")}, span_of(name)))
            return true;
    return *choice == PARSER_OFF || fail(err, "%s %s is not supported; choose %sor none", flag, name, names);
}

static bool read_options(chat_template *t, const chat_options *options, error *err)
{
    if (options->template_kwargs) {
        t->defaults = json_parse_object(span_of(options->template_kwargs), err);
        if (!t->defaults)
            return error_prefix(err, "--default-chat-template-kwargs");
    }
    return choose_parser("--reasoning-parser", "glm45, glm47, qwen3, deepseek_r1, ",
                         options->reasoning_parser, &t->reasoning, err) &&
           choose_parser("--tool-call-parser", "glm45, glm47, ", options->tool_call_parser, &t->calls, err);
}

chat_template *chat_template_open(const char *folder, const chat_options *options, error *err)
{
    chat_template *t = xcalloc(1, sizeof *t);
    if (read_options(t, options, err) && load(t, folder, options, err))
        return t;
    chat_template_close(t);
    return NULL;
}

void chat_template_close(chat_template *t)
{
    if (!t)
        return;
    if (t->jinja)
        jinja_free(t->jinja);
    buffer_free(&t->source);
    json_object_put(t->config);
    json_object_put(t->defaults);
    free(t);
}

static bool is_parsed(const chat_template *t, parser_choice choice, const char *tag)
{
    return choice == PARSER_DEFAULT ? strstr(buffer_span(&t->source).data, tag) != NULL : choice == PARSER_ON;
}

bool chat_template_reply_format(const chat_template *t, const tokenizer *vocabulary, reply_format *format,
                                error *err)
{
    *format = find_reply_format(vocabulary);
    if (t->reasoning == PARSER_ON && !format->has_thinking)
        return fail(err, "--reasoning-parser needs the tokens <think> and </think>, which this model lacks");
    if (t->calls == PARSER_ON && !format->has_calls)
        return fail(err, "--tool-call-parser needs GLM's tokens, such as <arg_key>, which this model lacks");
    format->has_thinking &= is_parsed(t, t->reasoning, "think>");
    format->has_calls &= is_parsed(t, t->calls, "<arg_key>");
    return true;
}
