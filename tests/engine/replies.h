/* Sends requests to an engine and gathers their events, for tests on the tiny models. */
#pragma once

#include "base/json.h"
#include "engine/engine.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#undef fail

enum { MAX_REPLY_TOKENS = 256 };

typedef struct reply {
    glim_request request;
    /* If set, runs on the engine's thread after each event is recorded. It must not assert. */
    void (*after_event)(struct reply *r);
    void *user;

    glim_engine *engine;
    glim_request_id id;
    glim_token tokens[MAX_REPLY_TOKENS];
    int32_t n_tokens;
    glim_token *prompt_scores;
    size_t n_prompt_scores;
    buffer text, error;
    glim_finish finish;
    int32_t n_cached;
    token_list prompt;
} reply;

/* A case of a tiny model's expected.json, which transformers made. */
typedef struct {
    token_list prompt, output;
    json_object *all, *fields;
} reference;

reference reference_read(const char *model, const char *name);
void reference_free(reference *r);

/* In float32, with short limits and no host tier wherever `options` sets none. */
glim_engine *open_tiny(device *dev, glim_options options);

/* A greedy request that has not been sent. */
reply reply_to_ids(glim_engine *engine, const token_list *prompt, int32_t max_tokens);
reply reply_to_text(glim_engine *engine, const char *prompt, int32_t max_tokens);
void reply_release(reply *r);

/* The callback of a request whose `user` is a reply. An event that breaks the promises of glim.h ends the
 * process. */
void reply_record(void *user, const glim_event *event);
/* Submits them all between two steps, in order, and waits for their final events. */
void run_together(reply *replies, size_t count);

void assert_same_tokens(const reply *a, const reply *b);
void assert_nothing_is_held(glim_engine *engine);
