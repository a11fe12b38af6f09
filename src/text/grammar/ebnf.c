#include "text/grammar/ebnf.h"

#include "base/utf8.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    const char *text;
    ebnf_rule *owner;
    int32_t n_unmatched; /* of its references, to rules that are not known to match anything */
} alternative;

typedef LIST_OF(alternative *) alternative_list;
typedef LIST_OF(ebnf_rule *) rule_list;

struct ebnf_rule {
    rule_kind kind;
    rule_id id;
    alternative_list alternatives;
    alternative_list waiting; /* for this rule to become able to match */
    bool can_match, is_written;
};

static ebnf_rule *rule_at(const ebnf *g, long id)
{
    return g->rules.items[id - 1];
}

/* The rule that the text names after its '@'. Moves `text` past the reference. */
static ebnf_rule *read_reference(const ebnf *g, const char **text)
{
    char *end;
    long id = strtol(*text + 1, &end, 10);
    *text = end;
    return rule_at(g, id);
}

rule_id ebnf_new_rule(ebnf *g, rule_kind kind)
{
    ebnf_rule *rule = workspace_alloc(g->workspace, 1, sizeof *rule);
    LIST_APPEND(g->workspace, g->rules, rule);
    rule->kind = kind;
    rule->id = g->rules.count;
    return rule->id;
}

/* Marks the rule, and every rule that was waiting only for it. */
static void mark_as_matching(ebnf *g, ebnf_rule *first)
{
    rule_list pending = {0};
    LIST_APPEND(g->workspace, pending, first);
    while (pending.count > 0) {
        ebnf_rule *rule = pending.items[--pending.count];
        for (int32_t i = 0; !rule->can_match && i < rule->waiting.count; i++)
            if (--rule->waiting.items[i]->n_unmatched == 0)
                LIST_APPEND(g->workspace, pending, rule->waiting.items[i]->owner);
        rule->can_match = true;
    }
}

static const char *format_list(ebnf *g, const char *format, va_list arguments)
{
    va_list copy;
    va_copy(copy, arguments);
    size_t n_bytes = (size_t)vsnprintf(NULL, 0, format, copy) + 1;
    va_end(copy);
    char *text = workspace_alloc(g->workspace, n_bytes, 1);
    vsnprintf(text, n_bytes, format, arguments);
    return text;
}

const char *ebnf_format(ebnf *g, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    const char *text = format_list(g, format, arguments);
    va_end(arguments);
    return text;
}

void ebnf_add(ebnf *g, rule_id rule, const char *format, ...)
{
    alternative *added = workspace_alloc(g->workspace, 1, sizeof *added);
    va_list arguments;
    va_start(arguments, format);
    added->text = format_list(g, format, arguments);
    va_end(arguments);
    added->owner = rule_at(g, rule);
    LIST_APPEND(g->workspace, added->owner->alternatives, added);
    for (const char *at = strchr(added->text, '@'); at; at = strchr(at, '@')) {
        ebnf_rule *needed = read_reference(g, &at);
        if (!needed->can_match) {
            LIST_APPEND(g->workspace, needed->waiting, added);
            added->n_unmatched++;
        }
    }
    if (added->n_unmatched == 0 && !added->owner->can_match)
        mark_as_matching(g, added->owner);
}

bool ebnf_can_match(ebnf *g, rule_id rule)
{
    return rule_at(g, rule)->can_match;
}

/* ---- Terminals ---- */

static void append_character(buffer *out, int32_t c)
{
    if (c >= ' ' && c <= '~' && !strchr("@\"\\[]^-", c))
        buffer_append_byte(out, (char)c);
    else
        buffer_printf(out, c <= 0xFFFF ? "\\u%04x" : "\\U%08x", (unsigned)c);
}

/* Frees the buffer. */
static const char *keep_text(ebnf *g, buffer *text)
{
    const char *kept = workspace_copy(g->workspace, text->data, text->length);
    buffer_free(text);
    return kept;
}

const char *ebnf_literal(ebnf *g, span text)
{
    buffer out = {0};
    buffer_append_byte(&out, '"');
    for (size_t at = 0; at < text.length && workspace_spend(g->workspace, 1);) {
        int32_t c = utf8_next(text, &at);
        if (c == '"')
            buffer_append_text(&out, "\\\"");
        else
            append_character(&out, c >= 0 ? c : UTF8_REPLACEMENT);
    }
    buffer_append_byte(&out, '"');
    return keep_text(g, &out);
}

const char *ebnf_class(ebnf *g, char_set set)
{
    buffer out = {0};
    buffer_append_byte(&out, '[');
    for (int32_t i = 0; i < set.count; i++) {
        append_character(&out, set.items[i].first);
        if (set.items[i].last > set.items[i].first) {
            buffer_append_byte(&out, '-');
            append_character(&out, set.items[i].last);
        }
    }
    buffer_append_byte(&out, ']');
    return keep_text(g, &out);
}

const char *ebnf_count(ebnf *g, int32_t min, int32_t max)
{
    return max == INT32_MAX ? ebnf_format(g, "{%d,}", min) : ebnf_format(g, "{%d,%d}", min, max);
}

/* ---- Writing ---- */

/* Skips the rules that only refer to one other rule, since each costs XGrammar time. */
static ebnf_rule *past_aliases(const ebnf *g, ebnf_rule *rule)
{
    while (rule->alternatives.count == 1 && workspace_spend(g->workspace, 1)) {
        const char *text = rule->alternatives.items[0]->text;
        ebnf_rule *target = text[0] == '@' ? read_reference(g, &text) : NULL;
        if (!target || *text != '\0')
            break;
        rule = target;
    }
    return rule;
}

static void write_name(buffer *out, const ebnf_rule *rule)
{
    buffer_printf(out, rule->kind == RULE_CHARACTER ? "glim_character_%d" : "r%d", rule->id);
}

/* Adds the rules that the text is the first to name to `reached`. */
static void write_alternative(ebnf *g, const char *text, rule_list *reached, buffer *out)
{
    for (const char *at = strchr(text, '@'); at; at = strchr(text, '@')) {
        buffer_append(out, text, (size_t)(at - text));
        text = at;
        ebnf_rule *named = past_aliases(g, read_reference(g, &text));
        write_name(out, named);
        if (!named->is_written)
            LIST_APPEND(g->workspace, *reached, named);
        named->is_written = true;
    }
    buffer_append_text(out, text);
}

void ebnf_write(ebnf *g, rule_id root, buffer *out)
{
    rule_list reached = {0};
    buffer_append_text(out, "root ::= ");
    write_alternative(g, ebnf_format(g, "@%d\n", root), &reached, out);
    for (int32_t i = 0; i < reached.count; i++) {
        const ebnf_rule *rule = reached.items[i];
        write_name(out, rule);
        const char *separator = " ::= ";
        for (int32_t j = 0; j < rule->alternatives.count; j++) {
            if (rule->alternatives.items[j]->n_unmatched > 0)
                continue;
            buffer_append_text(out, separator);
            write_alternative(g, rule->alternatives.items[j]->text, &reached, out);
            separator = " | ";
        }
        buffer_append_byte(out, '\n');
    }
}
