/* One line to standard error, from any thread. Control characters are escaped,
 * so that text from a request or a file cannot forge a line. */
#pragma once

#include "base/error.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum { LOG_LEVEL_INFO, LOG_LEVEL_WARNING, LOG_LEVEL_ERROR } log_level;

/* Drops lines below the level. Call before starting threads. */
void log_set_level(log_level lowest);
void log_line(log_level level, const char *format, ...) PRINTF_LIKE(2, 3);

#define log_info(...) log_line(LOG_LEVEL_INFO, __VA_ARGS__)
#define log_warning(...) log_line(LOG_LEVEL_WARNING, __VA_ARGS__)
#define log_error(...) log_line(LOG_LEVEL_ERROR, __VA_ARGS__)

#ifdef __cplusplus
}
#endif
