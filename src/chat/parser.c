/* The parser's state machine. parser/call_syntax.c decides what the tags of a call mean. */
#include "chat/parser.h"

#include "base/common.h"
#include "chat/conversation.h"
#include "chat/parser/call_syntax.h"

#include <string.h>

reasoning_state reasoning_state_after_prompt(const reply_format *format, const tokenizer *t,
                                             const token_list *prompt)
{
    if (!format->has_thinking)
        return REASONING_CLOSED;
    for (size_t i = prompt->count; i-- > 0;) {
        if (prompt->ids[i] == format->ids[TAG_THINK])
            return REASONING_OPEN;
        if (prompt->ids[i] == format->ids[TAG_THINK_END])
            return REASONING_CLOSED;
        if (tokenizer_is_special(t, prompt->ids[i])) /* the role marker that begins the turn */
            break;
    }
    return REASONING_UNDECIDED;
}

static void enter(reply_parser *p, parser_state state)
{
    p->state = state;
    buffer_truncate(&p->held, 0);
}

/* Moves to the start of the gap before a tag, dropping everything in between. */
static void skip_to_gap(reply_parser *p, size_t tag)
{
    p->next_tag = tag;
    p->n_parsed_bytes = markup_gap_start(&p->markup, tag);
}

/* Moves to a tag itself. */
static void skip_to_tag(reply_parser *p, size_t tag)
{
    p->next_tag = tag;
    p->n_parsed_bytes = markup_gap_end(&p->markup, tag);
}

/* ---- Adding text to the reply ---- */

static void extend_block(reply_parser *p, block_kind kind, span text)
{
    reply_block *block = reply_current_block(&p->reply, kind);
    buffer_append(&(block ? block : reply_open_block(&p->reply, kind))->text, text.data, text.length);
}

static void release_held_text(reply_parser *p)
{
    if (markup_trim(buffer_span(&p->held)).length > 0)
        extend_block(p, BLOCK_TEXT, buffer_span(&p->held));
    buffer_truncate(&p->held, 0);
}

/* Text opens no block while it may only be white space between two tags, or the name in a call whose opening
 * tag is missing. */
static void add_answer(reply_parser *p, span text)
{
    if (reply_current_block(&p->reply, BLOCK_TEXT)) {
        extend_block(p, BLOCK_TEXT, text);
        return;
    }
    buffer_append(&p->held, text.data, text.length);
    if (markup_trim(text).length > 0 && !syntax_may_be_tool_name(p, markup_trim(buffer_span(&p->held))))
        release_held_text(p);
}

static reply_block *current_call(const reply_parser *p)
{
    return &p->reply.blocks[p->reply.n_blocks - 1];
}

/* A string is passed on as it arrives. Any other value must be whole before its type can be checked. */
static void add_to_value(reply_parser *p, span text)
{
    buffer *out = &current_call(p)->text;
    buffer_append(&p->held, text.data, text.length);
    bool was_streamed = p->call.is_streamed;
    if (!was_streamed &&
        (p->call.is_repeated || !argument_is_surely_string(p->call.types, buffer_span(&p->held))))
        return;
    buffer quoted = {0};
    json_write_string(&quoted, buffer_span(&p->held));
    buffer_append(out, quoted.data + was_streamed, quoted.length - 1 - was_streamed);
    buffer_free(&quoted);
    buffer_truncate(&p->held, 0);
    p->call.is_streamed = true;
}

/* Adds the output up to a position to whatever is being parsed. */
static void take_text(reply_parser *p, size_t end)
{
    span text = {buffer_span(&p->markup.text).data + p->n_parsed_bytes, end - p->n_parsed_bytes};
    p->n_parsed_bytes = end;
    if (text.length == 0)
        return;
    if (p->state == IN_REASONING)
        extend_block(p, BLOCK_REASONING, text);
    else if (p->state == IN_VALUE)
        add_to_value(p, text);
    else
        add_answer(p, text);
}

static void take_tag_as_text(reply_parser *p)
{
    take_text(p, markup_gap_start(&p->markup, ++p->next_tag));
}

/* ---- Building a call ---- */

static void begin_value(reply_parser *p, span key, size_t next_tag)
{
    call_state *call = &p->call;
    buffer *out = &current_call(p)->text;
    syntax_clean_key(&call->key, key);
    const char *name = buffer_span(&call->key).data;
    call->types = argument_types_of(call->parameters, name);
    call->is_repeated = json_field(call->values, name) != NULL;
    call->is_streamed = false;
    call->has_quoted_tag = false;
    call->n_open_quotes = 0;
    if (!call->is_repeated) {
        buffer_append_text(out, out->length > 1 ? ", " : "");
        json_write_string(out, buffer_span(&call->key));
        buffer_append_text(out, ": ");
    }
    call->json_start = out->length;
    skip_to_gap(p, next_tag);
    enter(p, IN_VALUE);
}

