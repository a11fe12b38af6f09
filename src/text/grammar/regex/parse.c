#include "text/grammar/regex/parse.h"

#include "base/utf8.h"

#include <ctype.h>
#include <string.h>

enum { MAX_NESTING = 256, MAX_COUNT = 1000000000, NOT_ONE_CHARACTER = -1 };

/* What the enclosing groups have set. */
typedef struct {
    regex_reading reading;
    bool ignores_case, dot_matches_newline;
    int32_t nesting;
} group_mode;

typedef struct {
    regex_pool *pool;
    span text;
    size_t at;
    group_mode mode;
    bool has_anchor;
    error *err;
} parser;

static bool is_at_end(const parser *p)
{
    return p->at == p->text.length;
}

static bool is_next(const parser *p, const char *text)
{
    return strlen(text) <= p->text.length - p->at && memcmp(p->text.data + p->at, text, strlen(text)) == 0;
}

static bool skip(parser *p, const char *text)
{
    bool is_there = is_next(p, text);
    p->at += is_there ? strlen(text) : 0;
    return is_there;
}

/* The next byte, or 0 at the end. */
static int peek(const parser *p)
{
    return is_at_end(p) ? 0 : (unsigned char)p->text.data[p->at];
}

static const regex *refuse(const parser *p, const char *reason)
{
    fail(p->err, "%s, at character %zu of the regex", reason, utf8_count((span){p->text.data, p->at}));
    return NULL;
}

/* ---- Character classes ---- */

/* A class is worked out twice: with ECMAScript's \d, \w and \s, and with Python's wider ones. */
enum { ECMASCRIPT, PYTHON, N_DIALECTS };

typedef struct {
    char_set ranges[N_DIALECTS]; /* in any order */
} char_class;

static void add_range(const parser *p, char_class *class, int32_t first, int32_t last)
{
    for (int dialect = 0; dialect < N_DIALECTS; dialect++)
        LIST_APPEND(p->pool->workspace, class->ranges[dialect], {first, last});
}

static void add_set(const parser *p, char_class *class, int dialect, char_set set, bool is_negated)
{
    workspace *w = p->pool->workspace;
    if (is_negated)
        set = char_set_complement(w, set);
    for (int32_t i = 0; i < set.count; i++)
        LIST_APPEND(w, class->ranges[dialect], set.items[i]);
}

static char_set spaces_of(workspace *w, int dialect)
{
    static const char_range shared[] = {{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},
                                        {0x1680, 0x1680}, {0x2000, 0x200A}, {0x2028, 0x2029},
                                        {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}};
    static const char_range own[N_DIALECTS][2] = {{{0xFEFF, 0xFEFF}, {' ', ' '}},
                                                  {{0x1C, 0x1F}, {0x85, 0x85}}};
    return char_set_union(w, char_set_of(w, shared, COUNT_OF(shared)), char_set_of(w, own[dialect], 2));
}

/* Python's \w takes every letter, which is some 700 ranges. To keep grammars small, all characters beyond
 * ASCII are assumed to be letters, apart from the common blocks of punctuation and emoji. */
static char_set word_characters_of(workspace *w, int dialect)
{
    static const char_range ascii[] = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    static const char_range not_letters[] = {{0, 0xA9},         {0x2000, 0x206F}, {0x3000, 0x3004},
                                             {0x3008, 0x3020},  {0xFF01, 0xFF0F}, {0xFF1A, 0xFF20},
                                             {0x1F300, 0x1FAFF}};
    char_set set = char_set_of(w, ascii, COUNT_OF(ascii));
    if (dialect == ECMASCRIPT)
        return set;
    return char_set_union(w, set, char_set_complement(w, char_set_of(w, not_letters, COUNT_OF(not_letters))));
}

static char_set digits_of(regex_pool *pool, int dialect)
{
    if (dialect == ECMASCRIPT)
        return char_set_of(pool->workspace, &(char_range){'0', '9'}, 1);
    if (pool->unicode_digits.count == 0)
        pool->unicode_digits = char_set_of_category(pool->workspace, span_of("Nd"));
    return pool->unicode_digits;
}

/* Adds \d, \w or \s, or the complement that a capital letter means. */
static void add_shorthand(const parser *p, char_class *class, int letter)
{
    workspace *w = p->pool->workspace;
    for (int dialect = 0; dialect < N_DIALECTS; dialect++) {
        char_set set = tolower(letter) == 'd'   ? digits_of(p->pool, dialect)
                       : tolower(letter) == 'w' ? word_characters_of(w, dialect)
                                                : spaces_of(w, dialect);
        add_set(p, class, dialect, set, isupper(letter));
    }
}

