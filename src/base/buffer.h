/* Text as a pointer and a length, and a growing byte buffer. */
#pragma once

#include "base/error.h"

#include <stddef.h>

/* Borrowed bytes, which may hold NULs and need not end in one. */
typedef struct {
    const char *data;
    size_t length;
} span;

span span_of(const char *text);
bool span_equal(span a, span b);
/* Text that was saved on Windows may open with a byte-order mark. */
span span_without_byte_order_mark(span text);

/* Starts zeroed. After any append, data[length] is a NUL. */
typedef struct {
    char *data;
    size_t length, capacity;
} buffer;

/* Adds n_bytes for the caller to write, and returns their address. */
void *buffer_extend(buffer *b, size_t n_bytes);
void buffer_append(buffer *b, const void *bytes, size_t n_bytes);
void buffer_append_text(buffer *b, const char *text);
void buffer_append_byte(buffer *b, char byte);
void buffer_printf(buffer *b, const char *format, ...) PRINTF_LIKE(2, 3);
/* Keeps the first `length` bytes, and the memory. */
void buffer_truncate(buffer *b, size_t length);
/* Valid until the buffer next changes. Never holds a null pointer. */
span buffer_span(const buffer *b);
/* Leaves the buffer empty and usable. */
void buffer_free(buffer *b);

/* Appends a whole text file, less any byte-order mark. The error names the path. */
bool buffer_read_file(buffer *b, const char *path, size_t max_bytes, error *err);
