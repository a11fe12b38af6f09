/* A text becomes its DFA, with one right-recursive rule for each state. XGrammar then has a single state to
 * track, and a token can leave the rules only where the text ends, so nearly all of each mask is known ahead
 * of time. To limit the length, a state is paired with the number of characters so far. */
#include "text/grammar/text_rules.h"

#include "text/grammar/regex/dfa.h"

#include <string.h>

enum { MAX_COUNTING_STATES = 2048, MAX_JOINED_EDGES = 64, MAX_DETOUR = 3 };

void grammar_builder_init(grammar_builder *b)
{
    *b = (grammar_builder){.rules.workspace = &b->workspace};
    regex_pool_init(&b->regexes, &b->workspace);
}

void grammar_builder_free(grammar_builder *b)
{
    workspace_free(&b->workspace);
}

void grammar_builder_charge(grammar_builder *b, const char *keyword, int64_t work_before)
{
    int32_t i = 0;
    while (i < b->costs.count && strcmp(b->costs.items[i].keyword, keyword) != 0)
        i++;
    if (i == b->costs.count)
        LIST_APPEND(&b->workspace, b->costs, {keyword, 0});
    b->costs.items[i].work += b->workspace.work_done - work_before;
}

const char *grammar_builder_costliest_keyword(const grammar_builder *b)
{
    keyword_cost costliest = {0};
    for (int32_t i = 0; i < b->costs.count; i++)
        if (b->costs.items[i].work > costliest.work)
            costliest = b->costs.items[i];
    return costliest.keyword;
}

/* ---- Characters ---- */

/* The ways to write one character of a set, in EBNF. */
typedef struct {
    const char *items[2];
    int32_t count;
} spellings;

/* In JSON, a character has one spelling: itself or a short escape. A rare control character, which needs
 * \u00XX, is offered only if the set holds nothing else. */
