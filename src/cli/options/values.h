/* Turns an option's words into its field of the settings. */
#pragma once

#include "cli/options/table.h"

void settings_set_defaults(settings *s);

/* These return memory that lasts until settings_free(). The first takes ownership of the caller's. */
void *settings_own(settings *s, void *memory);
word_list settings_own_words(settings *s, size_t count);
char *settings_own_json(settings *s, const json_object *value);

/* One of YAML's spellings of true and false. */
bool option_parse_switch(const char *text, bool *is_on);
/* A whole number, which may be written 128k for 128,000 or 1.5G for 1.5 * 2^30. */
bool option_parse_size(const char *text, double *size);
/* Returns JSON text in which such sizes, where they stand outside strings, are written as plain numbers. */
const char *option_expand_sizes(settings *s, const char *json);

typedef struct {
    char text[128];
} value_description;

/* What the option takes, for help and errors. A choice's synonyms are left to the manual. */
value_description option_describe_value(const option *o);

static inline bool option_takes_many(const option *o)
{
    return o->kind == OPTION_WORDS || o->kind == OPTION_JSON_WORDS;
}

/* `words` has at least one, and must outlive the settings. A switch's word is true or false. */
bool option_set(const option *o, word_list words, settings *s, error *err);
