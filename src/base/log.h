/* Writes one line to standard error, from any thread. Control characters are escaped, so that text from a
 * request or a file cannot forge a line. */
#pragma once

#include "base/error.h"

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    LOG_LEVEL_DEBUG,
    LOG_LEVEL_INFO,
    LOG_LEVEL_WARNING,
    LOG_LEVEL_ERROR,
    LOG_LEVEL_FATAL
} log_level;

typedef enum {
    LOG_FORMAT_PLAIN, /* "glim: warning: ...", for commands that a person waits for */
    LOG_FORMAT_TIMED, /* the same after the time in UTC */
    LOG_FORMAT_JSON,  /* one object a line, with the keys of vLLM's JSON log */
} log_format;

/* Call these four before starting threads. */

/* Drops lines below the level. */
void log_set_level(log_level lowest);
/* The same for one of Python's names for a level, such as "WARNING", in any case. */
bool log_set_level_by_name(const char *name, error *err);
/* Keeps lines back until log_set_format(), so that those about the command line obey its options too. */
void log_hold(void);
void log_set_format(log_format format);

void log_line(log_level level, const char *format, ...) PRINTF_LIKE(2, 3);

#define log_debug(...) log_line(LOG_LEVEL_DEBUG, __VA_ARGS__)
#define log_info(...) log_line(LOG_LEVEL_INFO, __VA_ARGS__)
#define log_warning(...) log_line(LOG_LEVEL_WARNING, __VA_ARGS__)
#define log_error(...) log_line(LOG_LEVEL_ERROR, __VA_ARGS__)

/* A value that a JSON line has under a key of its own. The other formats have only the message. */
typedef struct {
    const char *key;
    const char *text; /* null if the value is `number` */
    double number;
} log_field;

void log_info_with_fields(const log_field *fields, size_t n_fields, const char *format, ...)
    PRINTF_LIKE(3, 4);

/* From now on, no caller waits for whoever reads the log. Lines that cannot be written at once wait in a
 * bounded queue for a writer thread. When the queue is full they are dropped, and a later line says how many.
 * The process must not fork afterwards. */
void log_never_block(void);
/* Waits up to a second for queued lines to be written. exit() does this itself, but _exit() does not. */
void log_flush(void);
/* For die(): flushes the queue, and then writes the message directly. */
void log_last_words(const char *message);

#ifdef __cplusplus
}
#endif
