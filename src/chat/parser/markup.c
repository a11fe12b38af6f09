#include "chat/parser/markup.h"

#include "base/common.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_SHORT_GAP_BYTES = 512 };

static bool is_space(char byte)
{
    return byte == ' ' || (byte >= '\t' && byte <= '\r');
}

span markup_trim(span text)
{
    while (text.length > 0 && is_space(text.data[0]))
        text = (span){text.data + 1, text.length - 1};
    while (text.length > 0 && is_space(text.data[text.length - 1]))
        text.length--;
    return text;
}

void markup_free(markup *m)
{
    buffer_free(&m->text);
    free(m->tags);
}

void markup_append_text(markup *m, span text)
{
    buffer_append(&m->text, text.data, text.length);
    m->ends_in_text |= markup_trim(text).length > 0;
}

void markup_append_tag(markup *m, reply_tag tag, size_t token_index)
{
    if (m->n_tags == m->capacity) {
        m->capacity = MAX(2 * m->capacity, 4);
        m->tags = xrealloc(m->tags, m->capacity, sizeof *m->tags);
    }
    m->tags[m->n_tags++] = (markup_tag){
        .tag = tag,
        .start = m->text.length,
        .token_index = token_index,
        .follows_text = m->ends_in_text,
        .is_in_value = m->ends_in_value,
    };
    buffer_append_text(&m->text, reply_tag_text(tag));
    m->ends_in_text = false;
    if (tag == TAG_VALUE || tag == TAG_VALUE_END)
        m->ends_in_value = tag == TAG_VALUE;
}

/* Whether <arg_value> i comes after a key, though one of the key's tags may be missing or wrong. */
static bool follows_key(const markup *m, size_t i)
{
    const markup_tag *tags = m->tags;
    if (i == 0)
        return false;
    if (tags[i].follows_text)
        return tags[i - 1].tag == TAG_KEY;
    return tags[i - 1].follows_text &&
           (tags[i - 1].tag == TAG_KEY_END || (i > 1 && tags[i - 2].tag == TAG_KEY));
}

void markup_finish(markup *m, bool is_truncated)
{
    m->is_finished = true;
    m->is_truncated = is_truncated;
    size_t *closers = xcalloc(m->n_tags + 1, sizeof *closers),
           n_closers = 0; /* a stack of the unmatched ones */
    for (size_t i = m->n_tags; i-- > 0;) {
        markup_tag *tag = &m->tags[i];
        size_t next = i + 1;
        if (tag->tag == TAG_VALUE_END)
            closers[n_closers++] = i;
        if (tag->tag == TAG_VALUE) {
            size_t closer = n_closers > 0 ? closers[--n_closers] : m->n_tags;
            if (follows_key(m, i))
                next = closer + 1;
        }
        tag->has_spare_closer =
            tag->tag == TAG_VALUE_END || (next < m->n_tags && m->tags[next].has_spare_closer);
    }
    free(closers);
}

size_t markup_gap_start(const markup *m, size_t i)
{
    if (i > m->n_tags)
        return m->text.length;
    return i == 0 ? 0 : m->tags[i - 1].start + strlen(reply_tag_text(m->tags[i - 1].tag));
}

size_t markup_gap_end(const markup *m, size_t i)
{
    return i < m->n_tags ? m->tags[i].start : m->text.length;
}

static void need_the_end(markup *m)
{
    m->needs_more |= !m->is_finished;
}

int markup_tag_at(markup *m, size_t i)
{
    if (i < m->n_tags)
        return (int)m->tags[i].tag;
    need_the_end(m);
    return END_OF_OUTPUT;
}

int markup_adjacent_tag(markup *m, size_t i)
{
    bool follows_text = i < m->n_tags ? m->tags[i].follows_text : i == m->n_tags && m->ends_in_text;
    return follows_text ? SOME_TEXT : markup_tag_at(m, i);
}

span markup_gap(markup *m, size_t i)
{
    if (i >= m->n_tags && !m->is_finished) {
        m->needs_more = true;
        return span_of("");
    }
    size_t start = markup_gap_start(m, i);
    return markup_trim((span){buffer_span(&m->text).data + start, markup_gap_end(m, i) - start});
}

span markup_short_gap(markup *m, size_t i)
{
    return markup_gap_end(m, i) - markup_gap_start(m, i) > MAX_SHORT_GAP_BYTES ? span_of("")
                                                                               : markup_gap(m, i);
}

char markup_byte_before(const markup *m, size_t i)
{
    return m->tags[i].start > 0 ? m->text.data[m->tags[i].start - 1] : '\0';
}

char markup_byte_after(markup *m, size_t i)
{
    size_t at = markup_gap_start(m, i + 1);
    if (at == m->text.length)
        need_the_end(m);
    return buffer_span(&m->text).data[at];
}

bool markup_has_spare_closer(markup *m, size_t i)
{
    need_the_end(m);
    return i < m->n_tags && m->tags[i].has_spare_closer;
}

bool markup_is_truncated(markup *m)
{
    need_the_end(m);
    return m->is_truncated;
}
