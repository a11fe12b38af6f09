/* Reads messages from a terminal through libedit, with editing, history and bracketed paste. */
#pragma once

#include "base/buffer.h"

typedef struct line_editor line_editor;

/* Standard input and standard error must be terminals. Null on failure. */
line_editor *line_editor_open(bool saves_history, error *err);
void line_editor_close(line_editor *e);

/* Replaces `message` with the next one, which may have several lines, and is empty after Ctrl-C. Returns
 * false at the end of input. */
bool line_editor_read(line_editor *e, buffer *message);
