/* The files of the chat page, which are embedded in the binary. */
#pragma once

#include "base/buffer.h"

#include <event2/http.h>

typedef struct {
    const char *path, *content_type;
    const char *start, *end;
} page_file;

/* Null if the page has no file at this path. */
const page_file *page_find(const char *path);

/* Appends the file, and adds its Content-Security-Policy and other headers. */
void page_write(const page_file *file, struct evkeyvalq *headers, buffer *out);
