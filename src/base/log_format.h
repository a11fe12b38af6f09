/* Lays out a line of the log. */
#pragma once

#include "base/buffer.h"
#include "base/log.h"

typedef struct {
    log_level level;
    const char *message;
    const log_field *fields;
    size_t n_fields;
} log_record;

/* Appends the line, with the present time and a newline. */
void log_format_record(buffer *out, log_format format, const log_record *record);