/* Reads what follows \p or \P. */
static bool read_category(parser *p, char_class *class, bool is_negated)
{
    bool has_braces = skip(p, "{");
    span name = {p->text.data + p->at, 0};
    for (; isalpha(peek(p)) && (has_braces || name.length == 0); p->at++)
        name.length++;
    char_set set = char_set_of_category(p->pool->workspace, name);
    if (set.count == 0 || (has_braces && !skip(p, "}")))
        return refuse(p, "\\p is supported only with a general category, such as L or Nd");
    for (int dialect = 0; dialect < N_DIALECTS; dialect++)
        add_set(p, class, dialect, set, is_negated);
    return true;
}

/* Reads exactly n_digits hexadecimal digits, or up to six in braces. */
static bool read_code_point(parser *p, int n_digits, int32_t *c)
{
    bool has_braces = skip(p, "{");
    int64_t value = 0;
    int n_read = 0;
    for (; n_read < (has_braces ? 6 : n_digits) && isxdigit(peek(p)); n_read++, p->at++)
        value = 16 * value + (isdigit(peek(p)) ? peek(p) - '0' : tolower(peek(p)) - 'a' + 10);
    *c = (int32_t)value;
    bool is_complete = has_braces ? n_read > 0 && skip(p, "}") : n_read == n_digits;
    return (is_complete && value <= MAX_CHARACTER) || refuse(p, "a hexadecimal escape is malformed");
}

/* Reads a character or an escape into *c. An escape such as \d is added to the class instead. */
static bool read_class_item(parser *p, char_class *class, int32_t *c)
{
    bool is_escaped = skip(p, "\\");
    if (is_at_end(p))
        return refuse(p, is_escaped ? "nothing follows the backslash" : "a character class is not closed");
    *c = utf8_next(p->text, &p->at);
    if (*c < 0)
        return refuse(p, "the text is not UTF-8");
    if (!is_escaped || *c > 0x7F || !isalnum(*c))
        return true;

    static const char names[] = "abefnrtv", controls[] = "\a\b\x1B\f\n\r\t\v";
    int letter = *c;
    *c = NOT_ONE_CHARACTER;
    if (strchr(names, letter))
        *c = (unsigned char)controls[strchr(names, letter) - names];
    else if (strchr("dDsSwW", letter))
        add_shorthand(p, class, letter);
    else if (strchr("pP", letter))
        return read_category(p, class, letter == 'P');
    else if (strchr("xuU", letter))
        return read_code_point(p, letter == 'x' ? 2 : letter == 'u' ? 4 : 8, c);
    else if (letter == 'c' && isalpha(peek(p)))
        *c = p->text.data[p->at++] & 0x1F;
    else if (letter == '0' && !isdigit(peek(p)))
        *c = 0;
    else if (isdigit(letter) || letter == 'k')
        return refuse(p, "back-references and octal escapes are not supported");
    else
        return refuse(p, "the escape is not known");
    return true;
}

static const regex *finish_class(const parser *p, const char_class *class, bool is_negated)
{
    workspace *w = p->pool->workspace;
    char_set sets[N_DIALECTS];
    for (int dialect = 0; dialect < N_DIALECTS; dialect++) {
        char_set set = char_set_of(w, class->ranges[dialect].items, (size_t) class->ranges[dialect].count);
        if (p->mode.ignores_case)
            set = char_set_fold_case(w, set);
        sets[dialect] = is_negated ? char_set_complement(w, set) : set;
    }
    return regex_set(p->pool, p->mode.reading == IN_EVERY_DIALECT
                                  ? char_set_intersection(w, sets[ECMASCRIPT], sets[PYTHON])
                                  : char_set_union(w, sets[ECMASCRIPT], sets[PYTHON]));
}

