#include "cli/chat/history.h"

#include "base/folders.h"
#include "base/log.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_ENTRIES = 1000 };

static History *load(const buffer *path)
{
    History *entries = libedit.history_init();
    INVARIANT(entries);
    HistEvent event;
    libedit.history(entries, &event, H_SETSIZE, MAX_ENTRIES);
    libedit.history(entries, &event, H_SETUNIQUE, 1);
    if (path->length > 0)
        libedit.history(entries, &event, H_LOAD, path->data);
    return entries;
}

void chat_history_open(chat_history *h, bool is_saved)
{
    *h = (chat_history){0};
    const char *state = getenv("XDG_STATE_HOME"), *home = getenv("HOME");
    if (is_saved && state && *state == '/')
        buffer_printf(&h->path, "%s/glim/chat_history", state);
    else if (is_saved && home && *home == '/')
        buffer_printf(&h->path, "%s/.local/state/glim/chat_history", home);
    h->entries = load(&h->path);
}

void chat_history_close(chat_history *h)
{
    libedit.history_end(h->entries);
    buffer_free(&h->path);
}

/* The file is read again, to keep what other sessions have added, and is replaced whole, so that a crash
 * cannot cut it short. mkstemp() makes it private from the start. */
static bool save(const buffer *path, const char *message)
{
    buffer temporary = {0};
    buffer_printf(&temporary, "%s.XXXXXX", path->data);
    error shows_when_the_file_is_made;
    make_folders(temporary.data, S_IRWXU, &shows_when_the_file_is_made);
    int descriptor = mkstemp(temporary.data);
    FILE *file = descriptor >= 0 ? fdopen(descriptor, "w") : NULL;
    bool ok = file != NULL;
    if (file) {
        History *entries = load(path);
        HistEvent event;
        libedit.history(entries, &event, H_ENTER, message);
        ok = libedit.history(entries, &event, H_SAVE_FP, file) >= 0 && !ferror(file);
        libedit.history_end(entries);
        ok = fclose(file) == 0 && ok && rename(temporary.data, path->data) == 0;
    }
    if (!ok) {
        log_warning("the history is not saved: %s: %s", path->data, strerror(errno));
        unlink(temporary.data);
    }
    buffer_free(&temporary);
    return ok;
}

void chat_history_add(chat_history *h, const char *message)
{
    HistEvent event;
    libedit.history(h->entries, &event, H_ENTER, message);
    if (h->path.length > 0 && *message != ' ' && !save(&h->path, message))
        buffer_free(&h->path);
}
