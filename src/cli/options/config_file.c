#include "cli/options/config_file.h"

#include "base/common.h"
#include "cli/options/values.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <yaml.h>

/* YAML aliases let a small file describe an infinite tree, so depth and size are limited. */
enum { MAX_FILE_BYTES = 1 << 20, MAX_JSON_BYTES = 4 << 20, MAX_DEPTH = 32 };

typedef struct {
    yaml_document_t document;
    settings *settings;
    size_t n_bytes_made;
} reader;

static const yaml_node_t *node_at(reader *r, int index)
{
    return yaml_document_get_node(&r->document, index);
}

/* Empty for a list or a map. A NUL follows it. */
static span text_of(const yaml_node_t *node)
{
    if (node->type != YAML_SCALAR_NODE)
        return span_of("");
    return (span){(const char *)node->data.scalar.value, node->data.scalar.length};
}

static bool is_unquoted(const yaml_node_t *node)
{
    return node->type == YAML_SCALAR_NODE && node->data.scalar.style == YAML_PLAIN_SCALAR_STYLE;
}

static bool is_null(const yaml_node_t *node)
{
    const char *text = text_of(node).data;
    return is_unquoted(node) && (!*text || strcmp(text, "~") == 0 || strcasecmp(text, "null") == 0);
}

/* libyaml does not apply `<<: *anchor`. Taken for an ordinary key, it would lose what it brings in. */
static bool check_key(const yaml_node_t *key, error *err)
{
    return !is_unquoted(key) || strcmp(text_of(key).data, "<<") != 0 ||
           fail(err, "merge keys (<<) are not supported; write out the keys that it stands for");
}

/* ---- As JSON ---- */

/* YAML also allows underscores between digits, a plus sign, and a point with digits on one side only. */
static bool write_number(buffer *out, const char *text)
{
    const char *digits = text + (*text == '+');
    if (!*digits || !strchr("-.0123456789", *digits) || text[strspn(text, "+-.0123456789_eE")])
        return false;
    buffer plain = {0};
    for (const char *at = digits; *at; at++)
        if (*at != '_')
            buffer_append_byte(&plain, *at);
    json_object *number = NULL;
    error not_json;
    char *end;
    double real = strtod(plain.data, &end);
    bool is_real = !*end && strchr(plain.data, '.') && isfinite(real);
    bool is_json = !is_real && json_parse(buffer_span(&plain), &number, &not_json);
    if (is_real)
        json_write_double(out, real);
    else if (is_json)
        buffer_append_text(out, plain.data);
    json_object_put(number);
    buffer_free(&plain);
    return is_real || is_json;
}

/* Numbers come before switches, since 0 and 1 are both. */
static void write_scalar(buffer *out, const yaml_node_t *node)
{
    span text = text_of(node);
    bool is_on;
    if (is_unquoted(node) && write_number(out, text.data))
        return;
    if (is_null(node))
        buffer_append_text(out, "null");
    else if (is_unquoted(node) && option_parse_switch(text.data, &is_on))
        buffer_append_text(out, is_on ? "true" : "false");
    else
        json_write_string(out, text);
}

static bool write_json(reader *r, buffer *out, const yaml_node_t *node, int depth, error *err)
{
    if (depth > MAX_DEPTH || r->n_bytes_made + out->length > MAX_JSON_BYTES)
        return fail(err, "the value is too deep or too large");
    bool ok = true;
    if (node->type == YAML_SEQUENCE_NODE) {
        const yaml_node_item_t *first = node->data.sequence.items.start, *end = node->data.sequence.items.top;
        buffer_append_byte(out, '[');
        for (const yaml_node_item_t *item = first; ok && item < end; item++) {
            buffer_append_text(out, item > first ? "," : "");
            ok = write_json(r, out, node_at(r, *item), depth + 1, err);
        }
        buffer_append_byte(out, ']');
    } else if (node->type == YAML_MAPPING_NODE) {
        const yaml_node_pair_t *first = node->data.mapping.pairs.start, *end = node->data.mapping.pairs.top;
        buffer_append_byte(out, '{');
        for (const yaml_node_pair_t *pair = first; ok && pair < end; pair++) {
            buffer_append_text(out, pair > first ? "," : "");
            json_write_string(out, text_of(node_at(r, pair->key)));
            buffer_append_byte(out, ':');
            ok = check_key(node_at(r, pair->key), err) &&
                 write_json(r, out, node_at(r, pair->value), depth + 1, err);
        }
        buffer_append_byte(out, '}');
    } else {
        write_scalar(out, node);
    }
    return ok;
}

