#include "text/jinja/lexer.h"

#include "base/utf8.h"
#include "text/jinja/builtins.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    run *run;
    const char *start, *at, *end; /* of the source, which a NUL follows */
    token *tokens;
    size_t count, capacity;
} lexer;

static span between(const char *from, const char *to)
{
    return (span){from, (size_t)(to - from)};
}

static void move_to(lexer *l, const char *to)
{
    for (; l->at < to; l->at++)
        l->run->line += *l->at == '\n';
}

static bool starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static const char *after_space(const lexer *l, const char *at)
{
    return jinja_trim_start(between(at, l->end)).data;
}

static void add_token(lexer *l, token_kind kind, span text, value literal)
{
    l->tokens = jinja_grow(l->run, l->tokens, l->count, &l->capacity, sizeof *l->tokens);
    l->tokens[l->count++] = (token){kind, l->run->line, jinja_copy(l->run, text), literal};
}

static void take_token(lexer *l, token_kind kind, const char *end, value literal)
{
    add_token(l, kind, between(l->at, end), literal);
    move_to(l, end);
}

static const char *after_digits(const char *at)
{
    while (isdigit((uint8_t)*at) || (*at == '_' && isdigit((uint8_t)at[1])))
        at++;
    return at;
}

static void lex_number(lexer *l)
{
    run *r = l->run;
    const char *integer_end = after_digits(l->at), *end = integer_end;
    if (l->at[-1] != '.') { /* a.0.1 is two indices */
        if (*end == '.' && isdigit((uint8_t)end[1]))
            end = after_digits(end + 1);
        if (*end == 'e' || *end == 'E') {
            const char *exponent = end + 1 + (end[1] == '+' || end[1] == '-');
            end = isdigit((uint8_t)*exponent) ? after_digits(exponent) : end;
        }
    }
    size_t mark = r->text.length;
    for (const char *c = l->at; c < end; c++)
        jinja_emit(r, (span){c, *c != '_'});
    const char *digits = jinja_pop_text(r, mark).data;
    errno = 0;
    value number = end == integer_end ? INT(strtoll(digits, NULL, 10)) : jinja_float(r, strtod(digits, NULL));
    if (number.kind == VALUE_INT && errno != 0)
        jinja_raise(r, "%s does not fit in 64 bits", digits);
    take_token(l, TOKEN_LITERAL, end, number);
}

static const char *lex_code_point(run *r, const char *at, int base, size_t min_digits, size_t max_digits)
{
    size_t n_digits = strspn(at, base == 8 ? "01234567" : "0123456789abcdefABCDEF");
    n_digits = n_digits < max_digits ? n_digits : max_digits;
    long long c = strtoll(jinja_copy(r, (span){at, n_digits}).data, NULL, base);
    if (n_digits < min_digits || c > 0x10FFFF || (c >= 0xD800 && c <= 0xDFFF))
        jinja_raise(r, "a string has an escape that names no character");
    jinja_emit_character(r, (int32_t)c, ORIGIN_TEMPLATE);
    return at + n_digits;
}

/* `at` follows a backslash. Returns the end of the escape. */
static const char *lex_escape(run *r, const char *at)
{
    static const char letters[] = "\\'\"abfnrtv", meanings[] = "\\'\"\a\b\f\n\r\t\v";
    const char *letter = memchr(letters, *at, sizeof letters - 1);
    if (letter) {
        jinja_emit(r, (span){&meanings[letter - letters], 1});
        return at + 1;
    }
    if (*at == 'x' || *at == 'u' || *at == 'U') {
        size_t n_digits = *at == 'x' ? 2 : *at == 'u' ? 4 : 8;
        return lex_code_point(r, at + 1, 16, n_digits, n_digits);
    }
    if (*at >= '0' && *at <= '7')
        return lex_code_point(r, at, 8, 1, 3);
    if (*at == 'N')
        jinja_raise(r, "the escape \\N is not supported");
    if (*at == '\n')
        return at + 1;
    jinja_emit_text(r, "\\");
    return at;
}

static void lex_string(lexer *l)
{
    run *r = l->run;
    size_t mark = r->text.length;
    const char *at = l->at + 1;
    while (*at != *l->at) {
        if (at == l->end)
            jinja_raise(r, "a string is not closed");
        if (*at == '\\')
            at = lex_escape(r, at + 1);
        else
            jinja_emit(r, (span){at++, 1});
    }
    take_token(l, TOKEN_LITERAL, at + 1, STRING(jinja_pop_text(r, mark)));
}

static void lex_name(lexer *l)
{
    const char *end = l->at;
    while (isalnum((uint8_t)*end) || *end == '_')
        end++;
    take_token(l, TOKEN_NAME, end, NONE);
}

static void lex_symbol(lexer *l)
{
    static const char *const symbols[] = {"//", "**", "==", "!=", "<=", ">=", "+", "-", "*",
                                          "/",  "%",  "~",  "<",  ">",  "=",  "(", ")", "[",
                                          "]",  "{",  "}",  ".",  ",",  ":",  "|", NULL};
    for (const char *const *symbol = symbols; *symbol; symbol++) {
        if (starts_with(l->at, *symbol)) {
            take_token(l, TOKEN_SYMBOL, l->at + strlen(*symbol), NONE);
            return;
        }
    }
    size_t length = 0;
    utf8_next(between(l->at, l->end), &length);
    jinja_raise(l->run, "unexpected character '%.*s'", (int)length, l->at);
}

