/* The engine and the chat template of the checkpoint that the command line names, by folder or Hub id. */
#pragma once

#include "chat/template.h"
#include "cli/options.h"
#include "weights/hub.h"

typedef struct {
    glim_engine *engine;
    chat_template *template; /* null with skip_tokenizer */
    rank_site site;
} local_model;

/* Leaves nothing to close on failure. */
bool local_model_open(local_model *m, const settings *s, error *err);
void local_model_close(local_model *m);

/* The files, as far as a plan needs them. Release them in either case. */
bool local_model_find_headers(hub_copy *files, const settings *s, error *err);
