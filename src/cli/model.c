#include "cli/model.h"

#include "base/common.h"
#include "base/log.h"
#include "cli/selftest.h"
#include "model/config.h"
#include "weights/hub.h"

#include <stdlib.h>
#include <unistd.h>

enum { MAX_CONFIG_BYTES = 64 << 20 };

typedef struct {
    local_model *model;
    const settings *settings;
} opening;

/* Comes before the weights, so that a fault in it does not wait for them. */
static bool open_template(const opening *o, const char *folder, error *err)
{
    if (o->settings->engine.skip_tokenizer)
        return true;
    o->model->template = chat_template_open(folder, &o->settings->chat, err);
    return o->model->template != NULL;
}

static bool vet_before_download(void *user, const char *folder, error *err)
{
    buffer path = {0}, text = {0};
    buffer_printf(&path, "%s/config.json", folder);
    model_config config;
    bool ok = buffer_read_file(&text, path.data, MAX_CONFIG_BYTES, err) &&
              (config_parse(&config, buffer_span(&text), err) || error_prefix(err, "config.json"));
    buffer_free(&path);
    buffer_free(&text);
    return ok && open_template(user, folder, err);
}

/* Returns the checkpoint's folder, which the caller frees, or null. */
static char *prepare_folder(local_model *m, const settings *s, error *err)
{
    opening o = {m, s};
    const char *name = s->engine.model;
    if (access(name, F_OK) == 0 || !hub_is_id(name)) {
        if (s->revision)
            log_warning("--revision has no effect, since %s is a folder and not a Hub id", name);
        return open_template(&o, name, err) ? xstrdup(name) : NULL;
    }
    hub_request request = {
        .id = name,
        .revision = s->revision,
        .cache = s->download_folder,
        .needs_tokenizer = !s->engine.skip_tokenizer,
        .needs_weights = s->engine.load_format != GLIM_LOAD_DUMMY,
        .vet = vet_before_download,
        .user = &o,
    };
    return hub_fetch(&request, err);
}

bool local_model_open(local_model *m, const settings *s, error *err)
{
    *m = (local_model){0};
    char *folder = prepare_folder(m, s, err);
    if (folder && vouch_for_device(&s->engine, err)) {
        glim_options options = s->engine;
        options.model = folder;
        glim_error cause;
        m->engine = glim_open(&options, &cause);
        if (!m->engine)
            fail(err, "%s", cause.message);
    }
    free(folder);
    if (!m->engine)
        local_model_close(m);
    return m->engine != NULL;
}

void local_model_close(local_model *m)
{
    glim_close(m->engine);
    chat_template_close(m->template);
}
