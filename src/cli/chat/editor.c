#include "cli/chat/editor.h"

#include "base/common.h"
#include "cli/chat/answer.h"
#include "cli/chat/history.h"

#include <locale.h>
#include <stdlib.h>
#include <string.h>

/* While this mode is on, a terminal sends pasted text between PASTE_START and PASTE_END. */
#define BRACKET_PASTES "\033[?2004h"
#define STOP_BRACKETING "\033[?2004l"
#define PASTE_START "\\e[200~"
static const wchar_t PASTE_END[] = L"\033[201~";

struct line_editor {
    EditLine *line;
    chat_history history;
    /* Messages are UTF-8 whatever the environment says. Only this thread takes the locale, and only in
     * libedit. */
    locale_t utf8;
    bool is_cancelled;
};

/* ---- Commands that are bound to keys ---- */

/* Terminals spell a pasted line break as CR, LF or both, and libedit's terminal mode swaps the two. */
static void insert_with_newlines(EditLine *line, wchar_t *text, size_t length)
{
    size_t n_kept = 0;
    for (size_t i = 0; i < length; i++) {
        bool is_break = text[i] == L'\r' || text[i] == L'\n';
        bool is_pair = text[i] == L'\n' && i + 1 < length && text[i + 1] == L'\r';
        if (text[i])
            text[n_kept++] = is_break ? L'\n' : text[i];
        i += is_pair;
    }
    text[n_kept] = L'\0';
    libedit.el_winsertstr(line, text);
}

static unsigned char insert_paste(EditLine *line, int key)
{
    (void)key;
    size_t length = 0, capacity = 256, end_length = wcslen(PASTE_END);
    wchar_t *text = xcalloc(capacity, sizeof *text);
    while (libedit.el_wgetc(line, &text[length]) == 1) {
        if (++length >= end_length && wmemcmp(text + length - end_length, PASTE_END, end_length) == 0) {
            length -= end_length;
            break;
        }
        if (length == capacity)
            text = xrealloc(text, capacity *= 2, sizeof *text);
    }
    insert_with_newlines(line, text, length);
    free(text);
    return CC_REFRESH;
}

static unsigned char insert_newline(EditLine *line, int key)
{
    (void)key;
    libedit.el_winsertstr(line, L"\n");
    return CC_REFRESH;
}

/* The Enter that is pushed takes the cursor past the text, however many lines that has. */
static unsigned char cancel_message(EditLine *line, int key)
{
    (void)key;
    line_editor *e = NULL;
    libedit.el_get(line, EL_CLIENTDATA, &e);
    e->is_cancelled = true;
    libedit.el_push(line, "\n");
    return CC_NORM;
}

static const char *prompt(EditLine *line)
{
    (void)line;
    return "> ";
}

static void configure(line_editor *e)
{
    static const struct {
        const char *keys, *command;
    } bindings[] = {
        {PASTE_START, "glim-paste"},       {"\\e\\n", "glim-newline"},
        {"\\e\\r", "glim-newline"},        {"^C", "glim-cancel"},
        {"^R", "em-inc-search-prev"},      {"^W", "ed-delete-prev-word"},
        {"\\e[3~", "ed-delete-next-char"}, {"\\e[1~", "ed-move-to-beg"},
        {"\\e[4~", "ed-move-to-end"},      {"\\e[1;5C", "em-next-word"},
        {"\\e[1;5D", "ed-prev-word"},
    };
    libedit.el_set(e->line, EL_CLIENTDATA, e);
    libedit.el_set(e->line, EL_PROMPT, prompt);
    libedit.el_set(e->line, EL_EDITOR, "emacs");
    libedit.el_set(e->line, EL_SIGNAL, 1);
    libedit.el_set(e->line, EL_HIST, libedit.history, e->history.entries);
    libedit.el_wset(e->line, EL_ADDFN, L"glim-paste", L"Insert pasted text", insert_paste);
    libedit.el_wset(e->line, EL_ADDFN, L"glim-newline", L"Insert a line break", insert_newline);
    libedit.el_wset(e->line, EL_ADDFN, L"glim-cancel", L"Discard the message", cancel_message);
    libedit.el_set(e->line, EL_SETTY, "-d", "-intr", "intr=", NULL); /* Ctrl-C is a key while editing */
    for (size_t i = 0; i < COUNT_OF(bindings); i++)
        libedit.el_set(e->line, EL_BIND, bindings[i].keys, bindings[i].command, NULL);
}

/* ---- Reading ---- */

line_editor *line_editor_open(bool saves_history, error *err)
{
    if (!libedit_load(err))
        return NULL;
    locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0);
    if (!utf8) {
        fail(err, "the locale C.UTF-8 is not installed");
        return NULL;
    }
    line_editor *e = xcalloc(1, sizeof *e);
    e->utf8 = utf8;
    locale_t previous = uselocale(utf8);
    chat_history_open(&e->history, saves_history);
    e->line = libedit.el_init("glim", stdin, stderr, stderr);
    INVARIANT(e->line);
    configure(e);
    uselocale(previous);
    return e;
}

void line_editor_close(line_editor *e)
{
    if (!e)
        return;
    libedit.el_end(e->line);
    chat_history_close(&e->history);
    freelocale(e->utf8);
    free(e);
}

bool line_editor_read(line_editor *e, buffer *message)
{
    bool has_modes = is_smart_terminal(stderr);
    locale_t previous = uselocale(e->utf8);
    e->is_cancelled = false;
    libedit.el_resize(e->line);               /* the window may have changed during an answer */
    libedit.el_set(e->line, EL_PREP_TERM, 1); /* libedit would do this only after it has shown the prompt */
    fputs(has_modes ? BRACKET_PASTES "\n" : "\n", stderr);
    int length = 0;
    const char *text = libedit.el_gets(e->line, &length);
    fputs(has_modes ? STOP_BRACKETING : "", stderr);

    buffer_truncate(message, 0);
    if (!text)
        fputc('\n', stderr);
    else if (!e->is_cancelled)
        buffer_append_text(message, text);
    while (message->length > 0 && message->data[message->length - 1] == '\n')
        buffer_truncate(message, message->length - 1);
    if (message->length > 0)
        chat_history_add(&e->history, message->data);
    uselocale(previous);
    return text != NULL;
}