/* ---- As words ---- */

/* A scalar stays as it is spelled, so that a name such as 1.10 is not taken for a number. */
static bool read_word(reader *r, const yaml_node_t *node, const char **word, error *err)
{
    buffer text = {0};
    bool ok = true;
    if (node->type == YAML_SCALAR_NODE)
        buffer_append(&text, text_of(node).data, text_of(node).length);
    else
        ok = write_json(r, &text, node, 0, err);
    settings_own(r->settings, text.data);
    *word = buffer_span(&text).data;
    r->n_bytes_made += text.length;
    return ok && (strlen(*word) == text.length || fail(err, "the value holds a NUL")) &&
           (r->n_bytes_made <= MAX_JSON_BYTES || fail(err, "the values are too large"));
}

static bool read_words(reader *r, const yaml_node_t *node, word_list *words, error *err)
{
    if (node->type != YAML_SEQUENCE_NODE) {
        *words = settings_own_words(r->settings, !is_null(node));
        return is_null(node) || read_word(r, node, words->words, err);
    }
    const yaml_node_item_t *items = node->data.sequence.items.start;
    *words = settings_own_words(r->settings, (size_t)(node->data.sequence.items.top - items));
    for (size_t i = 0; i < words->count; i++)
        if (!read_word(r, node_at(r, items[i]), &words->words[i], err))
            return false;
    return true;
}

static bool read_entries(reader *r, config_entry_reader *read_entry, void *user, error *err)
{
    const yaml_node_t *root = yaml_document_get_root_node(&r->document);
    if (!root || is_null(root))
        return true;
    if (root->type != YAML_MAPPING_NODE)
        return fail(err, "it must be a map from options' names to their values, such as `port: 8000`");
    for (const yaml_node_pair_t *pair = root->data.mapping.pairs.start; pair < root->data.mapping.pairs.top;
         pair++) {
        const yaml_node_t *key = node_at(r, pair->key);
        word_list words;
        if (!check_key(key, err) || !read_words(r, node_at(r, pair->value), &words, err) ||
            !read_entry(user, text_of(key).data, words, err))
            return error_prefix(err, "line %zu", key->start_mark.line + 1);
    }
    return true;
}

static bool load_document(yaml_parser_t *parser, yaml_document_t *document, error *err)
{
    return yaml_parser_load(parser, document) || fail(err, "line %zu: %s", parser->problem_mark.line + 1,
                                                      parser->problem ? parser->problem : "out of memory");
}

static bool check_end(yaml_parser_t *parser, error *err)
{
    yaml_document_t next;
    if (!load_document(parser, &next, err))
        return false;
    bool is_at_end = !yaml_document_get_root_node(&next);
    yaml_document_delete(&next);
    return is_at_end || fail(err, "it holds more than one document");
}

bool config_file_read(const char *path, settings *s, config_entry_reader *read_entry, void *user, error *err)
{
    buffer text = {0};
    yaml_parser_t parser;
    bool ok = buffer_read_file(&text, path, MAX_FILE_BYTES, err) &&
              (yaml_parser_initialize(&parser) || fail(err, "out of memory"));
    if (ok) {
        reader r = {.settings = s};
        yaml_parser_set_input_string(&parser, (const unsigned char *)buffer_span(&text).data, text.length);
        ok = (load_document(&parser, &r.document, err) && check_end(&parser, err) &&
              read_entries(&r, read_entry, user, err)) ||
             error_prefix(err, "%s", path);
        yaml_document_delete(&r.document);
        yaml_parser_delete(&parser);
    }
    buffer_free(&text);
    return ok;
}
