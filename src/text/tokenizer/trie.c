#include "text/tokenizer/trie.h"

#include "base/common.h"

#include <stdlib.h>

typedef struct trie_node {
    uint32_t child, sibling;
    int32_t id; /* of the token that ends here, or -1 */
    char byte;
    text_origin max_origin; /* of that token */
} trie_node;

void trie_add(trie *t, span text, int32_t id, text_origin max_origin)
{
    /* Grow first: the links below point into the array. */
    if (t->n_nodes + text.length >= t->capacity) {
        t->capacity = 2 * (t->n_nodes + text.length + 1);
        t->nodes = xrealloc(t->nodes, t->capacity, sizeof *t->nodes);
    }
    uint32_t *link = &t->roots[(uint8_t)text.data[0]];
    for (size_t at = 0; at < text.length; at++) {
        while (*link && t->nodes[*link].byte != text.data[at])
            link = &t->nodes[*link].sibling;
        if (!*link) {
            *link = (uint32_t)++t->n_nodes;
            t->nodes[*link] = (trie_node){.id = -1, .byte = text.data[at]};
        }
        if (at + 1 == text.length) {
            t->nodes[*link].id = id;
            t->nodes[*link].max_origin = max_origin;
        }
        link = &t->nodes[*link].child;
    }
}

void trie_free(trie *t)
{
    free(t->nodes);
}

trie_match trie_search(const trie *t, span text, const text_origin *origins, size_t from)
{
    trie_match match = {text.length, text.length, -1};
    for (size_t start = from; t->n_nodes > 0 && start < text.length && match.id < 0; start++) {
        uint32_t next = t->roots[(uint8_t)text.data[start]];
        text_origin least_trusted = ORIGIN_TEMPLATE;
        for (size_t at = start; next && at < text.length;) {
            const trie_node *node = &t->nodes[next];
            if (node->byte != text.data[at]) {
                next = node->sibling;
                continue;
            }
            if (origins)
                least_trusted = MAX(least_trusted, origins[at]);
            at++;
            if (node->id >= 0 && least_trusted <= node->max_origin)
                match = (trie_match){start, at, node->id};
            next = node->child;
        }
    }
    return match;
}
