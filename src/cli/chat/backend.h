/* Where the answers of `glim chat` come from: a model in this process, or a server. */
#pragma once

#include "cli/chat/answer.h"
#include "cli/options.h"

typedef struct chat_backend chat_backend;

struct chat_backend {
    /* Streams the answer to the conversation's last message into `a`. One that Ctrl-C ends early is a
     * success. */
    bool (*answer)(chat_backend *self, conversation *c, chat_answer *a, error *err);
    void (*close)(chat_backend *self);
    void (*wake)(void); /* for chat_answer_begin() */
};

/* These borrow the settings, and return null on failure. */
chat_backend *chat_open_local(const settings *s, error *err);
chat_backend *chat_open_remote(const settings *s, error *err);
