#include "model/offload/expert_cache.h"

#include <math.h>
#include <stdlib.h>

enum {
    REVIEW_STEPS = 4,
    MAX_SWAPS = 32,        /* in one review, which then takes about as long as a step */
    REMEMBERED_USES = 256, /* of the average expert; beyond that, a layer's scores are halved */
};

/* `places` and `uses` (see place_args), and their copies in pinned memory, have a row of `stride` for each
 * layer. */
struct expert_cache {
    const model_weights *weights;
    device *dev;
    void *spare;
    int32_t n_layers, n_experts, stride;
    int32_t *places, *host_places;
    uint32_t *uses, *host_uses;
    device_event *has_counted;

    uint32_t *counted; /* host_uses as of the previous review */
    float *scores;
    int32_t n_steps, next_layer;
    expert_cache_stats stats;
};

static size_t table_bytes(int32_t n_layers, const model_weights *weights)
{
    return (size_t)n_layers * (size_t)(weights->n_resident + weights->n_offloaded + 1) * sizeof(int32_t);
}

size_t expert_cache_device_bytes(const model_config *config, const model_weights *weights)
{
    return 2 * table_bytes(config_count_layers(config), weights);
}

expert_cache *expert_cache_create(const model_config *config, const model_weights *weights, device *dev,
                                  void *spare, error *err)
{
    expert_cache *cache = xmalloc(sizeof *cache);
    int32_t n_experts = weights->n_resident + weights->n_offloaded;
    *cache =
        (expert_cache){weights, dev, spare, config_count_layers(config), n_experts, .stride = n_experts + 1};
    size_t n_bytes = table_bytes(cache->n_layers, weights), count = n_bytes / sizeof *cache->places;
    cache->places = device_alloc(dev, 2 * n_bytes, err);
    cache->host_places = cache->places ? device_alloc_host(dev, 2 * n_bytes, err) : NULL;
    if (!cache->host_places) {
        expert_cache_free(cache);
        return NULL;
    }
    cache->uses = (uint32_t *)cache->places + count,
    cache->host_uses = (uint32_t *)cache->host_places + count;
    for (size_t i = 0; i < count; i++)
        cache->host_places[i] = (int32_t)(i % (size_t)cache->stride), cache->host_uses[i] = 0;
    device_upload(dev, cache->places, cache->host_places, 2 * n_bytes);
    cache->has_counted = device_event_create(dev);
    device_event_record(dev, cache->has_counted);
    cache->counted = xcalloc(count, sizeof *cache->counted);
    cache->scores = xcalloc(count, sizeof *cache->scores);
    return cache;
}

void expert_cache_free(expert_cache *cache)
{
    if (!cache)
        return;
    device_free(cache->dev, cache->places);
    device_free_host(cache->dev, cache->host_places);
    device_event_free(cache->dev, cache->has_counted);
    free(cache->counted);
    free(cache->scores);
    free(cache);
}

void expert_cache_bind(const expert_cache *cache, place_args *args)
{
    args->places = cache->places + (ptrdiff_t)args->layer * cache->stride;
    args->uses = cache->uses + (ptrdiff_t)args->layer * cache->stride;
}

/* Adds the uses since the last review to the scores. The GPU's counters may wrap around. */
static void take_counts(expert_cache *cache, int32_t layer)
{
    int32_t first = layer * cache->stride, end = first + cache->n_experts;
    float total = 0;
    for (int32_t i = first; i < end; i++) {
        uint32_t n_new = cache->host_uses[i] - cache->counted[i];
        cache->stats.n_uses += n_new;
        total += cache->scores[i] += (float)n_new;
    }
    cache->stats.n_misses += cache->host_uses[end] - cache->counted[end];
    for (int32_t i = first; i < end && total > (float)(REMEMBERED_USES * cache->n_experts); i++)
        cache->scores[i] /= 2;
    memcpy(cache->counted + first, cache->host_uses + first, (size_t)cache->stride * sizeof *cache->counted);
}

