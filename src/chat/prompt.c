/* Renders a conversation with the chat template, and tokenises the result. */
#include "base/common.h"
#include "chat/template_state.h"

#include <stdlib.h>
#include <string.h>

/* ---- The template's variables ---- */

void chat_template_add_special_tokens(const chat_template *t, json_object *object)
{
    static const char *const names[] = {"bos_token", "eos_token", "pad_token", "unk_token"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const json_object *token = json_field(t->config, names[i]), *content = json_field(token, "content");
        /* The string is copied, because json-c's reference counts are not thread-safe. */
        if (token)
            json_object_object_add(object, names[i],
                                   json_object_new_string(json_span(content ? content : token).data));
    }
}

static void map_effort(const chat_template *t, json_object *context)
{
    effort_level asked = effort_from_name(json_span(json_field(context, "reasoning_effort")));
    if (asked != N_EFFORTS)
        json_object_object_add(context, "reasoning_effort",
                               json_object_new_string(effort_name(effort_for_template(&t->efforts, asked))));
}

/* The variables that transformers gives a template. */
static json_object *new_context(const chat_template *t, const conversation *c)
{
    json_object *context = NULL;
    if (!t->default_kwargs || json_object_deep_copy(t->default_kwargs, &context, NULL) != 0)
        context = json_object_new_object();
    bool has_tools = json_object_array_length(c->tools) > 0;
    json_object_object_add(context, "messages", json_object_get(c->messages));
    json_object_object_add(context, "tools", has_tools ? json_object_get(c->tools) : NULL);
    json_object_object_add(context, "add_generation_prompt",
                           json_object_new_boolean(c->end == CONVERSATION_ADD_GENERATION_PROMPT));
    chat_template_add_special_tokens(t, context);
    json_object_object_foreach(c->template_kwargs, key, value)
    {
        json_object_object_add(context, key, json_object_get(value));
    }
    map_effort(t, context);
    return context;
}

/* ---- Who wrote each variable ---- */

typedef struct {
    const json_object *context, *request_kwargs;
} variable_sources;

/* Templates build markers from these words, as in '<|' ~ message.role ~ '|>'. The server chose them. */
static bool is_structural_word(const char *key, const json_object *value)
{
    if (strcmp(key, "role") == 0)
        return conversation_is_valid_role(json_span(value)) || json_is_text(value, "tool");
    return strcmp(key, "type") == 0 && json_is_text(value, "image");
}

static text_origin classify_field(const void *user, const json_object *object, const char *key,
                                  text_origin inherited)
{
    const variable_sources *sources = user;
    if (object == sources->context) {
        if (strcmp(key, "tools") == 0)
            return ORIGIN_TOOL;
        bool is_from_request = strcmp(key, "messages") == 0 || json_field(sources->request_kwargs, key);
        return is_from_request ? ORIGIN_MESSAGE : ORIGIN_TEMPLATE;
    }
    if (inherited == ORIGIN_TEMPLATE || is_structural_word(key, json_field(object, key)))
        return ORIGIN_TEMPLATE;
    return json_is_text(json_field(object, "role"), "tool") ? ORIGIN_TOOL : inherited;
}

/* ---- Rendering and tokenising ---- */

bool chat_template_render(const chat_template *t, const conversation *c, buffer *text, buffer *origins,
                          error *err)
{
    json_object *context = new_context(t, c);
    variable_sources sources = {.context = context, .request_kwargs = c->template_kwargs};
    jinja_classifier classifier = {.classify = classify_field, .user = &sources};
    bool ok = jinja_render(t->jinja, context, &classifier, text, origins, err) ||
              error_prefix(err, "the chat template");
    json_object_put(context);
    return ok;
}

/* For continue_final_message: removes whatever the template puts after the last message's text. */
static bool render_unfinished(const chat_template *t, conversation *c, buffer *text, buffer *origins,
                              error *err)
{
    static const char mark[] = "GLIM_END_OF_FINAL_MESSAGE";
    const size_t n_bytes = sizeof mark - 1;
    if (!conversation_mark_end(c, mark))
        return fail(err, "the last message cannot be continued, since it does not end in text");
    if (!chat_template_render(t, c, text, origins, err))
        return false;
    for (size_t end = text->length; end >= n_bytes; end--) {
        if (memcmp(text->data + end - n_bytes, mark, n_bytes) == 0) {
            buffer_truncate(text, end - n_bytes);
            return true;
        }
    }
    return fail(err, "the last message cannot be continued, since the chat template leaves it out");
}

/* Tokenises the text between the image marks, and records the position of each mark. */
static bool encode_around_marks(span text, const text_origin *origins, const conversation *c,
                                const tokenizer *vocabulary, token_list *out, image_marks *marks, error *err)
{
    size_t mark_length = strlen(c->image_mark);
    for (const char *mark;
         mark_length > 0 && (mark = memmem(text.data, text.length, c->image_mark, mark_length));) {
        char *end;
        size_t number = strtoul(mark + mark_length, &end, 10);
        if (*end != '.' || number >= c->n_images || marks->count == c->n_images)
            return fail(err, "the chat template repeats or garbles an image");
        span before = {text.data, (size_t)(mark - text.data)};
        if (!tokenizer_encode_with_origins(vocabulary, before, origins, out, err))
            return false;
        marks->items[marks->count++] = (image_mark){.number = number, .position = out->count};
        size_t n_used = (size_t)(end + 1 - text.data);
        text = (span){text.data + n_used, text.length - n_used};
        origins += n_used;
    }
    return tokenizer_encode_with_origins(vocabulary, text, origins, out, err);
}

bool chat_template_encode(const chat_template *t, conversation *c, const tokenizer *vocabulary,
                          token_list *out, image_marks *marks, error *err)
{
    if (!t->jinja)
        return fail(err,
                    "the checkpoint has no chat template, in chat_template.jinja or tokenizer_config.json; "
                    "give the server one with --chat-template");
    conversation_normalize(c, t->joins_parts);
    buffer text = {0}, origins = {0};
    bool ok = c->end == CONVERSATION_CONTINUE_FINAL_MESSAGE
                  ? render_unfinished(t, c, &text, &origins, err)
                  : chat_template_render(t, c, &text, &origins, err);
    ok = ok && encode_around_marks(buffer_span(&text), (const text_origin *)buffer_span(&origins).data, c,
                                   vocabulary, out, marks, err);
    buffer_free(&text);
    buffer_free(&origins);
    return ok;
}
