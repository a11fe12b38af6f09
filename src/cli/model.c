#include "cli/model.h"

#include "base/common.h"
#include "base/log.h"
#include "cli/selftest.h"
#include "engine/engine.h"

#include <stdlib.h>
#include <unistd.h>

typedef struct {
    local_model *model; /* null when only planning */
    const settings *settings;
} opening;

/* Comes before the weights, so that a fault in it does not wait for them. */
static bool open_template(const opening *o, const char *folder, error *err)
{
    if (!o->model || o->settings->engine.skip_tokenizer || o->settings->cluster.is_headless)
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

/* A rank that fails tells the leader, and is ended. */
static void follow_and_exit(const glim_options *options, deployment *where)
{
    error err;
    if (!vouch_for_device(options, &err) || !engine_follow(options, where, &err))
        cluster_fail(where->site.ranks, err.message);
    cluster_disband(&where->site);
    exit(EXIT_SUCCESS);
}

static bool take_part(local_model *m, const settings *s, const char *path, error *err)
{
    glim_options options = s->engine;
    options.model = path;
    deployment where = {m->site, s->handovers};
    if (cluster_rank(m->site.ranks) != LEADER)
        follow_and_exit(&options, &where);
    if (vouch_for_device(&options, err) && (m->engine = engine_lead(&options, &where, err)))
        return true;
    cluster_fail(m->site.ranks, err->message);
    return false;
}

bool local_model_open(local_model *m, const settings *s, error *err)
{
    *m = (local_model){0};
    hub_copy files;
    bool ok = find_files(&files, &(opening){m, s}, HUB_WEIGHTS, err) &&
              cluster_launch(&s->cluster, &m->site, err) && take_part(m, s, files.path, err);
    hub_release(&files);
    if (!ok)
        local_model_close(m);
    return ok;
}

void local_model_close(local_model *m)
{
    glim_close(m->engine);
    cluster_disband(&m->site);
    chat_template_close(m->template);
}
