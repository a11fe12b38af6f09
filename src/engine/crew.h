/* How the leader's threads make the ranks of a group work, and how a rank obeys. Ranks keep nothing about
 * requests.
 *
 * On the CPU a rank works as it is told, and may wait for others meanwhile. So the leader's own rank must be
 * told last: it is within its group, and whoever tells several groups at once takes them by falling number.
 */
#pragma once

#include "engine/loaded_model.h"

typedef enum {
    CREW_FORWARD, /* an order */
    CREW_CHOOSE,  /* its masks */
    CREW_COLLECT, /* these two are answered by the group's first rank, as the runner's functions do */
    CREW_READ_DRAFTS,
    CREW_COPY,  /* state_copy entries */
    CREW_OFFER, /* these two have a consignment, and then its pages */
    CREW_FETCH,
    CREW_DISMISS,
} crew_command;

/* A failure shows in the cluster's health. */
void crew_tell(const loaded_model *model, int32_t group, crew_command command, span payload);
/* Replaces what `answer` holds. False if the cluster has failed, whose numbers may then be wrong. */
bool crew_ask(const loaded_model *model, int32_t group, crew_command command, buffer *answer);
/* Returns once no rank's device has work left, so that all may unload. */
void crew_dismiss(const loaded_model *model);

/* All that a rank other than the leader does, until it is dismissed. */
void crew_follow(const loaded_model *model);
