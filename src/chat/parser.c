#include "chat/parser.h"

#include "base/common.h"
#include "chat/conversation.h"

#include <string.h>

thought_state thought_after(const reply_format *format, const tokenizer *t, const token_list *prompt)
{
    if (!format->has_thinking)
        return THOUGHT_NONE;
    for (size_t i = prompt->count; i-- > 0;) {
        if (prompt->ids[i] == format->ids[TAG_THINK])
            return THOUGHT_OPEN;
        if (prompt->ids[i] == format->ids[TAG_THINK_END])
            return THOUGHT_NONE;
        if (tokenizer_is_special(t, prompt->ids[i])) /* the turn begins here */
            break;
    }
    return THOUGHT_UNDECIDED;
}

static bool is_space(char byte)
{
    return byte == ' ' || (byte >= '\t' && byte <= '\r');
}

static span trimmed(span text)
{
    while (text.length > 0 && is_space(text.data[0]))
        text = (span){text.data + 1, text.length - 1};
    while (text.length > 0 && is_space(text.data[text.length - 1]))
        text.length--;
    return text;
}

static void enter(reply_parser *p, parser_state state)
{
    p->state = state;
    buffer_truncate(&p->held, 0);
}

/* ---- Reasoning and text ---- */

static void extend_block(reply_parser *p, block_kind kind, span text)
{
    reply_block *block = reply_current_block(&p->reply, kind);
    buffer_append(&(block ? block : reply_open_block(&p->reply, kind))->text, text.data, text.length);
}

/* White space alone opens no block, since it may only be the gap between two tags. */
static void add_answer(reply_parser *p, span text)
{
    buffer_append(&p->held, text.data, text.length);
    if (reply_current_block(&p->reply, BLOCK_TEXT) || trimmed(text).length > 0) {
        extend_block(p, BLOCK_TEXT, buffer_span(&p->held));
        buffer_truncate(&p->held, 0);
    }
}

/* ---- Calls ---- */

static reply_block *current_call(const reply_parser *p)
{
    return &p->reply.blocks[p->reply.n_blocks - 1];
}

static void give_up_call(reply_parser *p)
{
    extend_block(p, BLOCK_TEXT, span_of(tag_spelling(TAG_CALL)));
    extend_block(p, BLOCK_TEXT, buffer_span(&p->held));
    enter(p, IN_TEXT);
}

static void end_name(reply_parser *p)
{
    span name = trimmed(buffer_span(&p->held));
    const json_object *function = conversation_find_tool(p->setup->tools, name);
    if (!function) {
        give_up_call(p);
        return;
    }
    reply_block *call = reply_open_block(&p->reply, BLOCK_CALL);
    buffer_append(&call->name, name.data, name.length);
    buffer_append_byte(&call->text, '{');
    call->n_whole_bytes = 1;
    p->parameters = json_field(function, "parameters");
    enter(p, IN_CALL);
}

/* Appends JSON's escapes for the text, without the quotes. */
static void continue_string(reply_parser *p, span text)
{
    buffer_truncate(&p->held, 0);
    json_write_string(&p->held, text);
    buffer_append(&current_call(p)->text, p->held.data + 1, p->held.length - 2);
}

/* A string is passed on as it comes. Anything else must be whole before it can be checked. */
static void add_to_value(reply_parser *p, span text)
{
    buffer_append(&p->held, text.data, text.length);
    if (!argument_is_surely_string(p->types, buffer_span(&p->held)))
        return;
    buffer *out = &current_call(p)->text;
    json_write_string(out, buffer_span(&p->held));
    buffer_truncate(out, out->length - 1);
    enter(p, IN_STRING);
}

static void begin_value(reply_parser *p)
{
    reply_block *call = current_call(p);
    span key = trimmed(buffer_span(&p->held));
    if (call->text.length > 1)
        buffer_append_text(&call->text, ", ");
    /* A client sends its calls back, and no key that glim reads may hold a NUL. */
    buffer name = {0};
    for (size_t i = 0; i < key.length; i++)
        if (key.data[i] != '\0')
            buffer_append_byte(&name, key.data[i]);
    json_write_string(&call->text, buffer_span(&name));
    buffer_append_text(&call->text, ": ");
    p->types = argument_types_of(p->parameters, buffer_span(&name).data);
    buffer_free(&name);
    enter(p, IN_VALUE);
}

static void end_value(reply_parser *p)
{
    reply_block *call = current_call(p);
    if (p->state == IN_STRING)
        buffer_append_byte(&call->text, '"');
    else
        argument_write(&call->text, p->types, buffer_span(&p->held));
    call->n_whole_bytes = call->text.length;
    enter(p, IN_CALL);
}

static void end_call(reply_parser *p)
{
    buffer_append_byte(&current_call(p)->text, '}');
    reply_close_block(&p->reply);
    enter(p, IN_TEXT);
}

/* ---- The state machine ---- */

static void take_text(reply_parser *p, span text)
{
    if (text.length == 0)
        return;
    switch (p->state) {
    case IN_REASONING:
        extend_block(p, BLOCK_REASONING, text);
        break;
    case IN_TEXT:
        add_answer(p, text);
        break;
    case IN_NAME:
    case IN_KEY:
        buffer_append(&p->held, text.data, text.length);
        break;
    case IN_VALUE:
        add_to_value(p, text);
        break;
    case IN_STRING:
        continue_string(p, text);
        break;
    case IN_CALL: /* the gap between two tags */
        break;
    }
}

