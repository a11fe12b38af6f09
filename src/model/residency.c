#include "model/residency.h"

#include <math.h>
#include <stdlib.h>

enum {
    REVIEW_STEPS = 4,
    MOST_SWAPS = 32,       /* in one review, which then takes about as long as a step */
    REMEMBERED_USES = 256, /* of the average expert; beyond that, a layer's scores are halved */
};

/* The device's two tables, and their copies in pinned memory, have a row of `stride` for each layer. */
struct residency {
    const model_weights *weights;
    device *dev;
    void *spare;
    int32_t n_layers, n_experts, stride;
    int32_t *places, *host_places;
    uint32_t *uses, *host_uses;
    device_event *has_counted;

    uint32_t *counted; /* as of the review before */
    float *scores;
    int32_t n_steps, next_layer;
    expert_tallies tallies;
};

static size_t table_bytes(int32_t n_layers, const model_weights *weights)
{
    return (size_t)n_layers * (size_t)(weights->n_resident + weights->n_absent + 1) * sizeof(int32_t);
}

size_t residency_device_bytes(const model_config *config, const model_weights *weights)
{
    return 2 * table_bytes(config_count_layers(config), weights);
}

residency *residency_create(const model_config *config, const model_weights *weights, device *dev,
                            void *spare, error *err)
{
    residency *r = xmalloc(sizeof *r);
    int32_t n_experts = weights->n_resident + weights->n_absent;
    *r = (residency){weights, dev, spare, config_count_layers(config), n_experts, .stride = n_experts + 1};
    size_t n_bytes = table_bytes(r->n_layers, weights), count = n_bytes / sizeof *r->places;
    r->places = device_alloc(dev, 2 * n_bytes, err);
    r->host_places = r->places ? device_alloc_host(dev, 2 * n_bytes, err) : NULL;
    if (!r->host_places) {
        residency_free(r);
        return NULL;
    }
    r->uses = (uint32_t *)r->places + count, r->host_uses = (uint32_t *)r->host_places + count;
    for (size_t i = 0; i < count; i++)
        r->host_places[i] = (int32_t)(i % (size_t)r->stride), r->host_uses[i] = 0;
    device_upload(dev, r->places, r->host_places, 2 * n_bytes);
    r->has_counted = device_event_create(dev);
    device_event_record(dev, r->has_counted);
    r->counted = xcalloc(count, sizeof *r->counted);
    r->scores = xcalloc(count, sizeof *r->scores);
    return r;
}

void residency_free(residency *r)
{
    if (!r)
        return;
    device_free(r->dev, r->places);
    device_free_host(r->dev, r->host_places);
    device_event_free(r->dev, r->has_counted);
    free(r->counted);
    free(r->scores);
    free(r);
}

void residency_point(const residency *r, place_args *args)
{
    args->places = r->places + (ptrdiff_t)args->layer * r->stride;
    args->uses = r->uses + (ptrdiff_t)args->layer * r->stride;
}

/* The device's counts wrap around. */
static void take_counts(residency *r, int32_t layer)
{
    int32_t first = layer * r->stride, end = first + r->n_experts;
    float total = 0;
    for (int32_t i = first; i < end; i++) {
        uint32_t n_new = r->host_uses[i] - r->counted[i];
        r->tallies.n_uses += n_new;
        total += r->scores[i] += (float)n_new;
    }
    r->tallies.n_misses += r->host_uses[end] - r->counted[end];
    for (int32_t i = first; i < end && total > (float)(REMEMBERED_USES * r->n_experts); i++)
        r->scores[i] /= 2;
    memcpy(r->counted + first, r->host_uses + first, (size_t)r->stride * sizeof *r->counted);
}

static void exchange(const residency *r, const void *resident, const void *absent, size_t n_bytes)
{
    device_upload(r->dev, r->spare, absent, n_bytes);
    device_download(r->dev, (void *)absent, resident, n_bytes);
    device_copy(r->dev, (void *)resident, r->spare, n_bytes);
}

static void exchange_matrices(const residency *r, const matrix *arena, int32_t place, expert_pointers absent)
{
    size_t n_bytes = (size_t)(arena->n_out * format_row_bytes(arena->format, arena->n_in));
    size_t n_scales = (size_t)format_scale_count(arena->format, arena->n_out, arena->n_in);
    exchange(r, (const uint8_t *)arena->data + (size_t)place * n_bytes, absent.data, n_bytes);
    if (n_scales > 0)
        exchange(r, arena->scales + (size_t)place * n_scales, absent.scales, n_scales * sizeof(float));
}

static bool swap_best_pair(residency *r, int32_t layer)
{
    int32_t *places = r->host_places + (ptrdiff_t)layer * r->stride, n_resident = r->weights->n_resident;
    const float *scores = r->scores + (ptrdiff_t)layer * r->stride;
    int32_t coldest = NO_EXPERT, hottest = NO_EXPERT;
    for (int32_t i = 0; i < r->n_experts; i++) {
        if (places[i] < n_resident && (coldest == NO_EXPERT || scores[i] < scores[coldest]))
            coldest = i;
        if (places[i] >= n_resident && (hottest == NO_EXPERT || scores[i] > scores[hottest]))
            hottest = i;
    }
    /* Counts differ by chance as well, by about the root of their sum, and a swap costs as much as some
     * misses. */
    if (coldest == NO_EXPERT || hottest == NO_EXPERT ||
        scores[hottest] - scores[coldest] <= 4 * sqrtf(scores[hottest] + scores[coldest]) + 4)
        return false;

    const moe_weights *moe = &r->weights->layers[layer].moe;
    int32_t inside = places[coldest], outside = places[hottest] - n_resident;
    exchange_matrices(r, &moe->resident.gate.arena, inside, moe->absent.gate.table[outside]);
    exchange_matrices(r, &moe->resident.up.arena, inside, moe->absent.up.table[outside]);
    exchange_matrices(r, &moe->resident.down.arena, inside, moe->absent.down.table[outside]);
    places[coldest] = places[hottest], places[hottest] = inside;
    return true;
}

void residency_review(residency *r)
{
    error reported_with_the_step;
    if (++r->n_steps < REVIEW_STEPS || !device_event_wait(r->dev, r->has_counted, &reported_with_the_step))
        return;
    r->n_steps = 0;
    for (int32_t layer = 0; layer < r->n_layers; layer++)
        take_counts(r, layer);

    int32_t n_swaps = 0;
    for (int32_t n_settled = 0; n_swaps < MOST_SWAPS && n_settled < r->n_layers;
         r->next_layer = (r->next_layer + 1) % r->n_layers) {
        bool has_swapped = swap_best_pair(r, r->next_layer);
        n_swaps += has_swapped;
        n_settled = has_swapped ? 0 : n_settled + 1;
    }
    r->tallies.n_swaps += (uint64_t)n_swaps;
    size_t n_bytes = table_bytes(r->n_layers, r->weights);
    device_upload(r->dev, r->places, r->host_places, n_swaps > 0 ? n_bytes : 0);
    device_download(r->dev, r->host_uses, r->uses, n_bytes);
    device_event_record(r->dev, r->has_counted);
}

expert_tallies residency_tallies(const residency *r)
{
    return r->tallies;
}
