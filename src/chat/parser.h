/* Reads the model's output, token by token, into a reply:
 *
 *     output = [thinking "</think>"] { text | call }
 *     call   = "<tool_call>" name { "<arg_key>" key "</arg_key>" "<arg_value>" value "</arg_value>" }
 *              "</tool_call>"
 *
 * A call ends the thinking too. Tags are known by their ids, so text that merely spells one stays text. The
 * reply is the same however the output is split. Markup that is no call of a listed tool becomes text. */
#pragma once

#include "chat/arguments.h"
#include "chat/reply.h"
#include "text/detokenizer.h"
#include "text/reply_format.h"

typedef enum {
    THOUGHT_NONE,      /* the model has finished thinking, or never thinks */
    THOUGHT_OPEN,      /* the output begins with reasoning */
    THOUGHT_UNDECIDED, /* the model may begin with <think> */
} thought_state;

/* Where a prompt leaves the model. Only the prompt can say, since templates ignore options as they like. */
thought_state thought_after(const reply_format *format, const tokenizer *t, const token_list *prompt);

/* It must outlive its parsers, which only read it. */
typedef struct {
    reply_format format;
    const tokenizer *tokenizer;
    bool skips_special_tokens; /* as the engine was told to */
    bool starts_in_reasoning;
    json_object *tools; /* a conversation's; null if no calls are to be read */
} parser_setup;

typedef enum { IN_REASONING, IN_TEXT, IN_NAME, IN_CALL, IN_KEY, IN_VALUE, IN_STRING } parser_state;

typedef struct {
    reply reply; /* the result so far; the rest is private */
    const parser_setup *setup;
    parser_state state;
    detokenizer decoder;
    token_list waiting_ids; /* whose text has not all arrived */
    buffer waiting_text, decoded;
    buffer held; /* white space, a name, a key or a value, until what follows decides its meaning */
    const json_object *parameters;
    argument_types types;
} reply_parser;

reply_parser parser_new(const parser_setup *setup);
/* Frees the reply too. Accepts a zeroed parser. */
void parser_free(reply_parser *p);

/* Give it the engine's tokens and the engine's text. The text may lag, and may stop short of the last tokens,
 * as a stop string makes it. */
void parser_add_token(reply_parser *p, int32_t id);
void parser_add_text(reply_parser *p, span text);
/* Closes the reply. `is_cut` says that the model did not choose to stop. */
void parser_finish(reply_parser *p, bool is_cut);
