#include "base/buffer.h"

#include "base/common.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

span span_of(const char *text)
{
    return (span){text, strlen(text)};
}

bool span_equal(span a, span b)
{
    return a.length == b.length && (a.length == 0 || memcmp(a.data, b.data, a.length) == 0);
}

span span_without_byte_order_mark(span text)
{
    bool has_mark = text.length >= 3 && memcmp(text.data, "\xEF\xBB\xBF", 3) == 0;
    return has_mark ? (span){text.data + 3, text.length - 3} : text;
}

void *buffer_extend(buffer *b, size_t n_bytes)
{
    if (!b->data || b->capacity - b->length <= n_bytes) {
        b->capacity = MAX(2 * b->capacity, b->length + n_bytes + 32);
        b->data = xrealloc(b->data, b->capacity, 1);
    }
    b->length += n_bytes;
    b->data[b->length] = '\0';
    return b->data + b->length - n_bytes;
}

void buffer_append(buffer *b, const void *bytes, size_t n_bytes)
{
    char *end = buffer_extend(b, n_bytes);
    if (n_bytes > 0)
        memcpy(end, bytes, n_bytes);
}

void buffer_append_text(buffer *b, const char *text)
{
    buffer_append(b, text, strlen(text));
}

void buffer_append_byte(buffer *b, char byte)
{
    *(char *)buffer_extend(b, 1) = byte;
}

void buffer_printf(buffer *b, const char *format, ...)
{
    char *end = buffer_extend(b, 0);
    size_t room = b->capacity - b->length;
    va_list args;
    va_start(args, format);
    int length = vsnprintf(end, room, format, args);
    va_end(args);
    INVARIANT(length >= 0);
    end = buffer_extend(b, (size_t)length);
    if ((size_t)length < room)
        return;
    va_start(args, format);
    vsnprintf(end, (size_t)length + 1, format, args);
    va_end(args);
}

void buffer_truncate(buffer *b, size_t length)
{
    INVARIANT(length <= b->length);
    b->length = length;
    if (b->data)
        b->data[length] = '\0';
}

span buffer_span(const buffer *b)
{
    return (span){b->data ? b->data : "", b->length};
}

void buffer_free(buffer *b)
{
    free(b->data);
    *b = (buffer){0};
}

bool buffer_read_file(buffer *b, const char *path, size_t max_bytes, error *err)
{
    FILE *file = fopen(path, "rbe");
    if (!file)
        return fail(err, "cannot open %s: %s", path, strerror(errno));
    char block[1 << 16];
    size_t total = 0, n_read;
    do {
        n_read = fread(block, 1, sizeof block, file);
        span text = total == 0 ? span_without_byte_order_mark((span){block, n_read}) : (span){block, n_read};
        buffer_append(b, text.data, text.length);
        total += n_read;
    } while (n_read == sizeof block && total <= max_bytes);
    int cause = ferror(file) ? errno : 0;
    fclose(file);
    if (cause)
        return fail(err, "cannot read %s: %s", path, strerror(cause));
    return total <= max_bytes || fail(err, "%s is larger than the limit of %zu bytes", path, max_bytes);
}
