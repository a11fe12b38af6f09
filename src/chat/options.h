/* The operator's options for rendering conversations and parsing replies.
 * Zero is the default of every field, and the text is borrowed. */
#pragma once

typedef enum {
    CONTENT_FORMAT_AUTO,   /* parts if the template can render them, and otherwise a string */
    CONTENT_FORMAT_STRING, /* text parts are joined by newlines */
    CONTENT_FORMAT_OPENAI, /* parts reach the template as they are */
} content_format;

typedef struct {
    const char *template; /* a file's path, or Jinja itself, in place of the checkpoint's */
    const char
        *template_kwargs; /* a JSON object: variables that the template gets unless a request sets them */
    content_format content_format;
    /* vLLM's names, or "none". Unknown ones are refused by name. By default, the model's own. */
    const char *reasoning_parser, *tool_call_parser;
} chat_options;
