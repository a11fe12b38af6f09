#include "cli/draft_files.h"

#include "model/loader/checkpoint_validation.h"

#include <unistd.h>

static bool validate_config(void *user, const char *path, error *err)
{
    (void)user;
    draft_config draft;
    return draft_config_read(&draft, path, NULL, err);
}

static bool validate_tensors(void *user, const char *path, error *err)
{
    (void)user;
    model_config target = {0};
    if (!draft_config_read(&target.draft, path, NULL, err))
        return false;
    const model_config config = config_of_draft_model(&target);
    return checkpoint_validate_headers(&config, path, err);
}

bool draft_files_find(hub_copy *files, const settings *s, hub_depth depth, error *err)
{
    const char *name = s->engine.draft_model;
    *files = (hub_copy){0};
    if (!name)
        return true;
    if (access(name, F_OK) == 0) {
        files->path = xstrdup(name);
        return true;
    }
    if (!hub_is_id(name))
        return fail(err, "the draft model %s is neither a folder nor a Hub id", name);
    hub_request request = {
        .id = name,
        .revision = s->draft_revision,
        .cache = s->download_folder,
        .depth = s->engine.load_format == GLIM_LOAD_DUMMY ? HUB_NO_WEIGHTS : depth,
        .validate_config = validate_config,
        .validate_tensors = validate_tensors,
    };
    return hub_fetch(&request, files, err);
}
