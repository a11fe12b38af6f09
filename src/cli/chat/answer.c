#include "cli/chat/answer.h"

#include "base/common.h"
#include "base/utf8.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define FAINT "\033[2m"
#define NORMAL "\033[0m"

enum { CONTROL_PICTURES = 0x2400, DELETE = 0x7F, DELETE_PICTURE = 0x2421, LAST_CONTROL = 0x9F };

/* ---- Ctrl-C ---- */

static volatile sig_atomic_t is_interrupted;
static void (*wake_on_interrupt)(void);
static struct sigaction previous_action;

static void on_interrupt(int number)
{
    (void)number;
    is_interrupted = true;
    if (wake_on_interrupt)
        wake_on_interrupt();
}

bool chat_is_interrupted(void)
{
    return is_interrupted;
}

chat_answer chat_answer_begin(void (*wake)(void))
{
    is_interrupted = false;
    wake_on_interrupt = wake;
    sigaction(SIGINT, &(struct sigaction){.sa_handler = on_interrupt, .sa_flags = SA_RESTART},
              &previous_action);
    return (chat_answer){.asked_at = monotonic_seconds()};
}

/* ---- Printing ---- */

bool is_smart_terminal(FILE *stream)
{
    const char *name = getenv("TERM");
    return isatty(fileno(stream)) && name && *name && strcmp(name, "dumb") != 0;
}

static void print_faintly(const char *text)
{
    const char *no_colour = getenv("NO_COLOR");
    bool is_styled = is_smart_terminal(stderr) && !(no_colour && *no_colour);
    fprintf(stderr, "%s%s%s", is_styled ? FAINT : "", text, is_styled ? NORMAL : "");
}

/* Control characters become visible symbols, so that the model cannot send commands to the terminal. That
 * includes U+0080 to U+009F, which many terminals obey as they do an escape sequence. */
static int32_t harmless(int32_t character)
{
    if (character < 0 || (character > DELETE && character <= LAST_CONTROL))
        return UTF8_REPLACEMENT;
    if (character < ' ' && character != '\n' && character != '\t')
        return CONTROL_PICTURES + character;
    return character == DELETE ? DELETE_PICTURE : character;
}

static void end_line(chat_answer *a)
{
    if (a->open_line) {
        fputc('\n', a->open_line);
        fflush(a->open_line);
    }
    a->open_line = NULL;
}

/* On a terminal, a heading and a blank line set the reasoning apart even without styles. */
static void begin_block(chat_answer *a, block_kind kind)
{
    end_line(a);
    if (isatty(STDERR_FILENO) && (kind == BLOCK_REASONING || a->has_printed[BLOCK_REASONING]))
        print_faintly(kind == BLOCK_REASONING ? "Reasoning:\n" : "\n");
    a->has_printed[kind] = true;
}

void chat_answer_add(chat_answer *a, block_kind kind, span text)
{
    if (text.length == 0)
        return;
    a->last_at = monotonic_seconds();
    if (a->first_at == 0)
        a->first_at = a->last_at;
    buffer_append(kind == BLOCK_REASONING ? &a->reasoning : &a->text, text.data, text.length);

    buffer shown = {0};
    for (size_t at = 0; at < text.length;) {
        int32_t character = utf8_next(text, &at);
        if (character != '\n' || shown.length > 0 || a->has_printed[kind])
            utf8_append(&shown, harmless(character));
    }
    if (shown.length == 0)
        return;
    if (!a->has_printed[kind])
        begin_block(a, kind);
    FILE *stream = kind == BLOCK_REASONING ? stderr : stdout;
    if (stream == stderr)
        print_faintly(shown.data);
    else
        fputs(shown.data, stream);
    fflush(stream);
    a->open_line = shown.data[shown.length - 1] == '\n' ? NULL : stream;
    buffer_free(&shown);
}

void chat_answer_end(chat_answer *a)
{
    end_line(a);
    sigaction(SIGINT, &previous_action, NULL);
}

void chat_answer_print_speed(const chat_answer *a)
{
    if (a->first_at == 0)
        return;
    buffer line = {0};
    buffer_append_text(&line, is_interrupted ? "[stopped; " : "[");
    if (a->n_tokens > 0)
        buffer_printf(&line, "%lld tokens, ", (long long)a->n_tokens);
    if (a->n_tokens > 1 && a->last_at > a->first_at)
        buffer_printf(&line, "%.1f tokens/s, ", (double)(a->n_tokens - 1) / (a->last_at - a->first_at));
    buffer_printf(&line, "first token after %.2f s]\n", a->first_at - a->asked_at);
    print_faintly(line.data);
    buffer_free(&line);
}

void chat_answer_free(chat_answer *a)
{
    buffer_free(&a->reasoning);
    buffer_free(&a->text);
}
