/* Parses arguments against the table of options, and prints its help. */
#include "cli/options.h"

#include "base/buffer.h"
#include "base/common.h"
#include "base/log.h"
#include "cli/option_table.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_NAME_BYTES = 64, MAX_SUGGESTION_DISTANCE = 3 };

/* ---- Values ---- */

static bool parse_choice(const char *choices, const char *text, int *index)
{
    for (*index = 0; *choices; ++*index) {
        span choice = {choices, strcspn(choices, "|")};
        if (span_equal(choice, span_of(text)))
            return true;
        choices += choice.length + (choices[choice.length] == '|');
    }
    return false;
}

static bool parse_size(const char *text, double *size)
{
    static const char suffixes[] = "kKmMgG";
    static const double scales[] = {1e3, 0x1p10, 1e6, 0x1p20, 1e9, 0x1p30};
    char *end;
    *size = strtod(text, &end);
    if (end == text || end != text + strspn(text, "0123456789."))
        return false;
    if (*end) {
        const char *suffix = strchr(suffixes, *end);
        if (!suffix || end[1])
            return false;
        *size *= scales[suffix - suffixes];
    }
    /* 25.6k is whole, though its product in binary is not quite. */
    bool is_whole = fabs(*size - round(*size)) < 1e-6;
    *size = round(*size);
    return is_whole;
}

static bool set_size(const option *o, const char *text, int32_t *field, error *err)
{
    bool takes_auto = o->kind == OPTION_SIZE_OR_AUTO;
    double size = 0;
    if (!(takes_auto && (strcmp(text, "auto") == 0 || strcmp(text, "-1") == 0)) &&
        !(parse_size(text, &size) && size >= o->min && size <= o->max))
        return fail(err, "--%s takes %sa whole number from %.0f to %.0f, not '%s'", o->name,
                    takes_auto ? "auto or " : "", o->min, o->max, text);
    *field = (int32_t)size;
    return true;
}

static bool set_real(const option *o, const char *text, double *field, error *err)
{
    char *end;
    *field = strtod(text, &end);
    return (end != text && !*end && *field >= o->min && *field <= o->max) ||
           fail(err, "--%s takes a number from %g to %g, not '%s'", o->name, o->min, o->max, text);
}

static bool set_seed(const option *o, const char *text, uint64_t *field, error *err)
{
    char *end;
    errno = 0;
    *field = strtoull(text, &end, 10);
    return (isdigit((unsigned char)*text) && !*end && errno == 0) ||
           fail(err, "--%s takes a whole number from 0 to 2^64 - 1, not '%s'", o->name, text);
}

static void *field_of(const option *o, settings *s)
{
    return (char *)s + o->offset;
}

/* For the kinds that take exactly one word. */
static bool set_value(const option *o, const char *text, settings *s, error *err)
{
    void *field = field_of(o, s);
    switch (o->kind) {
    case OPTION_TEXT:
        *(const char **)field = text;
        return true;
    case OPTION_CHOICE:
        return parse_choice(o->value, text, field) ||
               fail(err, "--%s takes %s, not '%s'", o->name, o->value, text);
    case OPTION_SIZE:
    case OPTION_SIZE_OR_AUTO:
        return set_size(o, text, field, err);
    case OPTION_REAL:
        return set_real(o, text, field, err);
    case OPTION_SEED:
        return set_seed(o, text, field, err);
    default:
        die("--%s takes no single value", o->name);
    }
}

static void set_defaults(settings *s)
{
    *s = (settings){0};
    for (const option *o = option_table; o < option_table + option_count; o++) {
        error err;
        if (o->fallback && !set_value(o, o->fallback, s, &err))
            die("bad default: %s", err.message);
        if (!o->fallback && o->kind == OPTION_REAL)
            *(double *)field_of(o, s) = NAN;
    }
}

/* ---- Names ---- */

static const option *find_exact(const command *c, const char *name)
{
    for (const option *o = option_table; o < option_table + option_count; o++)
        if ((o->commands & c->id) && strcmp(o->name, name) == 0)
            return o;
    return NULL;
}

/* Levenshtein's distance. `b` is shorter than MAX_NAME_BYTES. */
static size_t edit_distance(const char *a, const char *b)
{
    size_t row[MAX_NAME_BYTES], n = strlen(b);
    for (size_t j = 0; j <= n; j++)
        row[j] = j;
    for (; *a; a++) {
        size_t diagonal = row[0]++;
        for (size_t j = 1; j <= n; j++) {
            size_t best = MIN(diagonal + (*a != b[j - 1]), 1 + MIN(row[j], row[j - 1]));
            diagonal = row[j];
            row[j] = best;
        }
    }
    return row[n];
}

static bool refuse_unknown(const command *c, const char *name, error *err)
{
    const option *nearest = NULL;
    size_t least = MIN(MAX_SUGGESTION_DISTANCE, strlen(name) / 2) + 1;
    for (const option *o = option_table; o < option_table + option_count; o++) {
        size_t distance = edit_distance(o->name, name);
        if ((o->commands & c->id) && distance < least) {
            least = distance;
            nearest = o;
        }
    }
    if (nearest)
        return fail(err, "unknown option --%s; did you mean --%s?", name, nearest->name);
    return fail(err, "unknown option --%s; `glim %s --help` lists the options", name, c->name);
}

