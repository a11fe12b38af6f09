#include "chat/reply.h"

#include "base/common.h"

#include <stdlib.h>

void reply_free(reply *r)
{
    for (size_t i = 0; i < r->n_blocks; i++) {
        buffer_free(&r->blocks[i].text);
        buffer_free(&r->blocks[i].name);
    }
    free(r->blocks);
}

reply_block *reply_open_block(reply *r, block_kind kind)
{
    reply_close_block(r);
    if (r->n_blocks == r->capacity) {
        r->capacity = MAX(2 * r->capacity, 4);
        r->blocks = xrealloc(r->blocks, r->capacity, sizeof *r->blocks);
    }
    reply_block *block = &r->blocks[r->n_blocks++];
    *block = (reply_block){.kind = kind, .call_index = r->n_calls};
    r->n_calls += kind == BLOCK_CALL;
    return block;
}

reply_block *reply_current_block(const reply *r, block_kind kind)
{
    reply_block *last = r->n_blocks > 0 ? &r->blocks[r->n_blocks - 1] : NULL;
    return last && !last->is_closed && last->kind == kind ? last : NULL;
}

void reply_close_block(reply *r)
{
    if (r->n_blocks > 0)
        r->blocks[r->n_blocks - 1].is_closed = true;
}

bool reply_calls_tools(const reply *r)
{
    for (size_t i = 0; i < r->n_blocks; i++)
        if (r->blocks[i].kind == BLOCK_CALL && !r->blocks[i].is_truncated)
            return true;
    return false;
}

bool reply_has_truncated_call(const reply *r)
{
    for (size_t i = 0; i < r->n_blocks; i++)
        if (r->blocks[i].is_truncated)
            return true;
    return false;
}

bool reply_read(const reply *r, reply_cursor *cursor, reply_change *change)
{
    if (cursor->index == r->n_blocks)
        return false;
    const reply_block *block = &r->blocks[cursor->index];
    span text = buffer_span(&block->text);
    *change = (reply_change){
        .block = block,
        .index = cursor->index,
        .text = {text.data + cursor->n_bytes, text.length - cursor->n_bytes},
        .begins = !cursor->has_begun,
        .ends = block->is_closed,
    };
    *cursor = block->is_closed ? (reply_cursor){.index = cursor->index + 1}
                               : (reply_cursor){cursor->index, text.length, true};
    return change->begins || change->ends || change->text.length > 0;
}
