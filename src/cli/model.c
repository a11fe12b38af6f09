#include "cli/model.h"

#include "base/common.h"
#include "base/log.h"
#include "cli/selftest.h"
#include "model/config.h"

#include <stdlib.h>
#include <unistd.h>

typedef struct {
    local_model *model; /* null when only planning */
    const settings *settings;
} opening;

/* Comes before the weights, so that a fault in it does not wait for them. */
static bool open_template(const opening *o, const char *folder, error *err)
{
    if (!o->model || o->settings->engine.skip_tokenizer)
        return true;
    o->model->template = chat_template_open(folder, &o->settings->chat, err);
    return o->model->template != NULL;
}

static bool vet_before_download(void *user, const char *path, error *err)
{
    model_config config;
    return config_read(&config, path, err) && open_template(user, path, err);
}

static bool find_files(hub_copy *files, const opening *o, hub_depth depth, error *err)
{
    const settings *s = o->settings;
    const char *name = s->engine.model;
    if (access(name, F_OK) == 0 || !hub_is_id(name)) {
        if (s->revision)
            log_warning("--revision has no effect, since %s is a folder and not a Hub id", name);
        *files = (hub_copy){.path = xstrdup(name)};
        return open_template(o, name, err);
    }
    hub_request request = {
        .id = name,
        .revision = s->revision,
        .cache = s->download_folder,
        .depth = s->engine.load_format == GLIM_LOAD_DUMMY ? HUB_NO_WEIGHTS : depth,
        .needs_tokenizer = o->model && !s->engine.skip_tokenizer,
        .needs_mtp = s->engine.num_speculative_tokens > 0,
        .vet = vet_before_download,
        .user = (void *)o,
    };
    return hub_fetch(&request, files, err);
}

bool local_model_find_headers(hub_copy *files, const settings *s, error *err)
{
    return find_files(files, &(opening){NULL, s}, HUB_HEADERS, err);
}

bool local_model_open(local_model *m, const settings *s, error *err)
{
    *m = (local_model){0};
    hub_copy files;
    if (find_files(&files, &(opening){m, s}, HUB_WEIGHTS, err) && vouch_for_device(&s->engine, err)) {
        glim_options options = s->engine;
        options.model = files.path;
        glim_error cause;
        m->engine = glim_open(&options, &cause);
        if (!m->engine)
            fail(err, "%s", cause.message);
    }
    hub_release(&files);
    if (!m->engine)
        local_model_close(m);
    return m->engine != NULL;
}

void local_model_close(local_model *m)
{
    glim_close(m->engine);
    chat_template_close(m->template);
}
