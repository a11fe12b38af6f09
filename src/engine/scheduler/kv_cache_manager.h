/* Which pages and snapshots a running sequence holds: the cached prefix that it resumes from, the pages that
 * it grows into, and the snapshots of its recurrent state that it leaves for later prompts.
 *
 * A snapshot is as large as thousands of tokens of KV cache, so a sequence takes few. Each is at the last
 * page boundary before a place where another prompt is likely to differ: the end of the system prompt, where
 * this prompt left a cached one, where a waiting prompt leaves this one, the end of the prompt, the output's
 * first tool call, and the end of the output. The last of these moves on as the output grows. */
#pragma once

#include "engine/scheduler/scheduler_output.h"
#include "state/prefix_cache.h"

/* ---- Admission ---- */

/* How many of a waiting sequence's pages may come from the prefix cache. */
int32_t kv_cache_reusable_pages(const sequence *seq);
cache_match kv_cache_look_up(const prefix_cache *c, sequence *seq);
/* Whether enough pages are free for kv_cache_admit(). */
bool kv_cache_can_admit(const prefix_cache *c, const sequence *seq, cache_match match);
/* For a sequence that has just got its slot: resumes after the match, with pages for all its known inputs.
 * One with a remote prefill takes only the match's pages, since its slot's state is fetched. */
void kv_cache_admit(prefix_cache *c, sequence *seq, cache_match match);

/* The same two for a sequence that goes on from where `parent`, which has the same prompt, is now. It shares
 * the parent's full pages, and gets a copy of its last page and of its slot. */
bool kv_cache_can_fork(const prefix_cache *c, const sequence *seq, const sequence *parent);
void kv_cache_fork(prefix_cache *c, sequence *seq, const sequence *parent);

/* ---- Running ---- */

/* Takes all the pages that n_tokens still lack, or none. */
bool kv_cache_grow(prefix_cache *c, sequence *seq, int32_t n_tokens);
/* Gives an item the entries of its page table that have changed since its sequence last ran. */
void kv_cache_list_new_pages(scheduled_seq *item);
/* Gives an item that has none its snapshots, which may shorten it. The item holds them until it is published.
 * `awaited_boundary` is a position at which a waiting sequence wants one, or 0. */
void kv_cache_plan_snapshots(prefix_cache *c, scheduled_seq *item, int32_t awaited_boundary);
/* The position that a verification from `position` must not pass, since it cannot pause for a snapshot, or 0
 * if there is none. */
int32_t kv_cache_verify_boundary(const prefix_cache *c, const sequence *seq, int32_t position);
/* Enters an item's full pages and snapshots in the prefix cache. Call it for every item that was scheduled,
 * once its step has finished. */
void kv_cache_publish(prefix_cache *c, const scheduled_seq *item);
/* Gives back all that a sequence holds but its slot. What was published stays cached. */
void kv_cache_release(prefix_cache *c, sequence *seq);
