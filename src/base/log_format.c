#include "base/log_format.h"

#include "base/json.h"

#include <math.h>
#include <time.h>
#include <unistd.h>

static const struct {
    const char *label, *name;
} levels[] = {
    [LOG_LEVEL_DEBUG] = {"debug: ", "DEBUG"},       [LOG_LEVEL_INFO] = {"", "INFO"},
    [LOG_LEVEL_WARNING] = {"warning: ", "WARNING"}, [LOG_LEVEL_ERROR] = {"error: ", "ERROR"},
    [LOG_LEVEL_FATAL] = {"fatal: ", "CRITICAL"},
};

/* As RFC 3339 spells it. */
static void append_time(buffer *out)
{
    struct timespec now;
    struct tm parts;
    char text[32];
    clock_gettime(CLOCK_REALTIME, &now);
    strftime(text, sizeof text, "%FT%T", gmtime_r(&now.tv_sec, &parts));
    buffer_printf(out, "%s.%03ldZ", text, now.tv_nsec / 1000000);
}

static void append_text(buffer *out, const log_record *record)
{
    buffer_printf(out, "glim: %s", levels[record->level].label);
    for (const char *c = record->message; *c; c++) {
        /* Many terminals treat U+0080 to U+009F as control codes too. */
        bool is_c1 = (unsigned char)c[0] == 0xC2 && ((unsigned char)c[1] & 0xE0) == 0x80;
        c += is_c1;
        if (is_c1 || (unsigned char)*c < 0x20 || *c == 0x7F)
            buffer_printf(out, "\\x%02x", (unsigned char)*c);
        else
            buffer_append_byte(out, *c);
    }
}

static void append_json(buffer *out, const log_record *record)
{
    buffer_append_text(out, "{\"asctime\":\"");
    append_time(out);
    buffer_printf(out, "\",\"levelname\":\"%s\",\"name\":\"glim\",\"process\":%d,\"message\":",
                  levels[record->level].name, getpid());
    json_write_string(out, span_of(record->message));
    for (size_t i = 0; i < record->n_fields; i++) {
        const log_field *field = &record->fields[i];
        buffer_printf(out, ",\"%s\":", field->key);
        if (field->text)
            json_write_string(out, span_of(field->text));
        else
            buffer_printf(out, field->number == floor(field->number) ? "%.0f" : "%.4f", field->number);
    }
    buffer_append_byte(out, '}');
}

void log_format_record(buffer *out, log_format format, const log_record *record)
{
    if (format == LOG_FORMAT_TIMED) {
        append_time(out);
        buffer_append_byte(out, ' ');
    }
    (format == LOG_FORMAT_JSON ? append_json : append_text)(out, record);
    buffer_append_byte(out, '\n');
}
