/* Reads the environment as huggingface_hub does. */
#include "weights/hub/repository.h"

#include "base/common.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_TOKEN_BYTES = 1 << 16 };

/* Null if it is absent or empty. */
static const char *variable(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static const char *either(const char *first, const char *second)
{
    return first ? first : second;
}

static bool is_true(const char *text)
{
    static const char *const spellings[] = {"1", "on", "yes", "true"};
    for (size_t i = 0; text && i < COUNT_OF(spellings); i++)
        if (strcasecmp(text, spellings[i]) == 0)
            return true;
    return false;
}

/* Appends the path `chosen` or, if that is null, the path of `entry` in Hugging Face's home folder. */
static bool append_place(buffer *path, const char *chosen, const char *entry)
{
    const char *hf_home = variable("HF_HOME"), *home = variable("HOME");
    const char *start = either(chosen, either(hf_home, either(variable("XDG_CACHE_HOME"), "~/.cache")));
    bool is_under_home = strncmp(start, "~/", 2) == 0;
    if (is_under_home && !home)
        return false;
    buffer_printf(path, "%s%s", is_under_home ? home : "", start + is_under_home);
    if (!chosen)
        buffer_printf(path, "%s/%s", hf_home ? "" : "/huggingface", entry);
    return true;
}

static bool read_token(buffer *token, error *err)
{
    const char *given = either(variable("HF_TOKEN"), variable("HUGGING_FACE_HUB_TOKEN"));
    buffer path = {0};
    bool ok = true;
    if (given)
        buffer_append_text(token, given);
    else if (append_place(&path, variable("HF_TOKEN_PATH"), "token") && access(path.data, F_OK) == 0)
        ok = buffer_read_file(token, path.data, MAX_TOKEN_BYTES, err);
    buffer_free(&path);
    while (token->length > 0 && isspace((unsigned char)token->data[token->length - 1]))
        buffer_truncate(token, token->length - 1);
    return ok;
}

/* A revision becomes a path under refs/, and may have slashes, as in refs/pr/1. */
static bool is_revision(const char *text)
{
    for (const char *part = text;; part++) {
        if (*part == '\0' || *part == '/' || *part == '.')
            return false;
        part += strcspn(part, "/");
        if (*part == '\0')
            return true;
    }
}

bool repository_open(repository *r, const char *id, const char *revision, const char *cache, error *err)
{
    *r = (repository){.id = id, .revision = revision, .is_offline = is_true(variable("HF_HUB_OFFLINE"))};
    if (!is_revision(revision))
        return fail(err, "'%s' is not the name of a branch, a tag or a commit", revision);
    buffer_append_text(&r->endpoint, either(variable("HF_ENDPOINT"), "https://huggingface.co"));
    while (r->endpoint.length > 0 && r->endpoint.data[r->endpoint.length - 1] == '/')
        buffer_truncate(&r->endpoint, r->endpoint.length - 1);

    cache = either(cache, either(variable("HF_HUB_CACHE"), variable("HUGGINGFACE_HUB_CACHE")));
    if (!append_place(&r->folder, cache, "hub"))
        return fail(err, "there is no place for the cache: set HF_HOME or HOME");
    size_t cache_length = r->folder.length;
    int slash = (int)strcspn(id, "/");
    buffer_printf(&r->folder, "/models--%.*s--%s", slash, id, id + slash + 1);
    buffer_printf(&r->locks, "%.*s/.locks%s", (int)cache_length, r->folder.data,
                  r->folder.data + cache_length);
    return r->is_offline || read_token(&r->token, err);
}

void repository_close(repository *r)
{
    buffer_free(&r->endpoint);
    buffer_free(&r->token);
    buffer_free(&r->folder);
    buffer_free(&r->locks);
    buffer_free(&r->snapshot);
    json_object_put(r->listing);
}

bool hub_is_hex(span text, size_t n_digits)
{
    for (size_t i = 0; i < text.length; i++)
        if (!isxdigit((unsigned char)text.data[i]) || isupper((unsigned char)text.data[i]))
            return false;
    return text.length == n_digits;
}

bool repository_set_commit(repository *r, span commit, error *err)
{
    if (!hub_is_hex(commit, COMMIT_DIGITS))
        return fail(err, "'%.*s' is not a commit's hash", (int)MIN(commit.length, 80), commit.data);
    memcpy(r->commit, commit.data, COMMIT_DIGITS);
    buffer_truncate(&r->snapshot, 0);
    buffer_printf(&r->snapshot, "%s/snapshots/%s", r->folder.data, r->commit);
    return true;
}
