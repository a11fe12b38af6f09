/* What the server offers. It is constant while the server runs, so every thread may read it. */
#pragma once

#include "chat/template.h"
#include "glim.h"
#include "server/metrics.h"
#include "server/options.h"
#include "text/grammar.h"

#include <stdint.h>

typedef struct {
    glim_engine *engine;
    server_options options; /* with at least one name */
    int64_t started;        /* in seconds of Unix time */
    metrics *metrics;
    /* What may change the answer to a seeded request: the version, the commit and the parallel layout. */
    char fingerprint[96];

    /* Null or zeroed if no tokenizer was loaded. */
    const chat_template *template;
    reply_format format;
    grammar_compiler *grammars;
} service;

/* Borrows its arguments, and must not move. Close it even if this fails. */
bool service_open(service *s, glim_engine *engine, const chat_template *template,
                  const server_options *options, error *err);
void service_close(service *s);

/* The one that replies carry. */
span service_name(const service *s);
