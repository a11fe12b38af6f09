/* The engine and the chat template of the checkpoint that the command line names, by folder or Hub id. */
#pragma once

#include "chat/template.h"
#include "cli/options.h"

typedef struct {
    glim_engine *engine;
    chat_template *template; /* null with skip_tokenizer */
} local_model;

/* Leaves nothing to close on failure. */
bool local_model_open(local_model *m, const settings *s, error *err);
void local_model_close(local_model *m);