static spellings spell(grammar_builder *b, char_set set, text_style style)
{
    static const char_range needing_escapes[] = {{0, 0x1F}, {'"', '"'}, {'\\', '\\'}};
    static const char escaped[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
    workspace *w = &b->workspace;
    ebnf *g = &b->rules;
    if (style.form != TEXT_JSON_STRING)
        return (spellings){{ebnf_class(g, set)}, 1};

    spellings found = {0};
    char_set unescaped = char_set_complement(w, char_set_of(w, needing_escapes, COUNT_OF(needing_escapes)));
    unescaped = char_set_intersection(w, set, unescaped);
    if (unescaped.count > 0)
        found.items[found.count++] = ebnf_class(g, unescaped);
    char_range escapes[sizeof letters];
    size_t n_escapes = 0;
    for (size_t i = 0; i < strlen(escaped); i++)
        if (char_set_has(set, escaped[i]))
            escapes[n_escapes++] = (char_range){letters[i], letters[i]};
    if (n_escapes > 0)
        found.items[found.count++] =
            ebnf_format(g, "\"\\\\\" %s", ebnf_class(g, char_set_of(w, escapes, n_escapes)));
    if (found.count == 0)
        found.items[found.count++] = ebnf_format(g, "\"\\\\u%04x\"", (unsigned)set.items[0].first);
    return found;
}

static const char *ending_of(grammar_builder *b, text_style style)
{
    if (style.form == TEXT_UNTIL_TOKEN)
        return ebnf_format(&b->rules, "Token(%d)", style.end_token);
    return style.form == TEXT_JSON_STRING ? "\"\\\"\"" : "\"\"";
}

static rule_id new_rule(grammar_builder *b)
{
    return ebnf_new_rule(&b->rules, RULE_ORDINARY);
}

/* XGrammar counts repetitions cheaply only if it can see what ends them. */
static bool can_count(text_style style)
{
    return style.form != TEXT_BARE;
}

/* Adds the alternative in which so many characters of the set end the text. */
static void add_counted_run(grammar_builder *b, rule_id rule, char_set set, count_range count,
                            text_style style)
{
    ebnf *g = &b->rules;
    if (count.min > count.max)
        return;
    if (count.max == 0) {
        ebnf_add(g, rule, "%s", ending_of(b, style));
        return;
    }
    int32_t key[] = {regex_set(&b->regexes, set)->id, (int32_t)style.form};
    memo_value *character = memo_slot(&b->workspace, &b->character_rules, key, sizeof key);
    if (character->number == 0) {
        character->number = ebnf_new_rule(g, RULE_CHARACTER);
        spellings ways = spell(b, set, style);
        for (int32_t i = 0; i < ways.count; i++)
            ebnf_add(g, character->number, "%s", ways.items[i]);
    }
    ebnf_add(g, rule, "@%d%s %s", character->number, ebnf_count(g, count.min, count.max),
             ending_of(b, style));
}

/* ---- Automata ---- */

/* A state of the DFA, and the number of characters before it. */
typedef struct {
    int32_t state, length;
} position;

typedef struct {
    grammar_builder *builder;
    dfa automaton;
    count_range length;
    text_style style;
    spellings **spelled; /* [state][edge] */
    int32_t *n_sources;  /* [state]: how many edges lead to it */
    memo rules;          /* by position */
    memo steps;          /* by state: see add_run_with_detours() */
    LIST_OF(position) positions;
} dfa_writer;

static const dfa_edge *loop_of(const dfa_writer *d, int32_t state)
{
    const dfa_state *from = &d->automaton.items[state];
    for (int32_t i = 0; i < from->edges.count; i++)
        if (from->edges.items[i].target == state)
            return &from->edges.items[i];
    return NULL;
}

/* Without a maximum, characters are counted only up to the minimum. */
static position advance(const dfa_writer *d, position from, const dfa_edge *edge)
{
    bool is_counting = d->length.max != UNBOUNDED || from.length < d->length.min;
    return (position){edge->target, from.length + is_counting};
}

static bool can_finish(const dfa_writer *d, position at)
{
    return (int64_t)at.length + d->automaton.items[at.state].distance <= d->length.max;
}

static rule_id rule_at(dfa_writer *d, position at)
{
    memo_value *slot = memo_slot(&d->builder->workspace, &d->rules, &at, sizeof at);
    if (slot->number == 0) {
        slot->number = new_rule(d->builder);
        LIST_APPEND(&d->builder->workspace, d->positions, at);
    }
    return slot->number;
}

/* Returns the EBNF that continues from a position. A run of states without a choice becomes one sequence. */
static const char *continuation(dfa_writer *d, position at)
{
    ebnf *g = &d->builder->rules;
    const char *text = "";
    for (int32_t i = 0; i < MAX_JOINED_EDGES; i++) {
        const dfa_state *state = &d->automaton.items[at.state];
        if (state->accepts || state->edges.count != 1 || d->n_sources[at.state] != 1 ||
            d->spelled[at.state][0].count != 1)
            break;
        text = ebnf_format(g, "%s%s ", text, d->spelled[at.state][0].items[0]);
        at = advance(d, at, &state->edges.items[0]);
    }
    return ebnf_format(g, "%s@%d", text, rule_at(d, at));
}

/* Returns the EBNF for a short path without choices that leaves a state by an edge and comes back to it, such
 * as %20 in a URL. Null if the edge begins no such path. */
static const char *detour(dfa_writer *d, int32_t home, int32_t edge)
{
    const char *text = "";
    for (int32_t state = home, i = 0; i < MAX_DETOUR && d->spelled[state][edge].count == 1; i++, edge = 0) {
        text = ebnf_format(&d->builder->rules, "%s%s ", text, d->spelled[state][edge].items[0]);
        state = d->automaton.items[state].edges.items[edge].target;
        if (state == home)
            return i > 0 ? text : NULL;
        if (d->automaton.items[state].edges.count != 1)
            break;
    }
    return NULL;
}

/* Adds the alternative in which a run of the state's loop and its detours ends the text. XGrammar counts a
 * detour as one character, so every character is charged as the longest detour. */
static void add_run_with_detours(dfa_writer *d, rule_id rule, int32_t home, count_range left)
{
    ebnf *g = &d->builder->rules;
    const dfa_state *state = &d->automaton.items[home];
    memo_value *step = memo_slot(&d->builder->workspace, &d->steps, &home, sizeof home);
    if (step->number == 0) {
        step->number = ebnf_new_rule(g, RULE_CHARACTER);
        for (int32_t i = 0; i < state->edges.count; i++) {
            const char *path = detour(d, home, i);
            if (path)
                ebnf_add(g, step->number, "%s", path);
        }
        spellings loop = d->spelled[home][loop_of(d, home) - state->edges.items];
        for (int32_t i = 0; i < loop.count && ebnf_can_match(g, step->number); i++)
            ebnf_add(g, step->number, "%s", loop.items[i]);
    }
    int32_t max = left.max == UNBOUNDED ? UNBOUNDED : left.max / MAX_DETOUR;
    if (max > left.min)
        ebnf_add(g, rule, "@%d%s %s", step->number, ebnf_count(g, left.min, max),
                 ending_of(d->builder, d->style));
}

static void write_position(dfa_writer *d, position at)
{
    grammar_builder *b = d->builder;
    const dfa_state *state = &d->automaton.items[at.state];
    rule_id rule = rule_at(d, at);
    count_range left = {
        .min = MAX(d->length.min - at.length, 0),
        .max = d->length.max == UNBOUNDED ? UNBOUNDED : d->length.max - at.length,
    };
    /* A counted run is exact if the loop is all that the state has. Past the limit on rules it is used even
     * if not, and then the rest of a long text can only repeat that loop or head for the end. */
    bool is_counting = left.min > 0 || left.max != UNBOUNDED;
    bool is_over_limit = is_counting && d->positions.count > MAX_COUNTING_STATES;
    const dfa_edge *loop = state->accepts && is_counting && can_count(d->style) ? loop_of(d, at.state) : NULL;
    if (loop && (state->edges.count == 1 || is_over_limit)) {
        add_counted_run(b, rule, loop->set, left, d->style);
        add_run_with_detours(d, rule, at.state, left);
        return;
    }
    if (state->accepts && left.min == 0)
        ebnf_add(&b->rules, rule, "%s", ending_of(b, d->style));
    for (int32_t i = 0; i < state->edges.count; i++) {
        position next = advance(d, at, &state->edges.items[i]);
        if (!can_finish(d, next) ||
            (is_over_limit && d->automaton.items[next.state].distance >= state->distance))
            continue;
        const char *rest = continuation(d, next);
        for (int32_t j = 0; j < d->spelled[at.state][i].count; j++)
            ebnf_add(&b->rules, rule, "%s %s", d->spelled[at.state][i].items[j], rest);
    }
}

static rule_id write_dfa(grammar_builder *b, dfa automaton, count_range length, text_style style)
{
    workspace *w = &b->workspace;
    dfa_writer d = {
        .builder = b,
        .automaton = automaton,
        .length = length,
        .style = style,
        .spelled = workspace_alloc(w, (size_t)automaton.count, sizeof *d.spelled),
        .n_sources = workspace_alloc(w, (size_t)automaton.count, sizeof *d.n_sources),
    };
    if (automaton.count == 0 || !can_finish(&d, (position){0}))
        return new_rule(b);
    if (length.min <= automaton.items[0].distance)
        d.length.min = 0;
    d.n_sources[0] = 1;
    for (int32_t i = 0; i < automaton.count; i++) {
        const dfa_state *state = &automaton.items[i];
        d.spelled[i] = workspace_alloc(w, (size_t)state->edges.count, sizeof *d.spelled[i]);
        for (int32_t j = 0; j < state->edges.count; j++) {
            d.spelled[i][j] = spell(b, state->edges.items[j].set, style);
            d.n_sources[state->edges.items[j].target]++;
        }
    }
    rule_id start = rule_at(&d, (position){0});
    for (int32_t i = 0; i < d.positions.count && !workspace_is_spent(w); i++)
        write_position(&d, d.positions.items[i]);
    /* If the limit cut off every text, the minimum was too long to count. */
    return ebnf_can_match(&b->rules, start) || d.positions.count <= MAX_COUNTING_STATES ? start : 0;
}

/* ---- Expressions whose automaton is too large ---- */

/* Writes a plain expression with EBNF's own operators, which is compact but slower to match. */
static void write_expression(grammar_builder *b, const regex *r, text_style style, buffer *out)
{
    for (; r->kind == REGEX_CONCAT && workspace_spend(&b->workspace, 1); r = r->parts.items[1])
        write_expression(b, r->parts.items[0], style, out);
    buffer_append_byte(out, '(');
    spellings ways = r->kind == REGEX_SET ? spell(b, r->set, style) : (spellings){0};
    for (int32_t i = 0; i < ways.count; i++)
        buffer_printf(out, "%s%s", i > 0 ? " | " : "", ways.items[i]);
    for (int32_t i = 0; i < r->parts.count && workspace_spend(&b->workspace, 1); i++) {
        buffer_append_text(out, i > 0 ? "| " : "");
        write_expression(b, r->parts.items[i], style, out);
    }
    buffer_printf(out, ")%s ", r->kind == REGEX_REPEAT ? ebnf_count(&b->rules, r->min, r->max) : "");
}

static rule_id expression_rule(grammar_builder *b, const regex *r, text_style style)
{
    buffer text = {0};
    write_expression(b, r, style, &text);
    rule_id rule = new_rule(b);
    ebnf_add(&b->rules, rule, "%s%s", text.data, ending_of(b, style));
    buffer_free(&text);
    return rule;
}

/* ---- Choosing a form ---- */

static rule_id build_text_rule(grammar_builder *b, const regex *r, count_range length, text_style style)
{
    if (r->kind == REGEX_REPEAT && r->parts.items[0]->kind == REGEX_SET && can_count(style)) {
        count_range count = {MAX(r->min, length.min), MIN(r->max, length.max)};
        if (count.min > 1 || count.max != UNBOUNDED) {
            rule_id rule = new_rule(b);
            add_counted_run(b, rule, r->parts.items[0]->set, count, style);
            return rule;
        }
    }
    dfa automaton;
    if (dfa_build(&b->regexes, r, &automaton))
        return write_dfa(b, automaton, length, style);
    return r->is_plain && length.min == 0 && length.max == UNBOUNDED ? expression_rule(b, r, style) : 0;
}

rule_id text_rule(grammar_builder *b, const regex *r, count_range length, text_style style)
{
    if (length.min > length.max || r == b->regexes.nothing)
        return new_rule(b);
    int32_t key[] = {r->id, length.min, length.max, (int32_t)style.form, style.end_token};
    memo_value *slot = memo_slot(&b->workspace, &b->text_rules, key, sizeof key);
    if (slot->number == 0) {
        rule_id rule = build_text_rule(b, r, length, style);
        slot->number = rule ? rule : -1;
    }
    return MAX(slot->number, 0);
}
