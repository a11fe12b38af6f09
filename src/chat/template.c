/* Opens a chat template, and finds out what it can render. */
#include "chat/template_state.h"

#include "base/common.h"
#include "weights/checkpoint.h"
#include "weights/gguf/text.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_TEMPLATE_BYTES = 1 << 20 };

json_object *chat_template_describe(const chat_template *t)
{
    json_object *info = json_object_new_object();
    chat_template_add_special_tokens(t, info);
    json_object_object_add(info, "chat_template",
                           t->jinja ? json_object_new_string(buffer_span(&t->source).data) : NULL);
    return info;
}

/* ---- Finding the template's source ---- */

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

/* ---- Probing ----
 * Rendering a small conversation shows what a template does more reliably than reading its source.
 */

typedef enum { PROBE_STRING, PROBE_TEXT_PART, PROBE_IMAGE_PART } probe_content;

/* Renders one user message. The result is empty if the template raises an error. `effort` may be null. */
static buffer probe(const chat_template *t, probe_content content, const char *effort)
{
    conversation c = conversation_new();
    conversation_begin(&c, "user");
    (content == PROBE_STRING ? conversation_set_text : conversation_add_text_part)(&c, span_of("Hello"));
    if (content == PROBE_IMAGE_PART)
        conversation_add_unseen_image(&c);
    if (effort) {
        conversation_default_flag(&c, "enable_thinking", true);
        conversation_set_effort(&c, span_of(effort));
    }
    buffer text = {0};
    error ignored;
    chat_template_render(t, &c, &text, NULL, &ignored);
    conversation_free(&c);
    return text;
}

static size_t count_markers(const buffer *text)
{
    size_t count = 0;
    for (const char *at = buffer_span(text).data; (at = strstr(at, "<|")); at++)
        count++;
    return count;
}

static void probe_content_format(chat_template *t, content_format format)
{
    buffer string = probe(t, PROBE_STRING, NULL), part = probe(t, PROBE_TEXT_PART, NULL);
    buffer image = probe(t, PROBE_IMAGE_PART, NULL);
    bool understands_parts = string.length > 0 && span_equal(buffer_span(&string), buffer_span(&part));
    t->joins_parts = format == CONTENT_FORMAT_AUTO ? !understands_parts : format == CONTENT_FORMAT_STRING;
    t->explains_images =
        understands_parts && image.length > part.length && count_markers(&image) == count_markers(&part);
    buffer_free(&string);
    buffer_free(&part);
    buffer_free(&image);
}

/* A level is known if its prompt differs from that of a meaningless word. The template's default level has
 * that same prompt, so it counts as known if the prompt names it. */
static void probe_efforts(chat_template *t)
{
    effort_support support = {0};
    buffer fallback = probe(t, PROBE_STRING, "unheard-of");
    bool has_any_effect = false;
    for (int level = 0; level < N_EFFORTS; level++) {
        buffer text = probe(t, PROBE_STRING, effort_name((effort_level)level));
        support.is_accepted[level] = text.length > 0;
        support.is_known[level] = text.length > 0 && !span_equal(buffer_span(&text), buffer_span(&fallback));
        has_any_effect |= support.is_known[level];
        buffer_free(&text);
    }
    for (int level = N_EFFORTS - 1; has_any_effect && level >= 0; level--) {
        if (!support.is_known[level] &&
            strcasestr(buffer_span(&fallback).data, effort_name((effort_level)level))) {
            support.is_known[level] = true;
            break;
        }
    }
    buffer_free(&fallback);
    t->efforts = support;
}

bool chat_template_explains_images(const chat_template *t)
{
    return t->explains_images;
}

/* ---- Loading ---- */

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
    probe_content_format(t, options->content_format);
    probe_efforts(t);
    return true;
}

/* `names` lists the accepted names, with a comma and a space after each. */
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
        t->default_kwargs = json_parse_object(span_of(options->template_kwargs), err);
        if (!t->default_kwargs)
            return error_prefix(err, "--default-chat-template-kwargs");
    }
    return choose_parser("--reasoning-parser", "glm45, glm47, qwen3, deepseek_r1, ",
                         options->reasoning_parser, &t->reasoning_parser, err) &&
           choose_parser("--tool-call-parser", "glm45, glm47, ", options->tool_call_parser,
                         &t->tool_call_parser, err);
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
    json_object_put(t->default_kwargs);
    free(t);
}

static bool is_parsed(const chat_template *t, parser_choice choice, const char *tag)
{
    return choice == PARSER_DEFAULT ? strstr(buffer_span(&t->source).data, tag) != NULL : choice == PARSER_ON;
}

bool chat_template_reply_format(const chat_template *t, const tokenizer *vocabulary, reply_format *format,
                                error *err)
{
    *format = reply_format_from_vocabulary(vocabulary);
    if (t->reasoning_parser == PARSER_ON && !format->has_thinking)
        return fail(err, "--reasoning-parser needs the tokens <think> and </think>, which this model lacks");
    if (t->tool_call_parser == PARSER_ON && !format->has_calls)
        return fail(err, "--tool-call-parser needs GLM's tokens, such as <arg_key>, which this model lacks");
    format->has_thinking &= is_parsed(t, t->reasoning_parser, "think>");
    format->has_calls &= is_parsed(t, t->tool_call_parser, "<arg_key>");
    return true;
}