static void begin_call(reply_parser *p, const call_start *start)
{
    reply_block *block = reply_open_block(&p->reply, BLOCK_CALL);
    buffer_append(&block->name, start->name.data, start->name.length);
    buffer_append_byte(&block->text, '{');
    block->n_whole_bytes = 1;
    p->call.parameters = json_field(conversation_find_tool(p->config->tools, start->name), "parameters");
    json_object_put(p->call.values);
    p->call.values = json_object_new_object();
    skip_to_tag(p, start->next);
    enter(p, IN_CALL);
    if (start->key.data)
        begin_value(p, start->key, start->next);
}

/* Leaves the arguments as unfinished JSON, which no client can take for a whole call. */
static void fail_call(reply_parser *p)
{
    current_call(p)->is_truncated = true;
    reply_close_block(&p->reply);
    enter(p, IN_FAILED_CALL);
}

/* A key may be repeated with the same value. With another, either choice would drop what the model wrote. */
static void end_repeated_value(reply_parser *p)
{
    buffer json = {0};
    argument_write(&json, p->call.types, buffer_span(&p->held));
    const json_object *first = json_field(p->call.values, buffer_span(&p->call.key).data);
    if (span_equal(json_span(first), buffer_span(&json)))
        enter(p, IN_CALL);
    else
        fail_call(p);
    buffer_free(&json);
}

static void end_value(reply_parser *p)
{
    reply_block *block = current_call(p);
    if (p->call.is_streamed)
        buffer_append_byte(&block->text, '"');
    else
        argument_write(&block->text, p->call.types, buffer_span(&p->held));
    block->n_whole_bytes = block->text.length;
    size_t start = p->call.json_start;
    json_object_object_add(
        p->call.values, buffer_span(&p->call.key).data,
        json_object_new_string_len(block->text.data + start, (int)(block->text.length - start)));
    enter(p, IN_CALL);
}

/* ---- Steps. Each decides about the next tag, and returns false if that has to wait for more output. ---- */

static bool step_in_value(reply_parser *p)
{
    value_tag_role role = syntax_classify_value_tag(p, p->next_tag);
    if (p->markup.needs_more)
        return false;
    if (role == VALUE_QUOTES_TAG) {
        reply_tag tag = p->markup.tags[p->next_tag].tag;
        p->call.has_quoted_tag = true;
        if (tag == TAG_VALUE)
            p->call.n_open_quotes++;
        else if (tag == TAG_VALUE_END && p->call.n_open_quotes > 0)
            p->call.n_open_quotes--;
        take_tag_as_text(p);
        return true;
    }
    if (role != VALUE_ENDS_BEFORE_TAG)
        skip_to_gap(p, p->next_tag + 1);
    if (role != VALUE_IGNORES_TAG)
        (p->call.is_repeated ? end_repeated_value : end_value)(p);
    return true;
}

static bool step_in_call(reply_parser *p)
{
    markup *m = &p->markup;
    bool skips_gap = p->n_parsed_bytes > markup_gap_start(m, p->next_tag);
    call_continuation found = syntax_find_continuation(p, p->next_tag, skips_gap);
    /* If the output was cut off, a doubtful end may have been a quotation inside a string. */
    bool is_doubtful_end = found.kind == NEXT_CALL_END && !found.is_certain && p->call.is_streamed;
    bool fails = found.kind == NEXT_UNREADABLE || found.kind == NEXT_CUT_OFF;
    bool is_cut_off = (fails || is_doubtful_end) && markup_is_truncated(m);
    if (m->needs_more)
        return false;
    if (fails || is_cut_off) {
        bool is_in_next_key = p->next_tag < m->n_tags && m->tags[p->next_tag].tag == TAG_KEY;
        if (is_cut_off && is_in_next_key) /* half a key is of no use as text */
            skip_to_tag(p, m->n_tags);
        fail_call(p);
    } else if (found.kind == NEXT_ARGUMENT) {
        begin_value(p, found.key, found.next);
    } else {
        buffer_append_byte(&current_call(p)->text, '}');
        reply_close_block(&p->reply);
        p->call.is_streamed = false;
        (found.next == p->next_tag ? skip_to_tag : skip_to_gap)(p, found.next);
        enter(p, p->config->ends_after_first_call ? AFTER_ONLY_CALL : IN_TEXT);
    }
    return true;
}

/* Whether the characters around a tag suggest that a sentence mentions it, as in "the `</think>` tag". */
static bool looks_quoted(markup *m, size_t i)
{
    char before = markup_byte_before(m, i);
    if (!before || !strchr(" `'\"(", before))
        return false;
    char after = markup_byte_after(m, i);
    return after && strchr(" `'\",.)", after);
}

