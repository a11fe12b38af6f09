/* What an operator may say about the server. Zero is the default of every field, and the text is borrowed. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    const char **words;
    size_t count;
} word_list;

typedef struct {
    const char *model_id;      /* the folder or Hub id as it was typed; requests may always name it */
    word_list names;           /* replies carry the first; by default, model_id */
    word_list api_keys;        /* any one of them opens the routes that use the model */
    word_list allowed_origins; /* of web pages that may call the server; by default, or with "*", all */
    word_list media_domains;   /* the only hosts that images may be fetched from */
    bool limits_images;
    int max_images;           /* in one request, if limits_images */
    int32_t max_queued;       /* sequences that may wait; by default, any number */
    int32_t max_connections;  /* with a request under way; by default, as many as descriptors allow */
    double max_request_gib;   /* of all requests under way or arriving; by default, any amount */
    int32_t shutdown_timeout; /* seconds that requests get to finish after SIGTERM */
    int32_t step_timeout;     /* seconds; see watchdog_for() */
    bool disable_access_log;
    bool enable_prompt_tokens_details; /* OpenAI's usage then tells of cached tokens */
    bool enable_tokenizer_info_endpoint;
} server_options;
