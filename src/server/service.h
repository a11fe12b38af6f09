/* The model, the chat template and the options that all requests are served with. They are constant while the
 * server runs, so every thread may read them. */
#pragma once

#include "chat/template.h"
#include "glim.h"
#include "server/endpoint.h"
#include "server/metrics.h"
#include "server/options.h"
#include "text/grammar.h"

#include <stdint.h>

typedef struct {
    glim_engine *engine;
    server_options options; /* with at least one name */
    int64_t started;        /* in seconds of Unix time */
    /* Each port has a copy of the service in which these two are its own (ports.h). */
    endpoint endpoint;
    metrics *metrics;

    /* OpenAI's system_fingerprint. It names what may change the answer to a seeded request: the version, the
     * commit and the parallel layout. */
    char fingerprint[96];

    /* Null or zeroed if no tokenizer was loaded. */
    const chat_template *template;
    reply_format format;
    grammar_compiler *grammars;
} service;

/* The service borrows the arguments, and must not move. Close it even if this fails. */
bool service_open(service *s, glim_engine *engine, const chat_template *template,
                  const server_options *options, error *err);
void service_close(service *s);

/* The model name that replies carry. */
span service_name(const service *s);
/* Fails unless a request may call the model by this name. */
bool service_check_name(const service *s, span name, error *err);