static bool read_class_range(parser *p, char_class *class)
{
    if (is_next(p, "[:") && memmem(p->text.data + p->at, MIN(p->text.length - p->at, 11), ":]", 2))
        return refuse(p, "POSIX classes such as [:alpha:] are not supported");
    int32_t first, last;
    if (!read_class_item(p, class, &first))
        return false;
    if (first == NOT_ONE_CHARACTER)
        return true;
    if (is_next(p, "-]") || !skip(p, "-")) {
        add_range(p, class, first, first);
        return true;
    }
    if (!read_class_item(p, class, &last))
        return false;
    if (last == NOT_ONE_CHARACTER) { /* as in [a-\d], where the dash is an ordinary character */
        add_range(p, class, '-', '-');
        last = first;
    }
    add_range(p, class, first, last);
    return first <= last || refuse(p, "a range of characters runs backwards");
}

/* Reads what follows the opening bracket. */
static const regex *read_class(parser *p)
{
    char_class class = {0};
    bool is_negated = skip(p, "^");
    do {
        if (!read_class_range(p, &class))
            return NULL;
    } while (!skip(p, "]") && !workspace_is_spent(p->pool->workspace));
    return finish_class(p, &class, is_negated);
}

static const regex *read_character(parser *p)
{
    char_class class = {0};
    int32_t c;
    if (!read_class_item(p, &class, &c))
        return NULL;
    if (c != NOT_ONE_CHARACTER)
        add_range(p, &class, c, c);
    return finish_class(p, &class, false);
}

static const regex *dot(const parser *p)
{
    char_class line_ends = {0};
    if (!p->mode.dot_matches_newline) {
        add_range(p, &line_ends, '\n', '\n');
        LIST_APPEND(p->pool->workspace, line_ends.ranges[ECMASCRIPT], {'\r', '\r'});
        LIST_APPEND(p->pool->workspace, line_ends.ranges[ECMASCRIPT], {0x2028, 0x2029});
    }
    return finish_class(p, &line_ends, true);
}

/* ---- Groups and sequences ---- */

static const regex *read_alternatives(parser *p, regex_scope scope);

/* Reads what follows "(?": a name, flags, or just a colon. Flags alone last until the enclosing group ends.
 */
static bool read_group_options(parser *p, bool *has_body)
{
    *has_body = true;
    if (is_next(p, "<=") || is_next(p, "<!"))
        return refuse(p, "lookbehind is not supported");
    if (skip(p, "<") || skip(p, "P<")) {
        while (isalnum(peek(p)) || peek(p) == '_')
            p->at++;
        return skip(p, ">") || refuse(p, "a group's name is malformed");
    }
    for (; peek(p) == 'i' || peek(p) == 's' || peek(p) == 'u'; p->at++) {
        p->mode.ignores_case |= peek(p) == 'i';
        p->mode.dot_matches_newline |= peek(p) == 's';
    }
    *has_body = !skip(p, ")");
    return !*has_body || skip(p, ":") || refuse(p, "this kind of group or flag is not supported");
}

/* Reads what follows the opening parenthesis. */
static const regex *read_group(parser *p)
{
    regex_pool *pool = p->pool;
    group_mode outer = p->mode;
    bool is_negative = skip(p, "?!"), is_lookahead = is_negative || skip(p, "?="), has_body = true;
    if (!is_lookahead && skip(p, "?") && !read_group_options(p, &has_body))
        return NULL;
    if (!has_body)
        return pool->empty;
    if (++p->mode.nesting > MAX_NESTING)
        return refuse(p, "groups are nested too deeply");
    if (is_negative)
        p->mode.reading = outer.reading == IN_EVERY_DIALECT ? IN_SOME_DIALECT : IN_EVERY_DIALECT;
    const regex *body = read_alternatives(p, REGEX_WHOLE);
    p->mode = outer;
    if (body && !skip(p, ")"))
        return refuse(p, "a parenthesis is not closed");
    if (!body || !is_lookahead)
        return body;
    body = regex_concat(pool, body, pool->any_text);
    return regex_lookahead(pool, is_negative ? regex_not(pool, body) : body);
}

/* The text that may follow a $. */
static const regex *text_after_end(const parser *p)
{
    const regex *newline = regex_literal(p->pool, span_of("\n"));
    return regex_repeat(p->pool, newline, 0, p->mode.reading == IN_SOME_DIALECT);
}

static bool read_count(parser *p, int32_t *count)
{
    if (!isdigit(peek(p)))
        return false;
    for (*count = 0; isdigit(peek(p)); p->at++)
        *count = (int32_t)MIN(10LL * *count + peek(p) - '0', MAX_COUNT);
    return true;
}