/* If a tag closes here with "}}", "%}" or "#}", returns where the text after it starts. A minus drops the
 * white space that follows, and a block or comment drops one newline unless it has a plus. */
static const char *after_close(const lexer *l, const char *at, const char *close)
{
    bool is_block = close[0] != '}';
    if (*at == '-' && starts_with(at + 1, close))
        return after_space(l, at + 3);
    if (is_block && *at == '+' && starts_with(at + 1, close))
        return at + 3;
    if (starts_with(at, close))
        return at + 2 + (is_block && at[2] == '\n');
    return NULL;
}

static void lex_tag_contents(lexer *l, const char *close)
{
    int first_line = l->run->line, n_open_braces = 0;
    for (;;) {
        move_to(l, after_space(l, l->at));
        const char *after = n_open_braces == 0 ? after_close(l, l->at, close) : NULL;
        if (after) {
            add_token(l, TOKEN_CLOSE, span_of(close), NONE);
            move_to(l, after);
            return;
        }
        if (l->at == l->end) {
            l->run->line = first_line;
            jinja_raise(l->run, "a tag is not closed with '%s'", close);
        }
        uint8_t c = (uint8_t)*l->at;
        n_open_braces += (c == '{') - (c == '}' && n_open_braces > 0);
        if (isdigit(c))
            lex_number(l);
        else if (isalpha(c) || c == '_')
            lex_name(l);
        else if (c == '\'' || c == '"')
            lex_string(l);
        else
            lex_symbol(l);
    }
}

static const char *after_open(const char *tag)
{
    return tag + 2 + (tag[2] == '-' || tag[2] == '+');
}

/* Takes the text up to a tag or the end. A minus drops the white space before the tag, and a block or
 * comment drops its indentation unless it has a plus. */
static void lex_text(lexer *l, const char *tag)
{
    span text = between(l->at, tag);
    if (tag < l->end && tag[2] == '-') {
        text = jinja_trim_end(text);
    } else if (tag < l->end && tag[1] != '{' && tag[2] != '+') {
        const char *line = tag;
        while (line > l->at && line[-1] != '\n')
            line--;
        if ((line == l->start || line[-1] == '\n') && after_space(l, line) == tag)
            text = between(l->at, line);
    }
    if (text.length > 0)
        add_token(l, TOKEN_TEXT, text, NONE);
    move_to(l, tag);
}

/* If the block tag here holds one word, returns where its closing mark starts. */
static const char *close_of_word_tag(const lexer *l, const char *tag, const char *word)
{
    if (!starts_with(tag, "{%"))
        return NULL;
    const char *at = after_space(l, after_open(tag));
    if (!starts_with(at, word))
        return NULL;
    at = after_space(l, at + strlen(word));
    return after_close(l, at, "%}") ? at : NULL;
}

static void lex_raw(lexer *l, const char *close)
{
    /* Unlike other blocks, this one keeps the newline after it. */
    move_to(l, *close == '%' ? close + 2 : after_close(l, close, "%}"));
    for (const char *tag = l->at; tag < l->end; tag++) {
        close = close_of_word_tag(l, tag, "endraw");
        if (close) {
            lex_text(l, tag);
            move_to(l, after_close(l, close, "%}"));
            return;
        }
    }
    jinja_raise(l->run, "'raw' is not closed with 'endraw'");
}

static void skip_comment(lexer *l)
{
    for (const char *at = after_open(l->at); at < l->end; at++) {
        const char *after = after_close(l, at, "#}");
        if (after) {
            move_to(l, after);
            return;
        }
    }
    jinja_raise(l->run, "a comment is not closed");
}

static void lex_tag(lexer *l)
{
    const char *raw = close_of_word_tag(l, l->at, "raw");
    if (raw) {
        lex_raw(l, raw);
    } else if (l->at[1] == '#') {
        skip_comment(l);
    } else {
        bool is_print = l->at[1] == '{';
        take_token(l, is_print ? TOKEN_OPEN_PRINT : TOKEN_OPEN_BLOCK, after_open(l->at), NONE);
        lex_tag_contents(l, is_print ? "}}" : "%}");
    }
}

/* Every kind of line ending becomes \n, and the last one is dropped. */
static span normalize_lines(run *r, span source)
{
    char *text = jinja_allocate(r, source.length + 1, 1);
    size_t length = 0;
    for (size_t i = 0; i < source.length; i++)
        if (source.data[i] != '\n' || i == 0 || source.data[i - 1] != '\r')
            text[length++] = (char)(source.data[i] == '\r' ? '\n' : source.data[i]);
    if (length > 0 && text[length - 1] == '\n')
        text[--length] = '\0';
    return (span){text, length};
}

const token *jinja_lex(run *r, span source)
{
    source = normalize_lines(r, source);
    lexer l = {.run = r, .start = source.data, .at = source.data, .end = source.data + source.length};
    if (!utf8_is_valid(source)) {
        move_to(&l, l.start + utf8_valid_length(source));
        jinja_raise(r, "the template is not UTF-8");
    }
    while (l.at < l.end) {
        const char *tag = l.at;
        while (tag < l.end && !(tag[0] == '{' && (tag[1] == '{' || tag[1] == '%' || tag[1] == '#')))
            tag++;
        lex_text(&l, tag);
        if (tag < l.end)
            lex_tag(&l);
    }
    add_token(&l, TOKEN_END, span_of(""), NONE);
    return l.tokens;
}
