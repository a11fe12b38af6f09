/* Parses expressions, from the tightest binding to the loosest. */
#include "text/jinja/parser.h"

#include "base/common.h"

bool jinja_is_word(const token *t, const char *word)
{
    return (t->kind == TOKEN_NAME || t->kind == TOKEN_SYMBOL) && span_equal(t->text, span_of(word));
}

const token *jinja_advance(parser *p)
{
    p->run->line = p->token->line;
    return p->token++;
}

bool jinja_accept(parser *p, const char *word)
{
    return jinja_is_word(p->token, word) && jinja_advance(p);
}

void jinja_unexpected(parser *p, const char *wanted)
{
    p->run->line = p->token->line;
    jinja_raise(p->run, "expected %s, not '%s'", wanted, p->token->text.data);
}

void jinja_expect(parser *p, const char *word)
{
    p->run->line = p->token->line;
    if (!jinja_accept(p, word))
        jinja_raise(p->run, "expected '%s', not '%s'", word, p->token->text.data);
}

span jinja_expect_name(parser *p)
{
    if (p->token->kind != TOKEN_NAME)
        jinja_unexpected(p, "a name");
    return jinja_advance(p)->text;
}

expression *jinja_new_expression(parser *p, expression_kind kind, expression *left)
{
    expression *e = jinja_allocate(p->run, 1, sizeof *e);
    *e = (expression){.kind = kind, .line = p->run->line, .left = left};
    return e;
}

static expression *new_literal(parser *p, value literal)
{
    expression *e = jinja_new_expression(p, EXPRESSION_LITERAL, NULL);
    e->literal = literal;
    return e;
}

static expression *new_pair(parser *p, expression_kind kind, expression *left, expression *right)
{
    expression *e = jinja_new_expression(p, kind, left);
    e->right = right;
    return e;
}

static expression *new_binary(parser *p, binary_op op, expression *left, expression *right)
{
    expression *e = new_pair(p, EXPRESSION_BINARY, left, right);
    e->op = op;
    return e;
}

/* Items with commas, and perhaps a last comma, up to a closing bracket. */
static expression *parse_items(parser *p, expression *(*parse_item)(parser *), const char *close)
{
    expression *items = NULL, **tail = &items;
    while (!jinja_is_word(p->token, close)) {
        for (*tail = parse_item(p); *tail;)
            tail = &(*tail)->next;
        if (!jinja_accept(p, ","))
            break;
    }
    jinja_expect(p, close);
    return items;
}

static expression *parse_entry(parser *p)
{
    expression *key = jinja_parse_expression(p);
    jinja_expect(p, ":");
    key->next = jinja_parse_expression(p);
    return key;
}

static expression *parse_argument(parser *p)
{
    const char *keyword = NULL;
    if (p->token->kind == TOKEN_NAME && jinja_is_word(p->token + 1, "=")) {
        keyword = jinja_expect_name(p).data;
        jinja_advance(p);
    }
    expression *argument = jinja_parse_expression(p);
    argument->keyword = keyword;
    return argument;
}

static expression *parse_arguments(parser *p)
{
    expression *items = parse_items(p, parse_argument, ")");
    for (const expression *e = items; e && e->next; e = e->next)
        if (e->keyword && !e->next->keyword)
            jinja_raise(p->run, "a positional argument follows a named one");
    return items;
}

static expression *parse_name(parser *p)
{
    if (jinja_accept(p, "true") || jinja_accept(p, "True"))
        return new_literal(p, BOOL(true));
    if (jinja_accept(p, "false") || jinja_accept(p, "False"))
        return new_literal(p, BOOL(false));
    if (jinja_accept(p, "none") || jinja_accept(p, "None"))
        return new_literal(p, NONE);
    span name = jinja_expect_name(p);
    expression *e = jinja_new_expression(p, EXPRESSION_NAME, NULL);
    e->name = name;
    return e;
}

static expression *parse_literal(parser *p)
{
    value literal = jinja_advance(p)->literal;
    while (literal.kind == VALUE_STRING && p->token->literal.kind == VALUE_STRING)
        literal = jinja_operate(p->run, OP_ADD, literal, jinja_advance(p)->literal);
    return new_literal(p, literal);
}

