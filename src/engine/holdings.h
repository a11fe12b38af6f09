/* What a running sequence holds of the cache: the prefix that it resumes from, the pages that it grows
 * into, and the snapshots that it leaves for later prompts.
 *
 * A snapshot is as large as thousands of tokens of pages, so there are three at most, each at the last page
 * boundary before a place where another prompt is likely to go its own way: where this prompt left a cached
 * one, its last token, and the output's. The last of these moves on as the output grows. */
#pragma once

#include "engine/step.h"
#include "state/prefix_cache.h"

/* Whether holdings_begin() has the pages it needs. */
bool holdings_can_begin(const prefix_cache *c, sequence *seq, cache_match *match);
/* For a sequence that has just got its slot: resumes after the match, with pages for all its known rows. */
void holdings_begin(prefix_cache *c, sequence *seq, cache_match match);
/* Takes all the pages that n_rows still lack, or none. */
bool holdings_grow(prefix_cache *c, sequence *seq, int32_t n_rows);
/* What was published stays cached. */
void holdings_end(prefix_cache *c, sequence *seq);

/* Gives an item its snapshots, which may shorten it. The item holds them until it is published. */
void holdings_plan_snapshots(prefix_cache *c, step_item *item);
/* The most rows from `position` that a round may have, since it cannot pause for a snapshot. */
int32_t holdings_round_limit(const prefix_cache *c, const sequence *seq, int32_t position);
/* For every item that was planned, once its results have come. */
void holdings_publish(prefix_cache *c, const step_item *item);
