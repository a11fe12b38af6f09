/* Reads the content of messages. One reader serves every dialect, because gateways such as LiteLLM pass one
 * dialect's parts on in another's messages.
 *
 * Only a malformed part is an error. A well-formed one that the model cannot use becomes a short placeholder.
 */
#pragma once

#include "server/api/chat_request.h"

/* These begin a message. `role` must outlive the request. */
void chat_begin_message(chat_request *chat, const char *role);
void chat_begin_tool_result(chat_request *chat, span call_id);
/* Begins an assistant message, unless the last message is one. */
void chat_continue_assistant(chat_request *chat);

/* Adds to the current message the content in a field: a string, an array of parts, or one part. */
bool chat_read_content(chat_request *chat, const json_object *holder, const char *key, error *err);

/* Adds a tool call to the assistant's message. `arguments` may be any JSON value, and is borrowed. */
void chat_add_call(chat_request *chat, span id, span name, json_object *arguments);
/* The same for a custom (freeform) tool, whose input is one string. */
void chat_add_custom_call(chat_request *chat, span id, span name, span input);

/* Adds text that tells the model that it cannot read something. `what` is a noun, such as "file". */
void chat_add_placeholder(chat_request *chat, substitution_kind kind, const char *what);
/* Adds a structured value as JSON text, without its encrypted and binary fields. */
void chat_add_readable_json(chat_request *chat, const json_object *value);