static expression *parse_collection(parser *p, expression_kind kind, expression *(*parse_item)(parser *),
                                    const char *close)
{
    expression *e = jinja_new_expression(p, kind, NULL);
    e->items = parse_items(p, parse_item, close);
    return e;
}

static expression *parse_primary(parser *p)
{
    if (p->token->kind == TOKEN_NAME)
        return parse_name(p);
    if (p->token->kind == TOKEN_LITERAL)
        return parse_literal(p);
    if (jinja_accept(p, "["))
        return parse_collection(p, EXPRESSION_LIST, jinja_parse_expression, "]");
    if (jinja_accept(p, "{"))
        return parse_collection(p, EXPRESSION_DICT, parse_entry, "}");
    if (!jinja_accept(p, "("))
        jinja_unexpected(p, "an expression");
    expression *e = jinja_is_word(p->token, ")") ? jinja_new_expression(p, EXPRESSION_TUPLE, NULL)
                                                 : jinja_parse_tuple(p, jinja_parse_expression);
    jinja_expect(p, ")");
    return e;
}

static expression *parse_bound(parser *p)
{
    bool is_omitted = jinja_is_word(p->token, ":") || jinja_is_word(p->token, "]");
    return is_omitted ? new_literal(p, NONE) : jinja_parse_expression(p);
}

static expression *parse_subscript(parser *p, expression *subject)
{
    expression *e, *first = parse_bound(p);
    if (jinja_accept(p, ":")) {
        e = jinja_new_expression(p, EXPRESSION_SLICE, subject);
        e->items = first;
        first->next = parse_bound(p);
        first->next->next = jinja_accept(p, ":") ? parse_bound(p) : new_literal(p, NONE);
    } else {
        e = new_pair(p, EXPRESSION_ITEM, subject, first);
    }
    jinja_expect(p, "]");
    return e;
}

static expression *parse_attribute(parser *p, expression *subject)
{
    if (p->token->literal.kind == VALUE_INT)
        return new_pair(p, EXPRESSION_ITEM, subject, parse_literal(p));
    expression *e = jinja_new_expression(p, EXPRESSION_ATTRIBUTE, subject);
    e->name = jinja_expect_name(p);
    return e;
}

static expression *parse_postfix(parser *p, expression *e)
{
    for (;;) {
        if (jinja_accept(p, ".")) {
            e = parse_attribute(p, e);
        } else if (jinja_accept(p, "[")) {
            e = parse_subscript(p, e);
        } else if (jinja_accept(p, "(")) {
            e = jinja_new_expression(p, EXPRESSION_CALL, e);
            e->items = parse_arguments(p);
        } else {
            return e;
        }
    }
}

expression *jinja_parse_filter(parser *p, expression *subject)
{
    expression *e = jinja_new_expression(p, EXPRESSION_BUILTIN, subject);
    e->builtin = jinja_find_filter(p->run, jinja_expect_name(p));
    if (jinja_accept(p, "("))
        e->items = parse_arguments(p);
    return e;
}

/* A test may take one argument without parentheses: `x is divisibleby 3`. */
static bool starts_bare_argument(const token *t)
{
    if (t->kind == TOKEN_NAME)
        return !jinja_is_word(t, "else") && !jinja_is_word(t, "or") && !jinja_is_word(t, "and");
    return t->kind == TOKEN_LITERAL || jinja_is_word(t, "[") || jinja_is_word(t, "{");
}

static expression *parse_test(parser *p, expression *subject)
{
    bool is_negated = jinja_accept(p, "not");
    expression *e = jinja_new_expression(p, EXPRESSION_BUILTIN, subject);
    e->builtin = jinja_find_test(p->run, jinja_expect_name(p));
    if (jinja_accept(p, "("))
        e->items = parse_arguments(p);
    else if (starts_bare_argument(p->token))
        e->items = parse_postfix(p, parse_primary(p));
    return is_negated ? jinja_new_expression(p, EXPRESSION_NOT, e) : e;
}

