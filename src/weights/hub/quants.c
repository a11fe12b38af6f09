#include "weights/hub/quants.h"

#include "weights/gguf/files.h"

#include <glob.h>
#include <string.h>

static void add_if_gguf(json_object *names, const char *name)
{
    if (gguf_parse_name(name).is_gguf)
        json_object_array_add(names, json_object_new_string(name));
}

/* Uploads keep a model at the top, or in a folder for each quantisation. */
static void add_cached(json_object *names, const buffer *snapshot)
{
    buffer pattern = {0};
    for (const char *c = snapshot->data; *c; c++)
        buffer_printf(&pattern, "%s%c", strchr("*?[\\", *c) ? "\\" : "", *c);
    for (int depth = 0; depth < 3; depth++) {
        buffer_append_text(&pattern, "/*");
        glob_t found = {0};
        glob(pattern.data, 0, NULL, &found);
        for (size_t i = 0; i < found.gl_pathc; i++)
            add_if_gguf(names, found.gl_pathv[i] + snapshot->length + 1);
        globfree(&found);
    }
    buffer_free(&pattern);
}

json_object *hub_list_gguf_files(const repository *r)
{
    json_object *names = json_object_new_array();
    if (!r->listing) {
        add_cached(names, &r->snapshot);
        return names;
    }
    for (struct lh_entry *e = lh_table_head(json_object_get_object(r->listing)); e; e = lh_entry_next(e))
        add_if_gguf(names, lh_entry_k(e));
    return names;
}

static bool ends_in_word(span text, const char *word)
{
    size_t length = strlen(word);
    if (length > text.length)
        return false;
    const char *tail = text.data + text.length - length;
    return strncasecmp(tail, word, length) == 0 && (tail == text.data || tail[-1] == '-' || tail[-1] == '.');
}

typedef enum { FIT_NONE, FIT_DYNAMIC, FIT_PLAIN } fit;

/* Q4_K_XL finds UD-Q4_K_XL, unless there is a plain one too. */
static fit fit_of(const char *name, const char *quant)
{
    span stem = gguf_parse_name(name).stem;
    if (!quant)
        return FIT_PLAIN;
    if (!ends_in_word(stem, quant))
        return FIT_NONE;
    stem.length -= MIN(strlen(quant) + 1, stem.length);
    return ends_in_word(stem, "UD") ? FIT_DYNAMIC : FIT_PLAIN;
}

char *hub_choose_quant(const json_object *names, const char *quant, error *err)
{
    json_object *models = gguf_list_models(names, GGUF_MODEL);
    const char *fitting[FIT_PLAIN + 1] = {0};
    size_t counts[FIT_PLAIN + 1] = {0};
    buffer all = {0};
    for (size_t i = 0; i < json_count(models); i++) {
        const char *name = json_span(json_object_array_get_idx(models, i)).data;
        span stem = gguf_parse_name(name).stem;
        buffer_printf(&all, "%s%.*s", i > 0 ? ", " : "", (int)stem.length, stem.data);
        fit how = fit_of(name, quant);
        fitting[how] = name;
        counts[how]++;
    }
    fit best = counts[FIT_PLAIN] > 0 ? FIT_PLAIN : FIT_DYNAMIC;
    char *chosen = counts[best] == 1 ? xstrdup(fitting[best]) : NULL;
    if (json_count(models) == 0)
        fail(err, "it has no GGUF model");
    else if (!chosen)
        fail(err, "%s, so put the end of one of these names after a colon: %s",
             counts[best] > 1 ? "several GGUF models fit" : "no GGUF model fits", all.data);
    buffer_free(&all);
    json_object_put(models);
    return chosen;
}
