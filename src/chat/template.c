#include "chat/template.h"

#include "base/common.h"
#include "text/jinja.h"

#include <stdlib.h>
#include <unistd.h>

enum { MAX_TEMPLATE_BYTES = 1 << 20 };

struct chat_template {
    jinja_template *jinja; /* null if the checkpoint has none */
    json_object *config;   /* tokenizer_config.json, or null */
};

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

static bool compile(chat_template *t, span source, const char *folder, error *err)
{
    t->jinja = jinja_compile(source, err);
    return t->jinja || error_prefix(err, "the chat template of %s", folder);
}

static bool load(chat_template *t, const char *folder, buffer *path, buffer *source, error *err)
{
    if (find_file(path, folder, "tokenizer_config.json")) {
        t->config = json_read_file(path->data, err);
        if (!t->config)
            return false;
    }
    if (find_file(path, folder, "chat_template.jinja"))
        return buffer_read_file(source, path->data, MAX_TEMPLATE_BYTES, err) &&
               compile(t, buffer_span(source), folder, err);
    const json_object *text = template_in_config(t->config);
    return !json_object_is_type(text, json_type_string) || compile(t, json_span(text), folder, err);
}

chat_template *chat_template_open(const char *folder, error *err)
{
    chat_template *t = xcalloc(1, sizeof *t);
    buffer path = {0}, source = {0};
    if (!load(t, folder, &path, &source, err)) {
        chat_template_close(t);
        t = NULL;
    }
    buffer_free(&path);
    buffer_free(&source);
    return t;
}

void chat_template_close(chat_template *t)
{
    if (!t)
        return;
    if (t->jinja)
        jinja_free(t->jinja);
    json_object_put(t->config);
    free(t);
}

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
    json_object *context = json_object_new_object();
    bool has_tools = json_object_array_length(c->tools) > 0;
    json_object_object_add(context, "messages", json_object_get(c->messages));
    json_object_object_add(context, "tools", has_tools ? json_object_get(c->tools) : NULL);
    json_object_object_add(context, "add_generation_prompt",
                           json_object_new_boolean(c->add_generation_prompt));
    add_special_tokens(context, t->config);
    json_object_object_foreach(c->options, key, value)
    {
        json_object_object_add(context, key, json_object_get(value));
    }
    return context;
}

bool chat_template_encode(const chat_template *t, const conversation *c, const tokenizer *vocabulary,
                          token_list *out, error *err)
{
    if (!t->jinja)
        return fail(err,
                    "the checkpoint has no chat template, in chat_template.jinja or tokenizer_config.json");
    json_object *context = new_context(t, c);
    buffer text = {0};
    bool ok = jinja_render(t->jinja, context, &text, err)
                  ? tokenizer_encode(vocabulary, buffer_span(&text), out, err)
                  : error_prefix(err, "the chat template");
    buffer_free(&text);
    json_object_put(context);
    return ok;
}
