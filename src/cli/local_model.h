/* The engine and the chat template of the checkpoint that the command line names, by folder or Hub id. */
#pragma once

#include "chat/template.h"
#include "cli/options.h"
#include "engine/worker/worker.h"
#include "weights/hub.h"

typedef struct {
    glim_engine *engine;
    chat_template *template; /* null with skip_tokenizer */
    rank_context site;
} local_model;

/* These run in the first rank of each host. */
typedef struct {
    bool (*on_joined)(void *user, deployment *where, error *err); /* before any weight is loaded */
    void (*before_exit)(void *user); /* on the hosts other than the first, once that has shut them down */
    void *user;
} host_hooks;

/* Returns only in the first host's first rank, and leaves nothing to close on failure. `hooks` may be null.
 */
bool local_model_open(local_model *m, const settings *s, const host_hooks *hooks, error *err);
void local_model_close(local_model *m);

/* Finds or downloads just the config and tensor headers that `glim plan` needs. Release `files` even on
 * failure. */
bool local_model_find_headers(hub_copy *files, hub_copy *draft_files, const settings *s, error *err);