/* Returns false, having read nothing, if no quantifier is next. A brace may be an ordinary character. */
static bool read_quantifier(parser *p, int32_t *min, int32_t *max)
{
    *min = is_next(p, "+");
    *max = is_next(p, "?") ? 1 : UNBOUNDED;
    if (skip(p, "*") || skip(p, "+") || skip(p, "?"))
        return true;
    size_t start = p->at;
    if (skip(p, "{") && read_count(p, min)) {
        if (skip(p, ","))
            read_count(p, max);
        else
            *max = *min;
        if (skip(p, "}"))
            return true;
    }
    p->at = start;
    return false;
}

static const regex *read_atom(parser *p)
{
    int32_t min, max;
    if (read_quantifier(p, &min, &max))
        return refuse(p, "a quantifier has nothing to repeat, or follows another");
    if (is_next(p, "{,"))
        return refuse(p, "{,n} is ambiguous; write {0,n}");
    if (is_next(p, "\\b") || is_next(p, "\\B"))
        return refuse(p, "word boundaries are not supported");
    if (skip(p, "^") || skip(p, "\\A")) {
        p->has_anchor = true;
        return regex_start(p->pool);
    }
    if (skip(p, "$") || skip(p, "\\Z") || skip(p, "\\z")) {
        p->has_anchor = true;
        return regex_lookahead(p->pool, text_after_end(p));
    }
    if (skip(p, "("))
        return read_group(p);
    if (skip(p, "["))
        return read_class(p);
    return skip(p, ".") ? dot(p) : read_character(p);
}

static const regex *read_quantified_atom(parser *p)
{
    const regex *atom = read_atom(p);
    int32_t min, max;
    if (!atom || !read_quantifier(p, &min, &max))
        return atom;
    skip(p, "?"); /* a lazy quantifier matches the same texts */
    return min <= max ? regex_repeat(p->pool, atom, min, max)
                      : refuse(p, "a count's minimum exceeds its maximum");
}

static const regex *read_sequence(parser *p, regex_scope scope)
{
    regex_pool *pool = p->pool;
    regex_list atoms = {0};
    while (!is_at_end(p) && !is_next(p, "|") && !is_next(p, ")")) {
        const regex *atom = read_quantified_atom(p);
        if (!atom || workspace_is_spent(pool->workspace))
            return atom ? refuse(p, "the regex is too large or too complex") : NULL;
        if (atom != pool->empty)
            LIST_APPEND(pool->workspace, atoms, atom);
    }
    /* Anchors at the ends of the whole pattern are resolved here, which leaves most patterns plain. */
    const regex *before = scope == REGEX_SEARCH ? pool->any_text : pool->empty, *r = before;
    int32_t first = 0;
    if (p->mode.nesting == 0 && atoms.count > 0 && atoms.items[0]->kind == REGEX_START) {
        before = pool->empty;
        first = 1;
    }
    if (p->mode.nesting == 0 && atoms.count > first &&
        atoms.items[atoms.count - 1] == regex_lookahead(pool, text_after_end(p))) {
        r = text_after_end(p);
        atoms.count--;
    }
    for (int32_t i = atoms.count; i-- > first;)
        r = regex_concat(pool, atoms.items[i], r);
    return regex_concat(pool, before, r);
}

static const regex *read_alternatives(parser *p, regex_scope scope)
{
    regex_list alternatives = {0};
    do {
        const regex *sequence = read_sequence(p, scope);
        if (!sequence)
            return NULL;
        LIST_APPEND(p->pool->workspace, alternatives, sequence);
    } while (skip(p, "|") && !workspace_is_spent(p->pool->workspace));
    return regex_any_of(p->pool, alternatives);
}

const regex *regex_parse(regex_pool *pool, span pattern, regex_scope scope, regex_reading reading,
                         bool *has_anchor, error *err)
{
    parser p = {.pool = pool, .text = pattern, .mode.reading = reading, .err = err};
    const regex *r = read_alternatives(&p, scope);
    if (has_anchor)
        *has_anchor = p.has_anchor;
    return r && is_next(&p, ")") ? refuse(&p, "a parenthesis closes no group") : r;
}

const regex *regex_builtin(regex_pool *pool, const char *pattern)
{
    error err;
    const regex *r = regex_parse(pool, span_of(pattern), REGEX_WHOLE, IN_EVERY_DIALECT, NULL, &err);
    INVARIANT(r || workspace_is_spent(pool->workspace));
    return r ? r : pool->nothing;
}
