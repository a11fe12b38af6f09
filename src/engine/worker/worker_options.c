/* Checking an engine's options, and turning them into the model's config and the limits of a step. */
#include "base/log.h"
#include "engine/speculation.h"
#include "engine/worker/worker_internal.h"

/* This is more than any device has memory for, and few enough that the dry run finds that out quickly. */
enum { MAX_STEP_TOKENS = 1 << 19 };
_Static_assert(MAX_STEP_TOKENS - 1 <= INT32_MAX / MAX_SEQUENCE_BIASES, "every slot's biases can be numbered");

/* A GPU needs large steps to be busy. A CPU gains nothing from them, and would keep streams waiting. */
static const runner_limits GPU_DEFAULTS = {.max_tokens = 8192, .max_seqs = 256};
static const runner_limits CPU_DEFAULTS = {.max_tokens = 1024, .max_seqs = 32};

static bool check_options(const glim_options *options, error *err)
{
    if (!options->model == !options->config_json)
        return fail(err, "give either a model's folder or the text of its config");
    if (options->config_json && !(options->load_format == GLIM_LOAD_DUMMY && options->skip_tokenizer))
        return fail(err, "a config alone needs dummy weights and no tokenizer");
    if (options->config_json && (options->hf_overrides || options->generation_config ||
                                 options->generation_overrides || options->image_processor_overrides))
        return fail(err, "overrides apply to a model's folder, and not to the text of a config");
    if (options->max_model_len < 0 || options->max_num_seqs < 0 || options->max_num_batched_tokens < 0 ||
        options->num_pages < 0 || options->disk_cache_bytes < 0 || options->host_experts < 0 ||
        options->kv_cache_bytes < 0)
        return fail(err, "no limit on tokens, sequences, pages, experts or bytes may be negative");
    if ((options->host_cache_bytes > 0 || options->disk_cache_folder) && options->disable_prefix_caching)
        return fail(err, "a cache in host memory or on disk needs prefix caching");
    if (!options->disk_cache_folder != (options->disk_cache_bytes == 0))
        return fail(err, "a disk cache needs both a folder and a size");
    if (options->max_num_seqs > MAX_STEP_TOKENS || options->max_num_batched_tokens > MAX_STEP_TOKENS)
        return fail(err, "max_num_seqs and max_num_batched_tokens may be at most %d", MAX_STEP_TOKENS);
    if (!(options->gpu_memory_utilization >= 0 && options->gpu_memory_utilization <= 1))
        return fail(err, "gpu_memory_utilization must be from 0 to 1, not %g",
                    options->gpu_memory_utilization);
    return true;
}

static cache_format cache_format_for(const glim_options *options)
{
    if (options->cache_dtype == GLIM_CACHE_FP8)
        return CACHE_FP8;
    bool is_narrower = options->cache_dtype == GLIM_CACHE_BFLOAT16 && options->dtype == GLIM_DTYPE_FLOAT32;
    return is_narrower ? CACHE_BF16 : CACHE_AS_ACTIVATIONS;
}

config_overrides worker_config_overrides(const glim_options *options)
{
    return (config_overrides){
        .generation_source = options->generation_config,
        .model = options->hf_overrides,
        .generation = options->generation_overrides,
        .image_processor = options->image_processor_overrides,
    };
}

bool worker_read_config(model_config *config, const glim_options *options, error *err)
{
    if (!check_options(options, err))
        return false;
    config_overrides overrides = worker_config_overrides(options);
    if (options->model ? !config_read_overridden(config, options->model, &overrides, err)
                       : !config_parse(config, span_of(options->config_json), err))
        return false;
    if (options->max_model_len > config->checkpoint.max_positions)
        return fail(err, "max_model_len is %d, but the model has only %d positions", options->max_model_len,
                    config->checkpoint.max_positions);
    config->options.is_deterministic = options->deterministic;
    config->options.language_model_only = options->language_model_only;
    config->options.quantises_to_fp8 = options->quantization == GLIM_QUANTIZE_FP8;
    config->options.cache = cache_format_for(options);
    if (config->options.cache == CACHE_FP8 && config_has_mixer(config, MIXER_GQA))
        return fail(err, "kv_cache_dtype is fp8, but %s has no FP8 cache",
                    config->checkpoint.architecture->name);
    if (config->options.cache == CACHE_BF16 && config_has_mixer(config, MIXER_GQA))
        return fail(err, "kv_cache_dtype is bfloat16, but the cache of %s has the activations' type",
                    config->checkpoint.architecture->name);
    config->options.misses = options->missed_experts == GLIM_MISSES_CPU   ? MISSES_ON_CPU
                             : options->missed_experts == GLIM_MISSES_GPU ? MISSES_ON_DEVICE
                                                                          : MISSES_AS_MEASURED;
    return speculation_configure(config, options, err);
}

runner_limits worker_settle_limits(const glim_options *options, const model_config *config, device_kind kind)
{
    runner_limits limits = kind == DEVICE_CPU ? CPU_DEFAULTS : GPU_DEFAULTS;

    limits.max_length =
        options->max_model_len > 0 ? options->max_model_len : config->checkpoint.max_positions;
    if (options->max_num_seqs > 0)
        limits.max_seqs = options->max_num_seqs;
    limits.max_tokens = options->max_num_batched_tokens > 0 ? options->max_num_batched_tokens
                                                            : MAX(limits.max_tokens, limits.max_seqs);
    if (limits.max_seqs > limits.max_tokens) {
        log_warning("max_num_seqs is lowered from %d to %d, since each sequence needs a token in every step",
                    limits.max_seqs, limits.max_tokens);
        limits.max_seqs = limits.max_tokens;
    }
    return limits;
}

bool worker_check_determinism(const worker *w, error *err)
{
    if (!w->config.options.is_deterministic)
        return true;
    if (w->site.place.pp_size > 1)
        return fail(err, "deterministic mode cannot be combined with --pipeline-parallel-size");
    if (w->site.place.tp_size > 1 || w->site.place.dp_size > 1)
        return fail(
            err, "deterministic mode needs one rank, since the order of an all-reduce depends on its size");
    if (w->handovers.is_producer || w->handovers.is_consumer)
        return fail(
            err,
            "deterministic mode allows no handovers, since a lost one is computed again in other chunks");
    if (w->weights->n_offloaded > 0)
        return fail(err, "deterministic mode needs all experts on the device, since those in host memory run "
                         "wherever the traffic has put them");
    return w->limits.max_tokens >= PREFILL_CHUNK_ALIGNMENT ||
           fail(err, "deterministic mode needs max_num_batched_tokens of at least %d",
                PREFILL_CHUNK_ALIGNMENT);
}

dtype worker_activations(const glim_options *options)
{
    return options->dtype == GLIM_DTYPE_FLOAT32 ? DTYPE_F32 : DTYPE_BF16;
}
