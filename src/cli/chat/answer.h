/* One answer of `glim chat`: it is printed as it grows, and kept for the conversation. The reasoning goes to
 * standard error and the answer itself to standard output. */
#pragma once

#include "chat/conversation.h"
#include "chat/reply.h"

#include <stdio.h>

typedef struct {
    buffer reasoning, text;
    int64_t n_tokens;  /* 0 if the server does not say */
    bool is_cut_short; /* by a limit on tokens */

    /* The other fields are private. */
    FILE *open_line;     /* the stream whose last line has not ended, if any */
    bool has_printed[2]; /* by block_kind */
    double asked_at, first_at, last_at;
} chat_answer;

/* Starts the clock. Until chat_answer_end(), Ctrl-C only makes chat_is_interrupted() true and calls `wake`,
 * which runs in a signal handler and may be null. */
chat_answer chat_answer_begin(void (*wake)(void));
bool chat_is_interrupted(void);

/* `kind` is BLOCK_REASONING or BLOCK_TEXT, and `text` has only whole characters. */
void chat_answer_add(chat_answer *a, block_kind kind, span text);
/* Ends the last line. */
void chat_answer_end(chat_answer *a);
void chat_answer_print_speed(const chat_answer *a);
void chat_answer_free(chat_answer *a);

/* Whether the stream is a terminal that understands escape sequences. */
bool is_smart_terminal(FILE *stream);