/* Takes an operator between `first` and `last`, which are neighbours in precedence and in the enum. */
static bool accept_operator(parser *p, binary_op first, binary_op last, binary_op *op)
{
    for (*op = first; *op <= last; (*op)++)
        if (jinja_accept(p, jinja_symbol(*op)))
            return true;
    return false;
}

static expression *parse_signed(parser *p)
{
    binary_op op;
    if (!accept_operator(p, OP_ADD, OP_SUBTRACT, &op))
        return parse_postfix(p, parse_primary(p));
    jinja_enter(p->run);
    expression *e = jinja_new_expression(p, EXPRESSION_SIGN, parse_signed(p));
    e->op = op;
    jinja_leave(p->run);
    return e;
}

static expression *parse_filtered(parser *p)
{
    for (expression *e = parse_signed(p);;) {
        if (jinja_accept(p, "|"))
            e = jinja_parse_filter(p, e);
        else if (jinja_accept(p, "is"))
            e = parse_test(p, e);
        else
            return e;
    }
}

/* All these operators associate to the left, even **, as in Jinja. */
static expression *parse_arithmetic(parser *p, size_t level)
{
    static const struct {
        binary_op first, last;
    } levels[] = {
        {OP_ADD, OP_SUBTRACT}, {OP_CONCAT, OP_CONCAT}, {OP_MULTIPLY, OP_MODULO}, {OP_POWER, OP_POWER}};
    if (level == COUNT_OF(levels))
        return parse_filtered(p);
    expression *e = parse_arithmetic(p, level + 1);
    for (binary_op op; accept_operator(p, levels[level].first, levels[level].last, &op);)
        e = new_binary(p, op, e, parse_arithmetic(p, level + 1));
    return e;
}

static bool accept_comparison(parser *p, binary_op *op)
{
    if (!jinja_is_word(p->token, "not") || !jinja_is_word(p->token + 1, "in"))
        return accept_operator(p, OP_EQUAL, OP_IN, op);
    jinja_advance(p);
    jinja_advance(p);
    *op = OP_NOT_IN;
    return true;
}

/* a < b < c becomes a < b and b < c. */
static expression *parse_comparison(parser *p)
{
    expression *left = parse_arithmetic(p, 0), *all = NULL;
    for (binary_op op; accept_comparison(p, &op);) {
        expression *link = new_binary(p, op, left, parse_arithmetic(p, 0));
        all = all ? new_pair(p, EXPRESSION_AND, all, link) : link;
        left = link->right;
    }
    return all ? all : left;
}

static expression *parse_not(parser *p)
{
    jinja_enter(p->run); /* every kind of bracket recurses through here */
    expression *e =
        jinja_accept(p, "not") ? jinja_new_expression(p, EXPRESSION_NOT, parse_not(p)) : parse_comparison(p);
    jinja_leave(p->run);
    return e;
}

static expression *parse_and(parser *p)
{
    expression *e = parse_not(p);
    while (jinja_accept(p, "and"))
        e = new_pair(p, EXPRESSION_AND, e, parse_not(p));
    return e;
}

expression *jinja_parse_or(parser *p)
{
    expression *e = parse_and(p);
    while (jinja_accept(p, "or"))
        e = new_pair(p, EXPRESSION_OR, e, parse_and(p));
    return e;
}

expression *jinja_parse_expression(parser *p)
{
    jinja_enter(p->run);
    expression *e = jinja_parse_or(p);
    while (jinja_accept(p, "if")) {
        e = jinja_new_expression(p, EXPRESSION_CHOICE, e);
        e->items = jinja_parse_or(p);
        if (jinja_accept(p, "else"))
            e->right = jinja_parse_expression(p);
    }
    jinja_leave(p->run);
    return e;
}

expression *jinja_parse_tuple(parser *p, expression *(*parse_item)(parser *))
{
    expression *last = parse_item(p);
    if (!jinja_is_word(p->token, ","))
        return last;
    expression *tuple = jinja_new_expression(p, EXPRESSION_TUPLE, NULL);
    tuple->items = last;
    while (jinja_accept(p, ",") && p->token->kind != TOKEN_CLOSE && !jinja_is_word(p->token, ")"))
        last = last->next = parse_item(p);
    return tuple;
}