static void exchange(const expert_cache *cache, const void *resident, const void *offloaded, size_t n_bytes)
{
    device_upload(cache->dev, cache->spare, offloaded, n_bytes);
    device_download(cache->dev, (void *)offloaded, resident, n_bytes);
    device_copy(cache->dev, (void *)resident, cache->spare, n_bytes);
}

static void exchange_matrices(const expert_cache *cache, const matrix *arena, int32_t place,
                              expert_pointers offloaded)
{
    size_t n_bytes = (size_t)(arena->n_out * format_row_bytes(arena->format, arena->n_in));
    size_t n_scales = (size_t)format_scale_count(arena->format, arena->n_out, arena->n_in);
    exchange(cache, (const uint8_t *)arena->data + (size_t)place * n_bytes, offloaded.data, n_bytes);
    if (n_scales > 0)
        exchange(cache, arena->scales + (size_t)place * n_scales, offloaded.scales, n_scales * sizeof(float));
}

static bool swap_best_pair(expert_cache *cache, int32_t layer)
{
    int32_t *places = cache->host_places + (ptrdiff_t)layer * cache->stride,
            n_resident = cache->weights->n_resident;
    const float *scores = cache->scores + (ptrdiff_t)layer * cache->stride;
    int32_t coldest = NO_EXPERT, hottest = NO_EXPERT;
    for (int32_t i = 0; i < cache->n_experts; i++) {
        if (places[i] < n_resident && (coldest == NO_EXPERT || scores[i] < scores[coldest]))
            coldest = i;
        if (places[i] >= n_resident && (hottest == NO_EXPERT || scores[i] > scores[hottest]))
            hottest = i;
    }
    /* Counts also differ by chance, by about the square root of their sum, and a swap costs as much as
     * several misses. So the difference must be clear. */
    if (coldest == NO_EXPERT || hottest == NO_EXPERT ||
        scores[hottest] - scores[coldest] <= 4 * sqrtf(scores[hottest] + scores[coldest]) + 4)
        return false;

    const moe_weights *moe = &cache->weights->layers[layer].moe;
    int32_t inside = places[coldest], outside = places[hottest] - n_resident;
    exchange_matrices(cache, &moe->resident.gate.arena, inside, moe->offloaded.gate.table[outside]);
    exchange_matrices(cache, &moe->resident.up.arena, inside, moe->offloaded.up.table[outside]);
    exchange_matrices(cache, &moe->resident.down.arena, inside, moe->offloaded.down.table[outside]);
    places[coldest] = places[hottest], places[hottest] = inside;
    return true;
}

void expert_cache_rebalance(expert_cache *cache)
{
    error reported_with_the_step;
    if (++cache->n_steps < REVIEW_STEPS ||
        !device_event_wait(cache->dev, cache->has_counted, &reported_with_the_step))
        return;
    cache->n_steps = 0;
    for (int32_t layer = 0; layer < cache->n_layers; layer++)
        take_counts(cache, layer);

    int32_t n_swaps = 0;
    for (int32_t n_settled = 0; n_swaps < MAX_SWAPS && n_settled < cache->n_layers;
         cache->next_layer = (cache->next_layer + 1) % cache->n_layers) {
        bool has_swapped = swap_best_pair(cache, cache->next_layer);
        n_swaps += has_swapped;
        n_settled = has_swapped ? 0 : n_settled + 1;
    }
    cache->stats.n_swaps += (uint64_t)n_swaps;
    size_t n_bytes = table_bytes(cache->n_layers, cache->weights);
    device_upload(cache->dev, cache->places, cache->host_places, n_swaps > 0 ? n_bytes : 0);
    device_download(cache->dev, cache->host_uses, cache->uses, n_bytes);
    device_event_record(cache->dev, cache->has_counted);
}

expert_cache_stats expert_cache_get_stats(const expert_cache *cache)
{
    return cache->stats;
}
