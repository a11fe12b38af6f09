#include "base/error.h"

#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LAST_WORDS_SECONDS = 5 };

/* A long message is cut at a character boundary, because messages reach JSON bodies, which must be UTF-8. */
static void write_message(error *err, const char *format, va_list args)
{
    size_t end = sizeof err->message - 1;
    if (vsnprintf(err->message, sizeof err->message, format, args) <= (int)end)
        return;
    while (end > 0 && (err->message[end - 1] & 0xC0) == 0x80)
        end--;
    if (end > 0 && (err->message[end - 1] & 0x80))
        end--;
    err->message[end] = '\0';
}

bool fail(error *err, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    write_message(err, format, args);
    va_end(args);
    return false;
}

bool error_prefix(error *err, const char *format, ...)
{
    error cause = *err, context;
    va_list args;
    va_start(args, format);
    write_message(&context, format, args);
    va_end(args);
    return fail(err, "%s: %s", context.message, cause.message);
}

void die(const char *format, ...)
{
    error err;
    va_list args;
    va_start(args, format);
    write_message(&err, format, args);
    va_end(args);
    /* Writing blocks if nobody reads the log, and the alarm then ends the process. */
    alarm(LAST_WORDS_SECONDS);
    log_last_words(err.message);
    abort();
}