/* These return false for a tag that means nothing where it stands, and so is text. */

static bool take_tag_in_reasoning(reply_parser *p, reply_tag tag)
{
    if (tag == TAG_THINK_END || tag == TAG_CALL) {
        reply_close_block(&p->reply);
        enter(p, tag == TAG_CALL ? IN_NAME : IN_TEXT);
    }
    return p->state != IN_REASONING || tag == TAG_THINK;
}

static bool take_tag_in_text(reply_parser *p, reply_tag tag)
{
    if (tag == TAG_CALL || (tag == TAG_THINK && p->reply.n_blocks == 0))
        enter(p, tag == TAG_CALL ? IN_NAME : IN_REASONING);
    return p->state != IN_TEXT || tag == TAG_THINK_END;
}

static bool take_tag_in_call(reply_parser *p, reply_tag tag)
{
    if (tag == TAG_KEY)
        enter(p, IN_KEY);
    else if (tag == TAG_VALUE && p->state == IN_KEY)
        begin_value(p);
    else if (tag == TAG_CALL_END || tag == TAG_CALL)
        end_call(p);
    if (tag == TAG_CALL)
        enter(p, IN_NAME);
    return true;
}

static bool take_tag(reply_parser *p, reply_tag tag)
{
    switch (p->state) {
    case IN_REASONING:
        return take_tag_in_reasoning(p, tag);
    case IN_TEXT:
        return take_tag_in_text(p, tag);
    case IN_NAME:
        end_name(p);
        return take_tag(p, tag);
    case IN_CALL:
    case IN_KEY:
        return take_tag_in_call(p, tag);
    default:
        if (tag == TAG_VALUE_END)
            end_value(p);
        return tag == TAG_VALUE_END;
    }
}

/* N_TAGS for any other token. */
static reply_tag tag_of(const parser_setup *setup, int32_t id)
{
    for (int tag = 0; tag < N_TAGS; tag++)
        if (setup->format.ids[tag] == id &&
            (tag < TAG_CALL ? setup->format.has_thinking : setup->tools != NULL))
            return (reply_tag)tag;
    return N_TAGS;
}

static void take_token(reply_parser *p, int32_t id, span text)
{
    bool was_reasoning = p->state == IN_REASONING;
    reply_tag tag = tag_of(p->setup, id);
    if (tag != N_TAGS) {
        /* Before the tag's own text there may be U+FFFD, for a character that it broke off. */
        size_t n_before = text.length - MIN(text.length, strlen(tag_spelling(tag)));
        take_text(p, (span){text.data, n_before});
        text = (span){text.data + n_before, text.length - n_before};
    }
    if (tag == N_TAGS || !take_tag(p, tag))
        take_text(p, text);
    p->reply.n_reasoning_tokens += was_reasoning && p->state == IN_REASONING;
}

/* ---- Matching tokens with their text ---- */

reply_parser parser_new(const parser_setup *setup)
{
    return (reply_parser){
        .setup = setup,
        .state = setup->starts_in_reasoning ? IN_REASONING : IN_TEXT,
        .decoder = {.tokenizer = setup->tokenizer, .skip_special = setup->skips_special_tokens},
    };
}

void parser_free(reply_parser *p)
{
    reply_free(&p->reply);
    token_list_free(&p->waiting_ids);
    buffer_free(&p->waiting_text);
    buffer_free(&p->held);
    buffer_free(&p->decoded);
}

void parser_add_token(reply_parser *p, int32_t id)
{
    token_list_append(&p->waiting_ids, id);
}

void parser_add_text(reply_parser *p, span text)
{
    token_list *ids = &p->waiting_ids;
    buffer_append(&p->waiting_text, text.data, text.length);
    span rest = buffer_span(&p->waiting_text);
    size_t n_taken = 0;
    for (; n_taken < ids->count; n_taken++) {
        detokenizer decoder = p->decoder;
        buffer_truncate(&p->decoded, 0);
        detokenizer_push(&decoder, ids->ids[n_taken], &p->decoded);
        span own = buffer_span(&p->decoded);
        if (own.length > rest.length || memcmp(own.data, rest.data, own.length) != 0)
            break;
        p->decoder = decoder;
        take_token(p, ids->ids[n_taken], own);
        rest = (span){rest.data + own.length, rest.length - own.length};
    }
    if (n_taken == 0)
        return;
    ids->count -= n_taken;
    memmove(ids->ids, ids->ids + n_taken, ids->count * sizeof *ids->ids);
    if (rest.length > 0)
        memmove(p->waiting_text.data, rest.data, rest.length);
    buffer_truncate(&p->waiting_text, rest.length);
}

void parser_finish(reply_parser *p, bool is_cut)
{
    parser_add_text(p, span_of(""));
    take_text(p, buffer_span(&p->waiting_text));
    if (p->state == IN_NAME)
        (is_cut ? give_up_call : end_name)(p);
    if (p->state == IN_CALL && !is_cut)
        end_call(p);
    if (p->state >= IN_CALL)
        current_call(p)->is_cut = true;
    else if (p->state == IN_TEXT && p->reply.n_calls == 0) /* an answer, even if it is blank */
        extend_block(p, BLOCK_TEXT, buffer_span(&p->held));
    reply_close_block(&p->reply);
}
