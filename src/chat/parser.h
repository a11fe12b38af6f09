/* Parses the model's output, token by token, into a reply. GLM's format is:
 *
 *     output = [reasoning "</think>"] { text | call }
 *     call   = "<tool_call>" name { "<arg_key>" key "</arg_key>" "<arg_value>" value "</arg_value>" }
 *              "</tool_call>"
 *
 * Tags are recognised by their token ids, so ordinary tokens that spell one stay text.
 *
 * Real output departs from this format. The model sometimes omits a tag or writes the wrong one, and a value
 * or the reasoning may quote a tag. The parser repairs such output where the tool's schema and the rest of
 * the output leave one reading. Otherwise it marks the call as truncated, and passes the remaining markup on
 * as text.
 *
 * Well-formed output is passed on as it arrives. At an ambiguous tag the parser waits for more, at worst
 * until the output ends. The reply is therefore the same however the output is split into events. */
#pragma once

#include "chat/arguments.h"
#include "chat/parser/markup.h"
#include "chat/reply.h"

typedef enum {
    REASONING_CLOSED,    /* the model has finished reasoning, or never reasons */
    REASONING_OPEN,      /* the output begins with reasoning */
    REASONING_UNDECIDED, /* the model may begin with <think> */
} reasoning_state;

/* The state in which a prompt leaves the model. It is read from the prompt, and not from the request's
 * options, because a template is free to ignore those. */
reasoning_state reasoning_state_after_prompt(const reply_format *format, const tokenizer *t,
                                             const token_list *prompt);

/* It must outlive its parsers, which only read it. */
typedef struct {
    reply_format format;
    const tokenizer *tokenizer;
    bool starts_in_reasoning;
    json_object *tools; /* a conversation's; null if calls are not to be parsed */
    bool ends_after_first_call;
} reply_parser_config;

typedef enum {
    IN_REASONING,
    IN_TEXT,
    IN_CALL, /* after the name or a value */
    IN_VALUE,
    IN_FAILED_CALL,  /* everything that follows is text */
    AFTER_ONLY_CALL, /* everything that follows is dropped */
} parser_state;

/* The call that is being parsed. */
typedef struct {
    const json_object *parameters; /* the tool's schema, or null */
    json_object *values;           /* the JSON text of each finished argument, by its key */

    /* Of the current argument. */
    buffer key;
    argument_types types;
    size_t json_start; /* of the value, in the call's block */
    bool is_repeated;  /* the call has this key already */
    bool is_streamed;  /* the value is a string whose beginning has been written to the block */
    bool has_quoted_tag;
    size_t n_open_quotes; /* quoted <arg_value> tags that no quoted </arg_value> has closed */
} call_state;

typedef struct {
    reply reply; /* the result so far; the other fields are private */
    const reply_parser_config *config;

    /* Tokens whose text the engine is still holding back, and text that does not yet complete a token. */
    token_list waiting_ids, waiting_lengths;
    buffer waiting_text;
    size_t n_tokens;   /* that have been passed on to `markup` */
    int32_t silent_id; /* the last of those if it had no text, as a stop token has none; otherwise -1 */

    /* The client made </tool_call> a stop token or string, and it may have matched inside a value. */
    bool stopped_at_call_end;

    markup markup;
    size_t next_tag, n_parsed_bytes; /* how far `markup` has been parsed */
    parser_state state;
    buffer held; /* text whose meaning depends on what follows: white space, a tool's name, or a value */
    size_t reasoning_start;  /* as a number of tokens */
    size_t think_end_search; /* no tag before this one ends the reasoning */
    call_state call;
} reply_parser;

reply_parser reply_parser_new(const reply_parser_config *config);
/* Frees the reply too. Accepts a zeroed parser. */
void reply_parser_free(reply_parser *p);

/* Give it the engine's tokens, each with the length of the text that it added, and then the engine's text.
 * The text may lag behind the tokens, and a stop string makes it end before the last of them. */
void reply_parser_add_token(reply_parser *p, int32_t id, int32_t text_length);
void reply_parser_add_text(reply_parser *p, span text);
/* With `ends_after_first_call`, whether that call has ended, so that no further output can change the reply.
 * It takes a few tokens after </tool_call> to show that the tag was not quoted. */
bool reply_parser_is_done(const reply_parser *p);
/* Closes the reply. `is_truncated` says that the model did not choose to stop: it reached a limit or a stop
 * string. */
void reply_parser_finish(reply_parser *p, bool is_truncated);
