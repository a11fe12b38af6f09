#include "engine/request/call_tracker.h"

#include <ctype.h>
#include <string.h>

/* The APIs allow names of 64 or 128 bytes. The limit ends the doubt in prose that has no spaces. */
enum { MAX_NAME_BYTES = 256 };

call_tracker call_tracker_new(const tokenizer *t, int32_t opening_id)
{
    reply_format format = t ? reply_format_from_vocabulary(t) : (reply_format){0};
    bool is_known = format.has_calls && format.ids[TAG_CALL] == opening_id;
    return is_known ? (call_tracker){.tokenizer = t, .format = format} : (call_tracker){0};
}

static bool may_be_in_name(span text)
{
    for (size_t i = 0; i < text.length; i++) {
        unsigned char byte = (unsigned char)text.data[i];
        if (byte < 0x80 && !isalnum(byte) && !(byte && strchr("_-.:/\n", byte)))
            return false;
    }
    return text.length > 0;
}

static bool is_white_space(span text)
{
    for (size_t i = 0; i < text.length; i++)
        if (!isspace((unsigned char)text.data[i]))
            return false;
    return text.length > 0;
}

static call_position advance_in_name(call_tracker *tracker, int32_t id)
{
    const int32_t *ids = tracker->format.ids;
    if (tracker->n_name_bytes > 0 && id == ids[TAG_CALL_END])
        return CALL_JUST_ENDED;
    if (tracker->n_name_bytes > 0 && (id == ids[TAG_KEY] || id == ids[TAG_KEY_END]))
        return CALL_IN_ARGUMENTS;
    span text = tokenizer_bytes(tracker->tokenizer, id);
    tracker->n_name_bytes += text.length;
    return may_be_in_name(text) && tracker->n_name_bytes <= MAX_NAME_BYTES ? CALL_IN_NAME : CALL_OUTSIDE;
}

static call_position next_position(call_tracker *tracker, int32_t id)
{
    const int32_t *ids = tracker->format.ids;
    if (tracker->position == CALL_IN_VALUE)
        return id == ids[TAG_VALUE_END] ? CALL_IN_ARGUMENTS : CALL_IN_VALUE;
    if (id == ids[TAG_CALL]) {
        tracker->n_name_bytes = 0;
        return CALL_IN_NAME;
    }
    switch (tracker->position) {
    case CALL_IN_NAME:
        return advance_in_name(tracker, id);
    case CALL_IN_ARGUMENTS:
        if (id == ids[TAG_CALL_END])
            return CALL_JUST_ENDED;
        return id == ids[TAG_VALUE] ? CALL_IN_VALUE : CALL_IN_ARGUMENTS;
    case CALL_JUST_ENDED:
        return is_white_space(tokenizer_bytes(tracker->tokenizer, id)) ? CALL_JUST_ENDED : CALL_OUTSIDE;
    default:
        return CALL_OUTSIDE;
    }
}

void call_tracker_advance(call_tracker *tracker, int32_t id)
{
    if (call_tracker_is_on(tracker))
        tracker->position = next_position(tracker, id);
}
