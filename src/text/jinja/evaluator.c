/* Evaluates the syntax tree. Each iteration of a loop, each macro call and each captured block has a scope of
 * its own, and `if` has none. */
#include "text/jinja/syntax.h"

#include <string.h>

typedef struct scope {
    dict variables;
    struct scope *parent;
    bool is_captured; /* by a macro, which may outlive it */
} scope;

typedef enum { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE } flow;

static value evaluate(run *r, scope *s, const expression *e);
static flow execute(run *r, scope *s, const statement *body);

/* Scopes are reused: GLM's templates call macros for every pair of tool results. */
static scope *open_scope(run *r, scope *parent)
{
    scope *s = r->spare_scopes ? r->spare_scopes : jinja_allocate(r, 1, sizeof *s);
    r->spare_scopes = s->parent;
    s->parent = parent;
    s->variables.count = 0;
    return s;
}

static void close_scope(run *r, scope *s)
{
    if (s->is_captured)
        return;
    s->parent = r->spare_scopes;
    r->spare_scopes = s;
}

static value look_up(run *r, const scope *s, span name)
{
    for (; s; s = s->parent) {
        const value *found = jinja_dict_find(r, &s->variables, STRING(name));
        if (found)
            return *found;
    }
    const builtin *function = jinja_find_global(name);
    return function ? (value){.kind = VALUE_FUNCTION, .function = function} : UNDEFINED(name);
}

/* Runs the body, closes its scope, and returns what it wrote. */
static value capture(run *r, scope *own, const statement *body)
{
    size_t mark = r->text.length;
    execute(r, own, body);
    close_scope(r, own);
    return STRING(jinja_pop_text(r, mark));
}

static value call_macro(run *r, value macro, const arguments *given)
{
    const signature *parameters = macro.definition->signature;
    value bound[MAX_ARGUMENTS];
    memset(bound, 0, parameters->count * sizeof *bound);
    jinja_bind(r, macro.definition->target->name.data, parameters->names, parameters->count, given, bound);
    scope *own = open_scope(r, macro.closure);
    for (size_t i = 0; i < parameters->count; i++) {
        span name = span_of(parameters->names[i]);
        if (bound[i].kind == VALUE_ABSENT)
            bound[i] = parameters->defaults[i] ? evaluate(r, own, parameters->defaults[i]) : UNDEFINED(name);
        jinja_dict_set(r, &own->variables, STRING(name), bound[i]);
    }
    return capture(r, own, macro.definition->body);
}

/* Not inlined, or every recursive frame of evaluate() would hold the large array of arguments. */
__attribute__((noinline)) static value call(run *r, scope *s, value callee, const expression *e)
{
    if (callee.kind != VALUE_MACRO && callee.kind != VALUE_FUNCTION)
        jinja_expected(r, "something to call", callee);
    arguments given;
    given.count = 0;
    if (callee.kind == VALUE_FUNCTION && callee.self)
        jinja_add_argument(r, &given, NULL, *callee.self);
    for (const expression *argument = e->items; argument; argument = argument->next)
        jinja_add_argument(r, &given, argument->keyword, evaluate(r, s, argument));
    return callee.kind == VALUE_MACRO ? call_macro(r, callee, &given)
                                      : jinja_call_builtin(r, callee.function, &given);
}

static value evaluate_list(run *r, scope *s, const expression *items, value_kind kind)
{
    list_builder list = {0};
    for (const expression *item = items; item; item = item->next)
        jinja_push(r, &list, evaluate(r, s, item));
    return jinja_finish_list(list, kind);
}

static value evaluate_dict(run *r, scope *s, const expression *items)
{
    value result = jinja_new_dict(r, VALUE_DICT);
    for (const expression *item = items; item; item = item->next->next) {
        value key = evaluate(r, s, item);
        jinja_dict_set(r, result.dict, key, evaluate(r, s, item->next));
    }
    return result;
}

/* The expressions that begin by evaluating their left side. */
static value apply(run *r, scope *s, const expression *e, value left)
{
    switch (e->kind) {
    case EXPRESSION_ATTRIBUTE:
        return jinja_attribute(r, left, e->name);
    case EXPRESSION_ITEM:
        return jinja_item(r, left, evaluate(r, s, e->right));
    case EXPRESSION_SLICE: {
        const value *bounds = evaluate_list(r, s, e->items, VALUE_TUPLE).sequence.items;
        return jinja_slice(r, left, bounds[0], bounds[1], bounds[2]);
    }
    case EXPRESSION_CALL:
        return call(r, s, left, e);
    case EXPRESSION_BUILTIN:
        return call(r, s, (value){.kind = VALUE_FUNCTION, .function = e->builtin, .self = &left}, e);
    case EXPRESSION_NOT:
        return BOOL(!jinja_is_true(left));
    case EXPRESSION_SIGN:
        if (!jinja_is_number(left))
            jinja_expected(r, "a number", left);
        return jinja_operate(r, OP_MULTIPLY, left, INT(e->op == OP_SUBTRACT ? -1 : 1));
    case EXPRESSION_AND:
        return jinja_is_true(left) ? evaluate(r, s, e->right) : left;
    case EXPRESSION_OR:
        return jinja_is_true(left) ? left : evaluate(r, s, e->right);
    default:
        return jinja_operate(r, e->op, left, evaluate(r, s, e->right));
    }
}

