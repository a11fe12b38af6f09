/* The model's output so far, as text with the positions of its tags, and lookahead over it.
 *
 * Tags are numbered from 0. "Gap i" is the text before tag i, back to the previous tag. The gap after the
 * last tag has the next number, and the tag at that position reads as END_OF_OUTPUT.
 *
 * A question whose answer could change with more output sets `needs_more`. The parser is therefore written as
 * if it had the whole output: it clears the flag, makes a decision, and acts on it only if the flag is still
 * clear. */
#pragma once

#include "text/reply_format.h"

/* What the lookahead functions may return besides a reply_tag. */
enum { END_OF_OUTPUT = N_TAGS, SOME_TEXT };

typedef struct {
    reply_tag tag;
    size_t start; /* in bytes */
    size_t token_index;
    bool follows_text;     /* its gap is not all white space */
    bool is_in_value;      /* the last <arg_value> before it has not been closed */
    bool has_spare_closer; /* set by markup_finish() */
} markup_tag;

/* Starts zeroed. */
typedef struct {
    buffer text; /* the tags' own text included */
    markup_tag *tags;
    size_t n_tags, capacity;
    bool ends_in_text, ends_in_value; /* follows_text and is_in_value for the next tag */
    bool is_finished, is_truncated;
    bool needs_more;
} markup;

void markup_free(markup *m);
void markup_append_text(markup *m, span text);
void markup_append_tag(markup *m, reply_tag tag, size_t token_index);
void markup_finish(markup *m, bool is_truncated);

/* Where a gap begins and ends in the text so far. These two never set needs_more. */
size_t markup_gap_start(const markup *m, size_t i);
size_t markup_gap_end(const markup *m, size_t i);

/* Tag i, or END_OF_OUTPUT. */
int markup_tag_at(markup *m, size_t i);
/* The same, but SOME_TEXT if anything other than white space comes first. */
int markup_adjacent_tag(markup *m, size_t i);
/* Gap i without the white space around it. */
span markup_gap(markup *m, size_t i);
/* The same if the gap is short enough to be a name or a key, and otherwise empty. */
span markup_short_gap(markup *m, size_t i);
/* The byte before or after tag i, or 0 at either end of the output. */
char markup_byte_before(const markup *m, size_t i);
char markup_byte_after(markup *m, size_t i);

/* Whether, from tag i on, some </arg_value> lies outside every argument. An <arg_value> begins an argument
 * only after a key. */
bool markup_has_spare_closer(markup *m, size_t i);
bool markup_is_truncated(markup *m);

/* Removes ASCII white space from both ends. */
span markup_trim(span text);
