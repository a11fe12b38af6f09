/* Grammars that an output must follow, and the tokens that they allow next.
 *
 * Any thread may use a compiler or a grammar, and one thread at a time a matcher. A grammar never allows
 * a special token, nor one of the tags around reasoning and tool calls outside its proper place. */
#pragma once

#include "base/json.h"
#include "text/tokenizer.h"

typedef struct grammar_compiler grammar_compiler;
typedef struct grammar grammar;
typedef struct grammar_matcher grammar_matcher;

/* Costs nothing: the first compilation indexes the vocabulary. Borrows the tokenizer. */
grammar_compiler *grammar_compiler_create(const tokenizer *t);
/* Its grammars stay valid. Accepts null. */
void grammar_compiler_free(grammar_compiler *c);

/* ---- Compiling ----
 *
 * Each of these returns a reference for the caller to release, or null with a message for the client.
 * Recent grammars are remembered. Others may take seconds, in which they hold up no other call; so call
 * them on a thread that nothing else waits for. */

/* Refuses, by name, any keyword that would not be enforced. */
grammar *grammar_of_schema(grammar_compiler *c, const json_object *schema, error *err);
grammar *grammar_of_any_object(grammar_compiler *c, error *err);
/* The whole output matches the pattern. */
grammar *grammar_of_regex(grammar_compiler *c, span pattern, error *err);
/* `choices` is an array of strings. */
grammar *grammar_of_choices(grammar_compiler *c, const json_object *choices, error *err);

typedef struct {
    span name;
    const json_object *parameters; /* the schema of its arguments, or null if it takes none */
} grammar_tool;

/* One call, or with is_parallel one or more, in GLM's format and with nothing around them.
 * For a named tool_choice, list that tool alone. */
grammar *grammar_of_tool_calls(grammar_compiler *c, const grammar_tool *tools, size_t n_tools,
                               bool is_parallel, error *err);

/* Accepts null. */
void grammar_release(grammar *g);

/* ---- Matching ---- */

/* Starts at the output's first token, and keeps a reference to the grammar. `end_ids`, which are copied,
 * are allowed only once the output is complete; after one of them, nothing else is. `vocab_size` is the
 * width of the model's logits. */
grammar_matcher *grammar_matcher_create(grammar *g, int32_t vocab_size, const int32_t *end_ids,
                                        size_t n_end_ids);
/* Accepts null. */
void grammar_matcher_free(grammar_matcher *m);

/* Writes CEIL_DIV(vocab_size, 32) words, in which bit id % 32 of word id / 32 allows token `id`.
 * Fails, allowing only the end tokens, if the output cannot go on; its request should end in that error. */
bool grammar_matcher_fill_mask(grammar_matcher *m, uint32_t *mask, error *err);
/* Returns false, changing nothing, if the token is not allowed. */
bool grammar_matcher_accept(grammar_matcher *m, int32_t id);
/* Takes back the latest of the accepted tokens. */
void grammar_matcher_roll_back(grammar_matcher *m, int32_t n_tokens);
