/* The messages that the arrow keys bring back. They are private text, so their file is for its owner alone.
 */
#pragma once

#include "base/buffer.h"
#include "cli/chat/libedit.h"

typedef struct {
    History *entries;
    buffer path; /* empty if nothing is saved */
} chat_history;

/* With `is_saved`, it begins with the messages in $XDG_STATE_HOME/glim/chat_history. */
void chat_history_open(chat_history *h, bool is_saved);
void chat_history_close(chat_history *h);

/* A message that starts with a space is not saved. If saving fails, it warns and saves no more. */
void chat_history_add(chat_history *h, const char *message);