/* The next </think> after the current tag that is not inside a call's value, or else the number of tags. */
static size_t find_think_end(reply_parser *p)
{
    markup *m = &p->markup;
    for (p->think_end_search = MAX(p->think_end_search, p->next_tag + 1);; p->think_end_search++) {
        size_t i = p->think_end_search;
        int tag = markup_tag_at(m, i);
        if (tag == END_OF_OUTPUT)
            return m->n_tags;
        if (tag == TAG_THINK_END && (!m->tags[i].is_in_value || !markup_has_spare_closer(m, i)))
            return i;
    }
}

/* The model may make a call without closing its reasoning, or close the reasoning only after the call. But if
 * it goes on reasoning and then answers, the call was only a draft. */
static bool call_ends_reasoning(reply_parser *p)
{
    markup *m = &p->markup;
    if (!syntax_find_call(p, p->next_tag).is_found || m->needs_more)
        return false;
    size_t end = find_think_end(p);
    bool follows_call = m->tags[end - 1].tag == TAG_CALL_END;
    if (end == m->n_tags)
        return !(markup_is_truncated(m) && follows_call && m->ends_in_text);
    return follows_call && !m->tags[end].follows_text && markup_adjacent_tag(m, end + 1) == END_OF_OUTPUT &&
           !markup_is_truncated(m);
}

static bool step_in_reasoning(reply_parser *p)
{
    markup *m = &p->markup;
    const markup_tag *tag = &m->tags[p->next_tag];
    bool ends = false;
    if (tag->tag == TAG_THINK_END)
        ends = !looks_quoted(m, p->next_tag) || find_think_end(p) == m->n_tags;
    else if (tag->tag == TAG_CALL)
        ends = call_ends_reasoning(p);
    if (m->needs_more)
        return false;
    if (ends) {
        p->reply.n_reasoning_tokens += tag->token_index - p->reasoning_start;
        reply_close_block(&p->reply);
        enter(p, IN_TEXT);
        if (tag->tag == TAG_THINK_END)
            skip_to_gap(p, p->next_tag + 1);
    } else if (tag->tag == TAG_THINK && !reply_current_block(&p->reply, BLOCK_REASONING)) {
        skip_to_gap(p, p->next_tag + 1); /* the prompt has opened the reasoning already */
    } else {
        take_tag_as_text(p);
    }
    return true;
}

/* Whether a tag outside any call is a slip, such as a doubled one, and not something that the answer
 * mentions. */
static bool is_stray_tag(reply_parser *p, size_t i)
{
    markup *m = &p->markup;
    const markup_tag *tag = &m->tags[i];
    if (tag->tag == TAG_THINK_END)
        return !looks_quoted(m, i);
    if (p->reply.n_calls > 0 && !tag->follows_text && !reply_current_block(&p->reply, BLOCK_TEXT) &&
        tag->tag == TAG_CALL_END)
        return true;
    return tag->tag == TAG_CALL && markup_adjacent_tag(m, i + 1) == TAG_CALL;
}

static bool step_in_text(reply_parser *p)
{
    markup *m = &p->markup;
    size_t i = p->next_tag;
    const markup_tag *tag = &m->tags[i];
    call_start unopened = syntax_find_unopened_call(p, i, !reply_current_block(&p->reply, BLOCK_TEXT));
    call_start start = unopened.is_found ? unopened : syntax_find_call(p, i);
    bool is_stray = !start.is_found && is_stray_tag(p, i);
    if (m->needs_more)
        return false;
    if (start.is_found) {
        if (!unopened.is_found)
            release_held_text(p);
        begin_call(p, &start);
    } else if (tag->tag == TAG_THINK && p->reply.n_blocks == 0 && !tag->follows_text) {
        p->reasoning_start = tag->token_index + 1;
        skip_to_gap(p, i + 1);
        enter(p, IN_REASONING);
    } else if (is_stray) {
        skip_to_gap(p, i + 1);
    } else {
        take_tag_as_text(p);
    }
    return true;
}

static bool step(reply_parser *p)
{
    p->markup.needs_more = false;
    if (p->state == AFTER_ONLY_CALL)
        return false;
    if (p->state == IN_CALL)
        return step_in_call(p);
    take_text(p, markup_gap_end(&p->markup, p->next_tag));
    if (p->next_tag == p->markup.n_tags)
        return false;
    switch (p->state) {
    case IN_REASONING:
        return step_in_reasoning(p);
    case IN_TEXT:
        return step_in_text(p);
    case IN_VALUE:
        return step_in_value(p);
    default:
        take_tag_as_text(p);
        return true;
    }
}

