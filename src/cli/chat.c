/* `glim chat`: the conversation. Messages come from a terminal, or one from each line of a pipe or file. */
#include "base/log.h"
#include "cli/chat/backend.h"
#include "cli/chat/editor.h"
#include "cli/commands.h"

#include <stdlib.h>
#include <unistd.h>

/* A turn that fails leaves the conversation as it was. */
static bool take_turn(chat_backend *backend, conversation *c, span said, bool is_interactive, error *err)
{
    conversation_begin(c, "user");
    conversation_set_text(c, said);
    chat_answer a = chat_answer_begin(backend->wake);
    bool ok = backend->answer(backend, c, &a, err);
    chat_answer_end(&a);
    if (ok && is_interactive)
        chat_answer_print_speed(&a);
    else if (ok && a.text.length == 0)
        putchar('\n'); /* so that a script still gets a line for each turn */
    if (a.is_cut_short)
        log_warning(
            "the answer was cut short because the context is full; start again, or raise --max-model-len");
    if (ok) {
        conversation_begin(c, "assistant");
        conversation_set_text(c, buffer_span(&a.text));
        if (a.reasoning.length > 0)
            conversation_add_reasoning(c, buffer_span(&a.reasoning));
    } else {
        conversation_remove_last_message(c);
    }
    chat_answer_free(&a);
    return ok;
}

static bool read_plain_line(buffer *message, bool is_interactive)
{
    if (is_interactive)
        fputs("\n> ", stderr);
    char *line = NULL;
    size_t capacity = 0;
    ssize_t length = getline(&line, &capacity, stdin);
    span said = span_without_byte_order_mark((span){line, (size_t)MAX(length, 0)});
    while (said.length > 0 && (said.data[said.length - 1] == '\n' || said.data[said.length - 1] == '\r'))
        said.length--;
    buffer_truncate(message, 0);
    if (said.length > 0)
        buffer_append(message, said.data, said.length);
    free(line);
    return length >= 0;
}

static line_editor *open_editor(const settings *s)
{
    error err;
    line_editor *editor = line_editor_open(!s->disable_history, &err);
    if (!editor)
        log_warning("there is no line editing or history, and each line is a message: %s", err.message);
    fprintf(stderr, "%sCtrl-C stops an answer, and Ctrl-D leaves.\n",
            editor ? "Enter sends a message, and Alt-Enter adds a line. " : "");
    return editor;
}

static bool chat_loop(const settings *s, chat_backend *backend, conversation *c, error *err)
{
    bool is_interactive = isatty(STDIN_FILENO), ok = true;
    line_editor *editor = is_interactive && isatty(STDERR_FILENO) ? open_editor(s) : NULL;
    buffer message = {0};
    while (ok && (editor ? line_editor_read(editor, &message) : read_plain_line(&message, is_interactive))) {
        if (message.length == 0 || take_turn(backend, c, buffer_span(&message), is_interactive, err))
            continue;
        /* At a terminal the user can try again. A script stops, since its later turns may depend on this one.
         */
        ok = is_interactive;
        if (ok)
            log_error("%s", err->message);
    }
    buffer_free(&message);
    line_editor_close(editor);
    return ok && (!ferror(stdin) || fail(err, "cannot read standard input"));
}

bool run_chat(const settings *s, error *err)
{
    chat_backend *backend = (s->chat_url ? chat_open_remote : chat_open_local)(s, err);
    if (!backend)
        return false;
    conversation c = conversation_new();
    if (s->system_prompt) {
        conversation_begin(&c, "system");
        conversation_set_text(&c, span_of(s->system_prompt));
    }
    if (s->reasoning_effort)
        conversation_set_effort(&c, span_of(s->reasoning_effort));
    bool ok = chat_loop(s, backend, &c, err);
    conversation_free(&c);
    backend->close(backend);
    return ok;
}
