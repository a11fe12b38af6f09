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

/* This is cheap, since the vocabulary is indexed by the first compilation. Borrows the tokenizer. */
grammar_compiler *grammar_compiler_create(const tokenizer *t);
/* Its grammars stay valid. Accepts null. */
void grammar_compiler_free(grammar_compiler *c);

/* ---- Compiling ---- */

/* What the output may be when it is not a tool call. */
typedef enum {
    ANSWER_TEXT,       /* anything, and it may also come before, between and after calls */
    ANSWER_NONE,       /* a tool must be called */
    ANSWER_SCHEMA,     /* JSON that matches the schema in `value` */
    ANSWER_ANY_OBJECT, /* any JSON object */
    ANSWER_REGEX,      /* a match of the whole regex in `value` */
    ANSWER_CHOICES,    /* one of the array of strings in `value` */
    ANSWER_GRAMMAR,    /* a sentence of the EBNF or Lark grammar in `value` */
} answer_kind;

/* The model sees a custom (freeform) tool as a function with this one string argument. */
#define CUSTOM_TOOL_ARGUMENT "input"

typedef struct {
    span name;
    const json_object *parameters; /* the schema of its arguments, or null if it takes none */
    /* The schema is enforced in full, or refused. Any other tool never causes a refusal: with ANSWER_NONE it
     * is held to as much of its schema as can be enforced, and otherwise it takes any arguments. */
    bool is_strict;
    /* A custom tool's grammar binds every call, if it can be enforced: see grammar_unenforced_format(). It is
     * either a pattern in `parameters`, or this Lark grammar for the argument CUSTOM_TOOL_ARGUMENT. */
    bool has_format;
    span lark;
} grammar_tool;

typedef struct {
    answer_kind answer;
    const json_object *value;
    const grammar_tool *tools; /* that may be called, in GLM's format */
    size_t n_tools;
    bool is_parallel; /* there may be more than one call */
    /* With tools: whether the reply's parser would take this text as a string when it is that argument. */
    bool (*reads_as_string)(const json_object *parameters, const char *key, span text);
} grammar_spec;

/* Returns a reference for the caller to release, or null with a message for the client, which names any
 * keyword that cannot be enforced. Recent grammars are remembered. Others may take seconds, in which they
 * hold up no other call, so call this on a thread that nothing else waits for. */
grammar *grammar_compile(grammar_compiler *c, const grammar_spec *spec, error *err);

/* Whether the output must be a tool call. */
bool grammar_requires_call(const grammar *g);
/* Why some custom tool is not held to its grammar, or null if all are. It does not quote the request. */
const char *grammar_unenforced_format(const grammar *g);
/* The host memory that it takes. */
size_t grammar_bytes(const grammar *g);
/* These accept null. */
grammar *grammar_retain(grammar *g);
void grammar_release(grammar *g);

/* ---- Matching ---- */

/* Starts at the output's first token, and keeps a reference to the grammar. `end_ids`, which are copied,
 * are allowed only once the output is complete; after one of them, nothing else is. `vocab_size` is the
 * width of the model's logits. */
grammar_matcher *grammar_matcher_create(grammar *g, int32_t vocab_size, const int32_t *end_ids,
                                        size_t n_end_ids);
/* Accepts null. */
void grammar_matcher_free(grammar_matcher *m);
/* The host memory that its state has taken so far. */
size_t grammar_matcher_bytes(const grammar_matcher *m);

/* Writes CEIL_DIV(vocab_size, 32) words, in which bit id % 32 of word id / 32 allows token `id`.
 * Fails, allowing only the end tokens, if the output cannot go on; its request should end in that error. */
bool grammar_matcher_fill_mask(grammar_matcher *m, uint32_t *mask, error *err);
/* Returns false, changing nothing, if the token is not allowed. */
bool grammar_matcher_accept(grammar_matcher *m, int32_t id);
/* Takes back the latest of the accepted tokens. */
void grammar_matcher_roll_back(grammar_matcher *m, int32_t n_tokens);
