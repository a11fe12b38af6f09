/* Parses statements: plain text, {{ }} and the {% %} tags. */
#include "text/jinja/parser.h"

#include <string.h>

static statement *parse_statement(parser *p);

static statement *new_statement(parser *p, statement_kind kind)
{
    statement *s = jinja_allocate(p->run, 1, sizeof *s);
    *s = (statement){.kind = kind, .line = p->run->line};
    return s;
}

static void expect_close(parser *p)
{
    if (p->token->kind != TOKEN_CLOSE)
        jinja_unexpected(p, "the end of the tag");
    jinja_advance(p);
}

static bool at_end_of_body(const parser *p)
{
    if (p->token->kind != TOKEN_OPEN_BLOCK)
        return p->token->kind == TOKEN_END;
    const token *name = p->token + 1;
    return jinja_is_word(name, "elif") || jinja_is_word(name, "else") ||
           strncmp(name->text.data, "end", 3) == 0;
}

static statement *parse_statements(parser *p)
{
    statement *first = NULL, **tail = &first;
    for (; !at_end_of_body(p); tail = &(*tail)->next)
        *tail = parse_statement(p);
    return first;
}

/* Runs from the close of one tag to the name of the tag that ends or divides the block. */
static statement *parse_body(parser *p, const char *block, bool in_loop)
{
    int first_line = p->run->line;
    bool was_in_loop = p->in_loop;
    expect_close(p);
    p->in_loop = in_loop;
    statement *body = parse_statements(p);
    p->in_loop = was_in_loop;
    if (jinja_advance(p)->kind == TOKEN_END) {
        p->run->line = first_line;
        jinja_raise(p->run, "'%s' is not closed with 'end%s'", block, block);
    }
    return body;
}

static statement *parse_if(parser *p)
{
    statement *first = new_statement(p, STATEMENT_IF), *last = first;
    for (;;) {
        last->subject = jinja_parse_tuple(p, jinja_parse_or);
        last->body = parse_body(p, "if", p->in_loop);
        if (!jinja_accept(p, "elif"))
            break;
        statement *branch = new_statement(p, STATEMENT_IF);
        last->otherwise = branch;
        last = branch;
    }
    if (jinja_accept(p, "else"))
        last->otherwise = parse_body(p, "if", p->in_loop);
    jinja_expect(p, "endif");
    return first;
}

static expression *parse_variable(parser *p)
{
    expression *e = jinja_new_expression(p, EXPRESSION_NAME, NULL);
    e->name = jinja_expect_name(p);
    return e;
}

static expression *parse_target(parser *p)
{
    if (jinja_accept(p, "(")) {
        jinja_enter(p->run);
        expression *tuple = jinja_parse_tuple(p, parse_target);
        jinja_leave(p->run);
        jinja_expect(p, ")");
        return tuple;
    }
    expression *e = parse_variable(p);
    if (jinja_accept(p, ".")) {
        e = jinja_new_expression(p, EXPRESSION_ATTRIBUTE, e);
        e->name = jinja_expect_name(p);
    }
    return e;
}

static statement *parse_for(parser *p)
{
    statement *s = new_statement(p, STATEMENT_FOR);
    s->target = jinja_parse_tuple(p, parse_target);
    jinja_expect(p, "in");
    s->subject = jinja_parse_tuple(p, jinja_parse_or);
    if (jinja_accept(p, "if"))
        s->filter = jinja_parse_expression(p);
    if (jinja_accept(p, "recursive"))
        jinja_raise(p->run, "recursive loops are not supported");
    s->body = parse_body(p, "for", true);
    if (jinja_accept(p, "else"))
        s->otherwise = parse_body(p, "for", p->in_loop);
    jinja_expect(p, "endfor");
    return s;
}

