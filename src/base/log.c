#include "base/log.h"

#include "base/buffer.h"
#include "base/common.h"
#include "base/log_format.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

enum { MAX_QUEUED_BYTES = 1 << 20, FLUSH_MILLISECONDS = 1000 };

static log_level lowest_level = LOG_LEVEL_INFO;
static log_format line_format = LOG_FORMAT_PLAIN;
static atomic_bool has_writer;

static bool is_holding;
static buffer held; /* for each line, a byte with its level, its message, and a NUL */

/* The lock is never held across a write that can block. */
static struct {
    pthread_mutex_t lock;
    pthread_cond_t has_text;
    buffer text;
    uint64_t n_dropped;  /* lines that came after `text` */
    atomic_bool is_busy; /* some text is queued or is being written, so a new line must wait behind it */
} queue = {.lock = PTHREAD_MUTEX_INITIALIZER, .has_text = PTHREAD_COND_INITIALIZER};

void log_set_level(log_level lowest)
{
    lowest_level = lowest;
}

bool log_set_level_by_name(const char *name, error *err)
{
    static const struct {
        const char *name;
        log_level level;
    } levels[] = {
        {"NOTSET", LOG_LEVEL_DEBUG},    {"DEBUG", LOG_LEVEL_DEBUG},  {"INFO", LOG_LEVEL_INFO},
        {"WARNING", LOG_LEVEL_WARNING}, {"WARN", LOG_LEVEL_WARNING}, {"ERROR", LOG_LEVEL_ERROR},
        {"CRITICAL", LOG_LEVEL_ERROR},
    };
    for (size_t i = 0; i < COUNT_OF(levels); i++) {
        if (strcasecmp(name, levels[i].name) == 0) {
            lowest_level = levels[i].level;
            return true;
        }
    }
    return fail(err, "'%s' is not a log level such as DEBUG, INFO, WARNING or ERROR", name);
}

void log_hold(void)
{
    is_holding = true;
}

void log_set_format(log_format format)
{
    line_format = format;
    is_holding = false;
    for (size_t at = 0; at < held.length; at += 1 + strlen(held.data + at + 1) + 1)
        log_line((log_level)held.data[at], "%s", held.data + at + 1);
    buffer_free(&held);
}

/* Gives up if standard error is closed or its disk is full, since there is nowhere to say so. */
static void write_all(span text)
{
    for (size_t done = 0; done < text.length;) {
        ssize_t count = write(STDERR_FILENO, text.data + done, text.length - done);
        if (count < 0 && errno == EAGAIN)
            poll(&(struct pollfd){.fd = STDERR_FILENO, .events = POLLOUT}, 1, -1);
        else if (count < 0 && errno != EINTR)
            return;
        done += (size_t)MAX(count, 0);
    }
}

static void *run_writer(void *unused)
{
    pthread_mutex_lock(&queue.lock);
    for (;;) {
        while (queue.text.length == 0) {
            queue.is_busy = false;
            pthread_cond_wait(&queue.has_text, &queue.lock);
        }
        buffer text = queue.text;
        if (queue.n_dropped > 0) {
            char message[80];
            snprintf(message, sizeof message,
                     "%" PRIu64 " log lines were dropped, since nothing read the log", queue.n_dropped);
            log_format_record(&text, line_format,
                              &(log_record){.level = LOG_LEVEL_WARNING, .message = message});
        }
        queue.text = (buffer){0};
        queue.n_dropped = 0;
        pthread_mutex_unlock(&queue.lock);
        write_all(buffer_span(&text));
        buffer_free(&text);
        pthread_mutex_lock(&queue.lock);
    }
    return unused;
}

/* A line is written directly if that cannot block, so that a crash cannot lose it in the queue. */
static void write_or_queue(span line)
{
    pthread_mutex_lock(&queue.lock);
    struct iovec whole = {.iov_base = (void *)line.data, .iov_len = line.length};
    ssize_t count = queue.is_busy ? 0 : pwritev2(STDERR_FILENO, &whole, 1, -1, RWF_NOWAIT);
    size_t n_written = (size_t)MAX(count, 0);
    if (queue.text.length >= MAX_QUEUED_BYTES) {
        queue.n_dropped++;
    } else if (n_written < line.length) {
        buffer_append(&queue.text, line.data + n_written, line.length - n_written);
        queue.is_busy = true;
        pthread_cond_signal(&queue.has_text);
    }
    pthread_mutex_unlock(&queue.lock);
}

void log_never_block(void)
{
    pthread_t writer;
    if (atomic_exchange(&has_writer, true))
        return;
    if (pthread_create(&writer, NULL, run_writer, NULL) != 0)
        die("cannot start the thread that writes the log");
    pthread_detach(writer);
    atexit(log_flush);
}

void log_flush(void)
{
    for (int i = 0; i < FLUSH_MILLISECONDS && queue.is_busy; i++)
        usleep(1000);
}

static void write_record(const log_record *record, bool may_block)
{
    buffer line = {0};
    log_format_record(&line, line_format, record);
    if (may_block)
        fwrite(line.data, 1, line.length, stderr);
    else
        write_or_queue(buffer_span(&line));
    buffer_free(&line);
}

void log_last_words(const char *message)
{
    /* Formatting a line allocates, and a failed allocation calls this function again. */
    static _Thread_local bool is_reentered;
    if (is_reentered) {
        fprintf(stderr, "glim: fatal: %s\n", message);
        return;
    }
    is_reentered = true;
    log_flush();
    write_record(&(log_record){.level = LOG_LEVEL_FATAL, .message = message}, true);
}

static void log_formatted(log_record record, const char *format, va_list args)
{
    if (record.level < lowest_level && !is_holding)
        return;
    char message[2048];
    vsnprintf(message, sizeof message, format, args);
    record.message = message;
    if (is_holding) {
        buffer_append_byte(&held, (char)record.level);
        buffer_append(&held, message, strlen(message) + 1);
    } else {
        write_record(&record, !has_writer);
    }
}

void log_line(log_level level, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    log_formatted((log_record){.level = level}, format, args);
    va_end(args);
}

void log_info_with_fields(const log_field *fields, size_t n_fields, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    log_formatted((log_record){.level = LOG_LEVEL_INFO, .fields = fields, .n_fields = n_fields}, format,
                  args);
    va_end(args);
}
