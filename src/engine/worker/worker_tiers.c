/* Setting up the prefix cache's lower tiers, in host memory and on the disk. */
#include "commit.h"
#include "engine/worker/worker_internal.h"
#include "state/kv_pack.h"

/* A hash of everything besides its key that decides a block's bytes. The key covers the tokens, the images
 * and the cache_salt. Deterministic mode promises the bits of a cold run, which also depend on the build and
 * the kernels. */
static block_hash store_id_of(const worker *w, const glim_options *options)
{
    const parallel_config *parallel = &w->config.parallel;
    buffer text = {0};
    buffer_append(&text, &w->fingerprint, sizeof w->fingerprint);
    state_layout_describe(runner_state(w->runner)->layout, &text);
    buffer_printf(&text, "|tp %d of %d|fp8 %d|mtp %d|dummy %d", parallel->tp_rank, parallel->tp_size,
                  w->config.options.quantises_to_fp8, config_has_mtp(&w->config),
                  options->load_format == GLIM_LOAD_DUMMY);
    if (parallel->dcp_size > 1)
        buffer_printf(&text, "|dcp %d", parallel->dcp_size);
    /* The fingerprint leaves out the vision encoder's settings, on which the state of an image depends. */
    if (options->hf_overrides && strstr(options->hf_overrides, "vision_config"))
        buffer_printf(&text, "|%s", options->hf_overrides);
    if (w->config.options.is_deterministic)
        buffer_printf(&text, "|deterministic|%s|%s|%s|%s", glim_version(), GLIM_COMMIT, w->supply.device.name,
                      options->kernels ? options->kernels : "");
    block_hash id = block_hash_of_salt(buffer_span(&text));
    buffer_free(&text);
    return id;
}

bool worker_open_disk_cache(worker *w, const glim_options *options, error *err)
{
    if (w->plan.n_disk_pages == 0)
        return true;
    w->disk = disk_cache_open(&(disk_cache_options){.folder = options->disk_cache_folder,
                                                    .rank = cluster_rank(w->site.ranks),
                                                    .store_id = store_id_of(w, options),
                                                    .page_bytes = w->needs.page_bytes,
                                                    .snapshot_bytes = w->needs.slot_bytes,
                                                    .n_pages = w->plan.n_disk_pages,
                                                    .n_snapshots = w->plan.n_disk_snapshots},
                              err);
    return w->disk != NULL;
}

bool worker_start_offloader(worker *w, error *err)
{
    if (w->plan.n_host_pages == 0)
        return true;
    host_cache *host = host_cache_create(dispatcher_device(w->ops), runner_state(w->runner),
                                         w->plan.n_host_pages, w->plan.n_host_snapshots, err);
    if (host)
        w->offloader = kv_offloader_start(host, w->disk, w->site.ranks, w->config.parallel.dp_rank, err);
    return w->offloader != NULL;
}
