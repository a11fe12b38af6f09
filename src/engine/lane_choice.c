#include "engine/lane_choice.h"

/* A lane is much busier with so many more requests than one and a half times the least. */
enum { TOLERATED_REQUESTS = 4 };

typedef struct {
    uint32_t place, tag;
} prefix_name;

static prefix_name name_of(const prefix_key *key)
{
    prefix_name name;
    memcpy(&name, key->bytes, sizeof name);
    name.place %= REMEMBERED_PREFIXES;
    return name;
}

/* The one that last had at least half of the prompt's pages, or -1. */
static int32_t likely_holder(const lane_memory *memory, const sequence *seq)
{
    for (int32_t page = seq->n_keys - 1; page >= 0 && 2 * (page + 1) >= seq->n_keys; page--) {
        prefix_name name = name_of(&seq->keys[page]);
        if (memory->prefixes[name.place].tag == name.tag)
            return memory->prefixes[name.place].lane - 1;
    }
    return -1;
}

int32_t choose_lane(lane_memory *memory, const sequence *seq, const int32_t *loads, int32_t n_lanes,
                    int32_t demanded)
{
    /* Lanes that are equally busy take turns. */
    int32_t lightest = (memory->latest + 1) % n_lanes, holder = likely_holder(memory, seq);
    for (int32_t i = 1; i < n_lanes; i++)
        if (loads[(memory->latest + 1 + i) % n_lanes] < loads[lightest])
            lightest = (memory->latest + 1 + i) % n_lanes;
    bool may_hold = holder >= 0 && loads[holder] <= 3 * loads[lightest] / 2 + TOLERATED_REQUESTS;
    memory->latest = demanded > 0 ? demanded - 1 : may_hold ? holder : lightest;
    for (int32_t page = 0; page < seq->n_keys; page++) {
        prefix_name name = name_of(&seq->keys[page]);
        memory->prefixes[name.place].tag = name.tag, memory->prefixes[name.place].lane = memory->latest + 1;
    }
    return memory->latest;
}