static value evaluate_kind(run *r, scope *s, const expression *e)
{
    switch (e->kind) {
    case EXPRESSION_LITERAL:
        return e->literal;
    case EXPRESSION_NAME:
        return look_up(r, s, e->name);
    case EXPRESSION_LIST:
        return evaluate_list(r, s, e->items, VALUE_LIST);
    case EXPRESSION_TUPLE:
        return evaluate_list(r, s, e->items, VALUE_TUPLE);
    case EXPRESSION_DICT:
        return evaluate_dict(r, s, e->items);
    case EXPRESSION_CHOICE:
        if (jinja_is_true(evaluate(r, s, e->items)))
            return evaluate(r, s, e->left);
        return e->right ? evaluate(r, s, e->right) : UNDEFINED(span_of("else"));
    case EXPRESSION_CAPTURE:
        return capture(r, open_scope(r, s), e->body);
    default:
        return apply(r, s, e, evaluate(r, s, e->left));
    }
}

static value evaluate(run *r, scope *s, const expression *e)
{
    int outer_line = r->line;
    r->line = e->line;
    jinja_enter(r);
    value result = evaluate_kind(r, s, e);
    jinja_leave(r);
    r->line = outer_line;
    return result;
}

static void assign(run *r, scope *s, const expression *target, value v)
{
    if (target->kind == EXPRESSION_NAME) {
        jinja_dict_set(r, &s->variables, STRING(target->name), v);
    } else if (target->kind == EXPRESSION_ATTRIBUTE) {
        value owner = evaluate(r, s, target->left);
        if (owner.kind != VALUE_NAMESPACE)
            jinja_expected(r, "a namespace to assign to", owner);
        jinja_dict_set(r, owner.dict, STRING(target->name), v);
    } else {
        sequence parts = jinja_items(r, v);
        const expression *part = target->items;
        size_t i = 0;
        for (; part && i < parts.count; part = part->next)
            assign(r, s, part, parts.items[i++]);
        if (part || i < parts.count)
            jinja_raise(r, "too %s values to unpack", part ? "few" : "many");
    }
}

static sequence loop_items(run *r, scope *s, const statement *f)
{
    value subject = evaluate(r, s, f->subject);
    /* A loop may leave a list early, so steps are counted for each iteration and not for the whole list. */
    sequence all = jinja_is_list(subject) ? subject.sequence : jinja_items(r, subject);
    if (!f->filter)
        return all;
    list_builder kept = {0};
    scope *own = open_scope(r, s);
    for (size_t i = 0; i < all.count; i++) {
        jinja_spend(r, 1);
        assign(r, own, f->target, all.items[i]);
        if (jinja_is_true(evaluate(r, own, f->filter)))
            jinja_push(r, &kept, all.items[i]);
    }
    close_scope(r, own);
    return (sequence){kept.items, kept.count};
}

static flow execute_for(run *r, scope *s, const statement *f)
{
    loop *state = jinja_allocate(r, 1, sizeof *state);
    state->over = loop_items(r, s, f);
    bool has_finished_iteration =
        false; /* Jinja runs `else` unless an iteration reached the end of the body */
    flow outcome = FLOW_ON;
    for (size_t i = 0; i < state->over.count && outcome != FLOW_BREAK; i++) {
        jinja_spend(r, 1);
        state->index = i;
        scope *own = open_scope(r, s);
        r->line = f->line;
        assign(r, own, f->target, state->over.items[i]);
        jinja_dict_set(r, &own->variables, TEXT("loop"), (value){.kind = VALUE_LOOP, .loop = state});
        outcome = execute(r, own, f->body);
        has_finished_iteration |= outcome == FLOW_ON;
        close_scope(r, own);
    }
    if (has_finished_iteration)
        return FLOW_ON;
    scope *own = open_scope(r, s);
    outcome = execute(r, own, f->otherwise);
    close_scope(r, own);
    return outcome;
}

static void define_macro(run *r, scope *s, const statement *definition)
{
    for (scope *outer = s; outer && !outer->is_captured; outer = outer->parent)
        outer->is_captured = true;
    assign(r, s, definition->target, (value){.kind = VALUE_MACRO, .definition = definition, .closure = s});
}

static flow execute_one(run *r, scope *s, const statement *step)
{
    r->line = step->line;
    switch (step->kind) {
    case STATEMENT_PRINT:
        jinja_print(r, evaluate(r, s, step->subject));
        break;
    case STATEMENT_IF:
        return execute(r, s, jinja_is_true(evaluate(r, s, step->subject)) ? step->body : step->otherwise);
    case STATEMENT_FOR:
        return execute_for(r, s, step);
    case STATEMENT_SET:
        assign(r, s, step->target, evaluate(r, s, step->subject));
        break;
    case STATEMENT_MACRO:
        define_macro(r, s, step);
        break;
    case STATEMENT_BREAK:
        return FLOW_BREAK;
    case STATEMENT_CONTINUE:
        return FLOW_CONTINUE;
    }
    return FLOW_ON;
}

static flow execute(run *r, scope *s, const statement *body)
{
    flow result = FLOW_ON;
    jinja_enter(r);
    for (const statement *step = body; step && result == FLOW_ON; step = step->next)
        result = execute_one(r, s, step);
    jinja_leave(r);
    return result;
}

void jinja_execute(run *r, const statement *body, const dict *variables)
{
    scope *top = open_scope(r, NULL);
    top->variables = *variables;
    execute(r, top, body);
}