static void parse_available_output(reply_parser *p)
{
    while (step(p))
        continue;
    /* Reasoning tokens are counted as they come, for the running usage of a stream. */
    if (p->state == IN_REASONING) {
        size_t end = p->next_tag < p->markup.n_tags ? p->markup.tags[p->next_tag].token_index : p->n_tokens;
        p->reply.n_reasoning_tokens += end - p->reasoning_start;
        p->reasoning_start = end;
    }
}

/* ---- Receiving the engine's output ---- */

reply_parser reply_parser_new(const reply_parser_config *config)
{
    return (reply_parser){
        .config = config, .silent_id = -1, .state = config->starts_in_reasoning ? IN_REASONING : IN_TEXT};
}

void reply_parser_free(reply_parser *p)
{
    reply_free(&p->reply);
    token_list_free(&p->waiting_ids);
    token_list_free(&p->waiting_lengths);
    buffer_free(&p->waiting_text);
    markup_free(&p->markup);
    buffer_free(&p->held);
    buffer_free(&p->call.key);
    json_object_put(p->call.values);
}

/* N_TAGS for any other token. */
static reply_tag tag_of(const reply_parser_config *config, int32_t id)
{
    for (int tag = 0; tag < N_TAGS; tag++)
        if (config->format.ids[tag] == id &&
            (tag < TAG_CALL ? config->format.has_thinking : config->tools != NULL))
            return (reply_tag)tag;
    return N_TAGS;
}

static void append_token(reply_parser *p, int32_t id, span text)
{
    reply_tag tag = tag_of(p->config, id);
    bool is_tag = tag != N_TAGS && text.length >= strlen(reply_tag_text(tag));
    /* A tag's text may begin with U+FFFD, for an unfinished character before it. */
    markup_append_text(&p->markup,
                       (span){text.data, text.length - (is_tag ? strlen(reply_tag_text(tag)) : 0)});
    if (is_tag)
        markup_append_tag(&p->markup, tag, p->n_tokens);
    p->silent_id = text.length == 0 ? id : -1;
    p->n_tokens++;
}

static void remove_first(token_list *list, size_t count)
{
    list->count -= count;
    memmove(list->ids, list->ids + count, list->count * sizeof *list->ids);
}

/* Passes on the tokens whose text has all arrived. */
static void append_complete_tokens(reply_parser *p)
{
    span text = buffer_span(&p->waiting_text);
    size_t n_tokens = 0, n_bytes = 0;
    for (; n_tokens < p->waiting_ids.count; n_tokens++) {
        size_t length = (size_t)p->waiting_lengths.ids[n_tokens];
        if (length > text.length - n_bytes)
            break;
        append_token(p, p->waiting_ids.ids[n_tokens], (span){text.data + n_bytes, length});
        n_bytes += length;
    }
    if (n_tokens == 0)
        return;
    remove_first(&p->waiting_ids, n_tokens);
    remove_first(&p->waiting_lengths, n_tokens);
    if (n_bytes < text.length)
        memmove(p->waiting_text.data, text.data + n_bytes, text.length - n_bytes);
    buffer_truncate(&p->waiting_text, text.length - n_bytes);
}

void reply_parser_add_token(reply_parser *p, int32_t id, int32_t text_length)
{
    token_list_append(&p->waiting_ids, id);
    token_list_append(&p->waiting_lengths, text_length);
}

void reply_parser_add_text(reply_parser *p, span text)
{
    buffer_append(&p->waiting_text, text.data, text.length);
    append_complete_tokens(p);
    parse_available_output(p);
}

bool reply_parser_is_done(const reply_parser *p)
{
    return p->state == AFTER_ONLY_CALL;
}

void reply_parser_finish(reply_parser *p, bool is_truncated)
{
    append_complete_tokens(p);
    markup_append_text(&p->markup, buffer_span(&p->waiting_text));
    /* A stop string or a client's stop token truncates the output, unless it is </tool_call>. */
    int32_t stop_id = p->waiting_ids.count > 0 ? p->waiting_ids.ids[0] : p->silent_id;
    p->stopped_at_call_end = stop_id >= 0 && tag_of(p->config, stop_id) == TAG_CALL_END;
    is_truncated |= stop_id >= 0 && !tokenizer_is_special(p->config->tokenizer, stop_id);
    markup_finish(&p->markup, is_truncated && !p->stopped_at_call_end);
    parse_available_output(p);
    if (p->state == IN_VALUE)
        fail_call(p);
    else if (p->state == IN_TEXT && p->reply.n_calls == 0) /* an answer is a block even if it is blank */
        extend_block(p, BLOCK_TEXT, buffer_span(&p->held));
    else
        release_held_text(p);
    reply_close_block(&p->reply);
}
