/* A conversation in the one form that every API dialect builds and every chat template reads. It is OpenAI's
 * chat format, normalised as vLLM does it. Text is copied; JSON that is passed in may be shared. */
#pragma once

#include "base/json.h"

typedef enum {
    CONVERSATION_ADD_GENERATION_PROMPT,  /* the prompt opens a new assistant turn */
    CONVERSATION_NO_GENERATION_PROMPT,   /* the prompt ends after the last message */
    CONVERSATION_CONTINUE_FINAL_MESSAGE, /* the prompt ends inside the last message */
} conversation_end;

typedef struct {
    json_object *messages;        /* array */
    json_object *tools;           /* array */
    json_object *template_kwargs; /* object: the template's variables that the request sets */
    conversation_end end;
    size_t n_images;
    char image_mark[40]; /* text that no client could guess; empty until there is an image */
} conversation;

/* An empty conversation that adds a generation prompt. */
conversation conversation_new(void);
void conversation_free(conversation *c);

/* ---- Messages ---- */

/* Whether the role is system, developer, user or assistant. */
bool conversation_is_valid_role(span role);
/* Begins an empty message in one of those roles. */
void conversation_begin(conversation *c, const char *role);
/* Begins the message that holds a tool's result. An id with null data is left out, here and below. */
void conversation_begin_tool_result(conversation *c, span call_id);
/* Whether there is a last message, and it has this role. */
bool conversation_ends_with(const conversation *c, const char *role);
/* Whether there is no last message, or its content is still empty. */
bool conversation_last_message_is_empty(const conversation *c);
void conversation_remove_last_message(conversation *c);

/* The functions below change the last message. */
void conversation_set_name(conversation *c, span name);
/* Replaces the content by a string. */
void conversation_set_text(conversation *c, span text);
void conversation_add_text_part(conversation *c, span text);
/* Images are numbered as they are added. A template may reorder them, so each is preceded by a text part
 * made of image_mark, its number and a full stop. `secret` has at most 32 characters. */
void conversation_add_image(conversation *c, const char *secret);
/* An image part without pixels, for a template that tells the model that it cannot see images. */
void conversation_add_unseen_image(conversation *c);
/* In a tool's result, this makes GLM's templates print the definition of a deferred tool. */
void conversation_add_tool_reference(conversation *c, span tool_name);
void conversation_add_reasoning(conversation *c, span text);
bool conversation_has_reasoning(const conversation *c);
/* Takes over the reference to `arguments`, which is an object. */
void conversation_add_call(conversation *c, span id, span name, json_object *arguments);

/* ---- Tools ---- */

/* `description` and `parameters` may be null. GLM's templates list a deferred tool only where a result refers
 * to it. */
void conversation_add_tool(conversation *c, span name, span description, json_object *parameters,
                           bool is_deferred);
/* These do nothing if there is no such tool. */
void conversation_remove_tool(conversation *c, span name);
void conversation_defer_tool(conversation *c, span name);
void conversation_load_deferred_tool(conversation *c, span name);

void conversation_defer_all_tools(conversation *c, bool is_deferred);

/* The object with the name, description and parameters of one of a conversation's tools, or null. */
json_object *conversation_find_tool(const json_object *tools, span name);

/* ---- The template's variables ---- */

/* Takes the fields of a request's chat_template_kwargs. Fails on a name that would replace one of the
 * template's own inputs. */
bool conversation_set_template_kwargs(conversation *c, json_object *kwargs, error *err);
/* Sets a boolean variable, unless it has been set already. */
void conversation_default_flag(conversation *c, const char *name, bool value);
/* Sets reasoning_effort. It also defaults enable_thinking to whether the effort is above "none". */
void conversation_set_effort(conversation *c, span effort);

/* ---- Before rendering ---- */

/* Puts the messages in the shape that templates expect. Calling it again changes nothing. With `joins_parts`,
 * all content that is only text becomes a string. */
void conversation_normalize(conversation *c, bool joins_parts);

/* Appends a mark to the last message's text, so that the end of that text can be found in the prompt. Returns
 * false if the message does not end in text. */
bool conversation_mark_end(conversation *c, const char *mark);
