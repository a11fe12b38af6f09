#include "cli/local_model.h"

#include "base/common.h"
#include "base/log.h"
#include "base/progress.h"
#include "cli/draft_files.h"
#include "cli/selftest.h"
#include "engine/engine.h"
#include "engine/speculation.h"
#include "model/loader/checkpoint_validation.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    local_model *model; /* null when only planning */
    const settings *settings;
    const host_hooks *hooks;
    hub_copy tokenizer;      /* its path is null unless the tokenizer comes from elsewhere than the model */
    const char *draft_model; /* its folder, or null */
} open_context;

/* The template is opened before the weights are loaded, so that an error in it is reported at once. */
static bool open_template(const open_context *o, const char *folder, error *err)
{
    if (!o->model || o->settings->engine.skip_tokenizer || o->settings->cluster.is_headless)
        return true;
    chat_template_close(o->model->template);
    o->model->template =
        chat_template_open(o->tokenizer.path ? o->tokenizer.path : folder, &o->settings->chat, err);
    return o->model->template != NULL;
}

static bool read_config(const open_context *o, model_config *config, const char *path, error *err)
{
    config_overrides overrides = worker_config_overrides(&o->settings->engine);
    return config_read_overridden(config, path, &overrides, err);
}

static bool validate_config(void *user, const char *path, error *err)
{
    const char *draft_model = ((const open_context *)user)->draft_model;
    model_config config;
    return read_config(user, &config, path, err) &&
           (!draft_model || draft_config_read(&config.draft, draft_model, &config.checkpoint, err)) &&
           open_template(user, path, err);
}

static bool validate_tensors(void *user, const char *path, error *err)
{
    const glim_options *options = &((const open_context *)user)->settings->engine;
    model_config config;
    if (!read_config(user, &config, path, err))
        return false;
    config.options.language_model_only = options->language_model_only;
    config.options.max_drafts = speculation_needs_mtp(options);
    config.options.mtp_file = options->mtp_file;
    return checkpoint_validate_headers(&config, path, err);
}

static bool is_on_hub(const char *name)
{
    return access(name, F_OK) != 0 && hub_is_id(name);
}

static bool find_tokenizer(open_context *o, error *err)
{
    const settings *s = o->settings;
    const char *name = s->engine.tokenizer ? s->engine.tokenizer : s->engine.model;
    bool is_the_models = strcmp(name, s->engine.model) == 0 && !s->tokenizer_revision;
    if (is_the_models || s->engine.skip_tokenizer || s->cluster.is_headless)
        return true;
    if (!is_on_hub(name)) {
        if (s->tokenizer_revision)
            log_warning("--tokenizer-revision has no effect, since %s is a folder and not a Hub id", name);
        o->tokenizer.path = xstrdup(name);
        return access(name, F_OK) == 0 || fail(err, "--tokenizer %s is neither a folder nor a Hub id", name);
    }
    hub_request request = {
        .id = name,
        .revision = s->tokenizer_revision,
        .cache = s->download_folder,
        .depth = HUB_TOKENIZER,
        .needs_tokenizer = true,
    };
    return hub_fetch(&request, &o->tokenizer, err) || error_prefix(err, "--tokenizer");
}

static bool find_files(hub_copy *files, const open_context *o, hub_depth depth, error *err)
{
    const settings *s = o->settings;
    const char *name = s->engine.model;
    if (!is_on_hub(name)) {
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
        .needs_tokenizer = o->model && !s->engine.skip_tokenizer && !o->tokenizer.path,
        .needs_mtp = speculation_needs_mtp(&s->engine),
        .needs_vision = !s->engine.language_model_only,
        .mtp_file = s->engine.mtp_file,
        .validate_config = validate_config,
        .validate_tensors = validate_tensors,
        .user = (void *)o,
    };
    return hub_fetch(&request, files, err);
}

bool local_model_find_headers(hub_copy *files, hub_copy *draft_files, const settings *s, error *err)
{
    return draft_files_find(draft_files, s, HUB_HEADERS, err) &&
           find_files(files, &(open_context){.settings = s, .draft_model = draft_files->path}, HUB_HEADERS,
                      err);
}

/* Runs a rank other than the first. If it fails, it reports the error to the first rank and exits. */
static void run_follower_and_exit(const glim_options *options, deployment *where, const host_hooks *hooks)
{
    error err;
    if (!selftest_at_startup(options, &err) || !engine_follow(options, where, &err))
        cluster_fail(where->site.ranks, err.message);
    cluster_shutdown(&where->site);
    if (hooks)
        hooks->before_exit(hooks->user);
    exit(EXIT_SUCCESS);
}

static bool start_rank(const open_context *o, const char *path, error *err)
{
    local_model *m = o->model;
    const settings *s = o->settings;
    glim_options options = s->engine;
    options.model = path;
    options.draft_model = o->draft_model;
    options.tokenizer = o->tokenizer.path;
    deployment where = {.site = m->site, .handovers = s->handovers, .kv_events = s->kv_events};
    const host_hooks *hooks = cluster_rank(m->site.ranks) % m->site.n_on_host == 0 ? o->hooks : NULL;
    if (hooks && !hooks->on_joined(hooks->user, &where, err)) {
        cluster_fail(m->site.ranks, err->message);
        return false;
    }
    if (cluster_rank(m->site.ranks) != LEADER)
        run_follower_and_exit(&options, &where, hooks);
    progress_set("planning memory", 0, 0);
    if (selftest_at_startup(&options, err) && (m->engine = engine_lead(&options, &where, err)))
        return true;
    cluster_fail(m->site.ranks, err->message);
    return false;
}

bool local_model_open(local_model *m, const settings *s, const host_hooks *hooks, error *err)
{
    *m = (local_model){0};
    if (!cluster_check_address(&s->cluster, err))
        return false;
    hub_copy files = {0}, draft_files = {0};
    bool ok = draft_files_find(&draft_files, s, HUB_WEIGHTS, err);
    open_context o = {.model = m, .settings = s, .hooks = hooks, .draft_model = draft_files.path};
    ok = ok && find_tokenizer(&o, err) && find_files(&files, &o, HUB_WEIGHTS, err) &&
         cluster_launch(&s->cluster, &m->site, err) && start_rank(&o, files.path, err);
    hub_release(&files);
    hub_release(&draft_files);
    hub_release(&o.tokenizer);
    if (!ok)
        local_model_close(m);
    return ok;
}

void local_model_close(local_model *m)
{
    glim_close(m->engine);
    cluster_shutdown(&m->site);
    chat_template_close(m->template);
}
