#include "base/log.h"

#include "base/buffer.h"

#include <stdarg.h>
#include <stdio.h>

static log_level lowest_level = LOG_LEVEL_INFO;

void log_set_level(log_level lowest)
{
    lowest_level = lowest;
}

void log_line(log_level level, const char *format, ...)
{
    static const char *const labels[] = {"glim: ", "glim: warning: ", "glim: error: "};
    if (level < lowest_level)
        return;
    char text[2048];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);

    buffer line = {0};
    buffer_append_text(&line, labels[level]);
    for (const char *c = text; *c; c++) {
        if ((unsigned char)*c < 0x20 || *c == 0x7F)
            buffer_printf(&line, "\\x%02x", *c);
        else
            buffer_append_byte(&line, *c);
    }
    buffer_append_byte(&line, '\n');
    fwrite(line.data, 1, line.length, stderr);
    buffer_free(&line);
}