/* The option with this name, or the only one whose name starts so. */
static const option *find_option(const command *c, const char *name, error *err)
{
    const option *found = find_exact(c, name);
    if (found)
        return found;
    size_t n_found = 0;
    buffer names = {0};
    for (const option *o = option_table; o < option_table + option_count; o++) {
        if ((o->commands & c->id) && *name && strncmp(o->name, name, strlen(name)) == 0) {
            buffer_printf(&names, "%s--%s", n_found++ ? ", " : "", o->name);
            found = o;
        }
    }
    if (n_found == 0)
        refuse_unknown(c, name, err);
    else if (n_found > 1)
        fail(err, "--%s could be any of %s", name, names.data);
    buffer_free(&names);
    return n_found == 1 ? found : NULL;
}

/* ---- Arguments ---- */

typedef struct {
    const command *command;
    settings *settings;
    const char **next, **end;
    bool *is_given; /* for each row of the table */
} parser;

static bool next_is_value(const parser *p)
{
    return p->next < p->end && strncmp(*p->next, "--", 2) != 0;
}

static void note_given(parser *p, const option *o)
{
    if (p->is_given[o - option_table])
        log_warning("--%s is given more than once; the last one counts", o->name);
    p->is_given[o - option_table] = true;
}

static bool take_values(parser *p, const option *o, const char *attached, error *err)
{
    if (attached)
        *--p->next = attached;
    else if (!next_is_value(p))
        return fail(err, "--%s needs a value: %s", o->name, o->value);
    const char **first = p->next++;
    if (o->kind != OPTION_WORDS)
        return set_value(o, *first, p->settings, err);
    while (!attached && next_is_value(p) && **p->next != '-')
        p->next++;
    *(word_list *)field_of(o, p->settings) = (word_list){first, (size_t)(p->next - first)};
    return true;
}

static bool take_operand(parser *p, error *err)
{
    const option *o = find_exact(p->command, p->command->operand);
    if (p->is_given[o - option_table])
        return fail(err, "unexpected argument '%s': %s is already given", *p->next, o->value);
    note_given(p, o);
    return take_values(p, o, NULL, err);
}

static bool take_option(parser *p, error *err)
{
    const char *word = *p->next++;
    if (strcmp(word, "-h") == 0)
        word = "--help";
    if (word[1] != '-')
        return fail(err, "unknown option %s; `glim %s --help` lists the options", word, p->command->name);
    size_t length = strcspn(word, "=");
    const char *attached = word[length] ? word + length + 1 : NULL;
    char name[MAX_NAME_BYTES];
    snprintf(name, sizeof name, "%.*s", (int)MIN(length - 2, sizeof name), word + 2);
    for (char *underscore; (underscore = strchr(name, '_'));)
        *underscore = '-';

    const option *o = strncmp(name, "no-", 3) == 0 ? find_exact(p->command, name + 3) : NULL;
    bool is_negated = o && o->kind == OPTION_SWITCH;
    if (!is_negated)
        o = find_option(p->command, name, err);
    if (!o)
        return false;
    note_given(p, o);
    if (o->kind != OPTION_SWITCH)
        return take_values(p, o, attached, err);
    *(bool *)field_of(o, p->settings) = !is_negated;
    return !attached || fail(err, "--%s takes no value", o->name);
}

bool options_parse(const command *c, word_list arguments, settings *s, error *err)
{
    set_defaults(s);
    parser p = {c, s, arguments.words, arguments.words + arguments.count,
                xcalloc(option_count, sizeof(bool))};
    bool ok = true;
    while (ok && p.next < p.end)
        ok = **p.next == '-' ? take_option(&p, err) : take_operand(&p, err);
    const option *operand = find_exact(c, c->operand);
    if (ok && c->needs_operand && !s->help && !p.is_given[operand - option_table])
        ok = fail(err, "%s is missing: glim %s %s [OPTION...]", operand->value, c->name, operand->value);
    free(p.is_given);
    return ok;
}

/* ---- Help ---- */

int options_print_synopsis(const command *c, FILE *out)
{
    const char *operand = find_exact(c, c->operand)->value;
    return fprintf(out, c->needs_operand ? "glim %s %s" : "glim %s [%s]", c->name, operand);
}

void options_print_help(const command *c, FILE *out)
{
    fputs("Usage: ", out);
    options_print_synopsis(c, out);
    fprintf(out, " [OPTION...]\n\n%s.\n\n", c->summary);
    for (const option *o = option_table; o < option_table + option_count; o++) {
        if (!(o->commands & c->id))
            continue;
        fprintf(out, "  --%s", o->name);
        if (o->value)
            fprintf(out, " %s", o->value);
        if (o->fallback)
            fprintf(out, " (default: %s)", o->fallback);
        fprintf(out, "\n      %s.\n", o->help);
    }
}
