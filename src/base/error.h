/* Errors that a caller can act on, and invariants that it cannot. */
#pragma once

#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

#define PRINTF_LIKE(format_at, first_at) __attribute__((format(printf, format_at, first_at)))

typedef struct {
    char message[1024]; /* cut short, at a character boundary, if it does not fit */
} error;

/* Sets the message and returns false, so that a check reads `return fail(err, ...)`. */
bool fail(error *err, const char *format, ...) PRINTF_LIKE(2, 3);

/* Puts "context: " before the message. Returns false. */
bool error_prefix(error *err, const char *format, ...) PRINTF_LIKE(2, 3);

/* For broken invariants only: no input may lead here. */
__attribute__((noreturn)) void die(const char *format, ...) PRINTF_LIKE(1, 2);

#define INVARIANT(condition)                                                                                 \
    ((condition) ? (void)0 : die("%s:%d: broken invariant: %s", __FILE__, __LINE__, #condition))

#ifdef __cplusplus
}
#endif
