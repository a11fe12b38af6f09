/* The assistant's turn, as blocks of reasoning, text and tool calls. It only ever grows at its end, so a
 * stream and an unstreamed reply are both written by reading it with a cursor. */
#pragma once

#include "base/buffer.h"

typedef enum { BLOCK_REASONING, BLOCK_TEXT, BLOCK_CALL } block_kind;

typedef struct {
    block_kind kind;
    buffer text; /* UTF-8; for a call, its arguments as a JSON object */
    bool is_closed;

    /* These fields are set only for a call. */
    buffer name;
    size_t call_index;    /* among the reply's calls */
    bool is_truncated;    /* it was cut off or could not be repaired, so `text` is unfinished JSON */
    size_t n_whole_bytes; /* of `text`, up to the end of its last whole argument */
} reply_block;

/* Starts zeroed. */
typedef struct {
    reply_block *blocks;
    size_t n_blocks, capacity;
    size_t n_calls, n_reasoning_tokens;
} reply;

void reply_free(reply *r);

/* Closes the last block, and opens another, which is valid until the next is opened. */
reply_block *reply_open_block(reply *r, block_kind kind);
/* The last block, if it is open and of this kind; else null. */
reply_block *reply_current_block(const reply *r, block_kind kind);
void reply_close_block(reply *r);

/* Whether it has a call that is whole, and whether it has one that is truncated. */
bool reply_calls_tools(const reply *r);
bool reply_has_truncated_call(const reply *r);

/* How much of a reply has been read. Starts zeroed. */
typedef struct {
    size_t index, n_bytes;
    bool has_begun;
} reply_cursor;

/* What is new in one block since the cursor last read it. It is valid until the reply grows. */
typedef struct {
    const reply_block *block;
    size_t index;
    span text; /* new, and perhaps empty */
    bool begins, ends;
} reply_change;

/* Moves the cursor past the next change, or returns false if there is none yet. */
bool reply_read(const reply *r, reply_cursor *cursor, reply_change *change);
