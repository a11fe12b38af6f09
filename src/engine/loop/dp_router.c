#include "engine/loop/dp_router.h"

/* A replica is too busy once it has more than 1.5 times the least busy one's requests, plus this many. */
enum { TOLERATED_REQUESTS = 4 };

typedef struct {
    uint32_t place, tag;
} prefix_name;

static prefix_name name_of(const block_hash *key)
{
    prefix_name name;
    memcpy(&name, key->bytes, sizeof name);
    name.place %= REMEMBERED_PREFIXES;
    return name;
}

/* The replica that last got at least half of the prompt's pages, or -1. */
static int32_t likely_holder(const prefix_affinity *memory, const sequence *seq)
{
    for (int32_t page = seq->n_keys - 1; page >= 0 && 2 * (page + 1) >= seq->n_keys; page--) {
        prefix_name name = name_of(&seq->keys[page]);
        if (memory->prefixes[name.place].tag == name.tag)
            return memory->prefixes[name.place].replica - 1;
    }
    return -1;
}

int32_t dp_router_choose(prefix_affinity *memory, const sequence *seq, const int32_t *loads, int32_t first,
                         int32_t n_replicas)
{
    /* Replicas that are equally busy take turns. */
    int32_t lightest = -1, holder = likely_holder(memory, seq);
    for (int32_t i = 1; i <= n_replicas; i++) {
        int32_t next = first + (memory->latest[first] + i) % n_replicas;
        if (lightest < 0 || loads[next] < loads[lightest])
            lightest = next;
    }
    bool may_hold = holder >= first && holder < first + n_replicas &&
                    loads[holder] <= 3 * loads[lightest] / 2 + TOLERATED_REQUESTS;
    int32_t chosen = may_hold ? holder : lightest;
    memory->latest[first] = chosen - first;
    for (int32_t page = 0; page < seq->n_keys; page++) {
        prefix_name name = name_of(&seq->keys[page]);
        memory->prefixes[name.place].tag = name.tag;
        memory->prefixes[name.place].replica = chosen + 1;
    }
    return chosen;
}
