/* What the server offers. It is constant while the server runs, so every thread may read it. */
#pragma once

#include "chat/template.h"
#include "glim.h"

typedef struct {
    glim_engine *engine;
    const chat_template *template; /* null if no tokenizer was loaded */
    const char *root;              /* the model as the command line gave it, which also names it */
    const char *const *names;      /* replies carry the first */
    size_t n_names;
    bool logs_requests;
} service;
