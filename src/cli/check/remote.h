/* A client of any server that speaks OpenAI's API. */
#pragma once

#include "cli/options.h"

typedef struct {
    const check_options *options;
    const char *api_key;
    buffer url, model;
    int32_t context, selection_limit; /* in tokens, as /v1/models gives them; 0 if it does not */
} remote;

/* The model's reply to one question. Everything borrows from `reply`. */
typedef struct {
    json_object *reply;
    span text; /* without reasoning */
    bool is_cut_short;
    int32_t n_prompt_tokens, n_output_tokens; /* 0 if the server does not say */
    const json_object *tokens;                /* the array of tokens and log-probabilities, or null */
} probe_answer;

/* Asks for the server's models. Close it even on failure. */
bool remote_open(remote *r, const check_target *target, const check_options *options, error *err);
void remote_close(remote *r);

/* Sends one chat request at temperature 0. Free the answer even on failure. */
bool remote_ask(const remote *r, const char *question, int32_t max_tokens, probe_answer *a, error *err);
void probe_answer_free(probe_answer *a);

/* Appends the start of a server's text in quotes, with control characters escaped. */
void check_append_quoted(buffer *out, span text);