/* A block's text, through any filters that its opening tag lists. */
static expression *parse_capture(parser *p, const char *block, const char *end, bool starts_with_filter)
{
    expression *capture = jinja_new_expression(p, EXPRESSION_CAPTURE, NULL);
    expression *e = starts_with_filter ? jinja_parse_filter(p, capture) : capture;
    while (jinja_accept(p, "|"))
        e = jinja_parse_filter(p, e);
    capture->body = parse_body(p, block, false);
    jinja_expect(p, end);
    return e;
}

static statement *parse_set(parser *p)
{
    statement *s = new_statement(p, STATEMENT_SET);
    s->target = jinja_parse_tuple(p, parse_target);
    s->subject = jinja_accept(p, "=") ? jinja_parse_tuple(p, jinja_parse_expression)
                                      : parse_capture(p, "set", "endset", false);
    return s;
}

static const signature *parse_signature(parser *p)
{
    signature *s = jinja_allocate(p->run, 1, sizeof *s);
    jinja_expect(p, "(");
    for (; !jinja_accept(p, ")"); s->count++) {
        if (s->count == MAX_ARGUMENTS)
            jinja_raise(p->run, "a macro has more than %d parameters", MAX_ARGUMENTS);
        if (s->count > 0)
            jinja_expect(p, ",");
        s->names[s->count] = jinja_expect_name(p).data;
        if (jinja_accept(p, "="))
            s->defaults[s->count] = jinja_parse_expression(p);
    }
    return s;
}

static statement *parse_macro(parser *p)
{
    statement *s = new_statement(p, STATEMENT_MACRO);
    s->target = parse_variable(p);
    s->signature = parse_signature(p);
    s->body = parse_body(p, "macro", false);
    jinja_expect(p, "endmacro");
    return s;
}

static statement *new_print(parser *p, const expression *subject)
{
    statement *s = new_statement(p, STATEMENT_PRINT);
    s->subject = subject;
    return s;
}

static statement *new_jump(parser *p, statement_kind kind, const char *name)
{
    if (!p->in_loop)
        jinja_raise(p->run, "'%s' is not directly inside a loop", name);
    return new_statement(p, kind);
}

static statement *parse_block(parser *p)
{
    if (jinja_accept(p, "if"))
        return parse_if(p);
    if (jinja_accept(p, "for"))
        return parse_for(p);
    if (jinja_accept(p, "set"))
        return parse_set(p);
    if (jinja_accept(p, "macro"))
        return parse_macro(p);
    if (jinja_accept(p, "break"))
        return new_jump(p, STATEMENT_BREAK, "break");
    if (jinja_accept(p, "continue"))
        return new_jump(p, STATEMENT_CONTINUE, "continue");
    if (jinja_accept(p, "filter"))
        return new_print(p, parse_capture(p, "filter", "endfilter", true));
    if (jinja_accept(p, "generation")) /* marks the assistant's text, for training */
        return new_print(p, parse_capture(p, "generation", "endgeneration", false));
    jinja_raise(p->run, "the tag '%s' is not supported", jinja_expect_name(p).data);
}

static statement *parse_statement(parser *p)
{
    const token *first = jinja_advance(p);
    if (first->kind == TOKEN_TEXT) {
        expression *text = jinja_new_expression(p, EXPRESSION_LITERAL, NULL);
        text->literal = STRING(first->text);
        return new_print(p, text);
    }
    jinja_enter(p->run);
    statement *s = first->kind == TOKEN_OPEN_PRINT
                       ? new_print(p, jinja_parse_tuple(p, jinja_parse_expression))
                       : parse_block(p);
    expect_close(p);
    jinja_leave(p->run);
    return s;
}

const statement *jinja_parse(run *r, span source)
{
    parser p = {.run = r, .token = jinja_lex(r, source)};
    const statement *body = parse_statements(&p);
    if (jinja_advance(&p)->kind != TOKEN_END)
        jinja_raise(r, "'%s' belongs to no open block", p.token->text.data);
    return body;
}
