/* Reads a request's tools and tool_choice, in any dialect.
 *
 * The model knows only functions. A custom (freeform) tool is shown to it as a function with one string
 * argument, and a tool in a namespace under a joined name. What the reply needs in order to undo this is kept
 * in the generation request's `tool_info`. A tool that the server would have to run is skipped. */
#pragma once

#include "server/api/builtin_tools.h"
#include "server/api/chat_request.h"
#include "text/grammar.h"

/* ---- Reading a request ---- */

/* These read one entry of `tools`. They differ only in that Anthropic calls an ordinary function "custom". */
item_reader chat_read_openai_tool, chat_read_anthropic_tool;

/* Reads the tools in a field of `holder` that a tool search has found, and adds to the current message a
 * reference to each. They stay out of the list at the start of the prompt, so its cached prefix stays valid.
 */
bool chat_read_found_tools(chat_request *chat, const json_object *holder, const char *key, error *err);
/* Reads a tool that is added in the middle of a conversation, which replaces any of the same name. */
item_reader chat_read_added_tool;
/* Reads Anthropic's tool_addition or tool_removal block. */
item_reader chat_read_tool_change;
/* Reads the `tools` of a configuration_update item in Responses. */
item_reader chat_read_tool_update;

/* Reads OpenAI's `tool_choice` and `parallel_tool_calls`. */
bool chat_read_openai_tool_choice(chat_request *chat, fields f);
/* Reads Anthropic's `tool_choice` object. */
item_reader chat_read_anthropic_tool_choice;

/* Call it after the tools and the history have been read. Fails if tool_choice forces a skipped tool. */
bool chat_finish_tools(chat_request *chat, fields f);

/* Appends the name by which the model knows a tool. `space` is its namespace, and may be empty. */
void tool_append_full_name(buffer *out, span space, span name);

/* ---- Writing a reply ---- */

/* The tool that a call names, as the client declared it. */
typedef struct {
    span name, space; /* the namespace may be empty */
    bool is_custom;
    const builtin_tool *builtin; /* or null */
} declared_tool;

declared_tool tool_of_call(const generation_request *gen, const reply_block *call);

/* Appends, as a JSON string, the input of a closed call of a custom tool. A truncated input is left out,
 * because a client could not tell it from a whole one. */
void tool_write_custom_input(buffer *out, const reply_block *call);
