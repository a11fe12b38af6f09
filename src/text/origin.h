/* Who wrote a byte of a prompt. The template engine tracks this through every string operation, and the
 * tokenizer uses it to decide which added tokens it may recognise. It is what stops a message or a tool
 * result from forging a turn by spelling out <|assistant|>. */
#pragma once

#include <stdint.h>

/* From the most trusted to the least. */
enum {
    ORIGIN_TEMPLATE, /* the template or the operator: may spell any added token */
    ORIGIN_MESSAGE,  /* a request: may spell tags such as <think>, but no role, end or media marker */
    ORIGIN_TOOL,     /* a tool's result or definition: may spell no added token */
};
typedef uint8_t text_origin;
