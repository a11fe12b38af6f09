/* The rows of the table of options, and how a name finds its row. */
#pragma once

#include "cli/options.h"

/* How a value is spelled, and the type of the field that holds it. */
typedef enum {
    OPTION_SWITCH,         /* bool; --no-NAME clears it */
    OPTION_INVERSE_SWITCH, /* bool; --no-NAME sets it */
    OPTION_TEXT,           /* const char * */
    OPTION_OPTIONAL_TEXT,  /* the same, and the option may stand without its value */
    OPTION_WORDS,          /* word_list, of one or more */
    OPTION_JSON_WORDS,     /* the same, or one JSON array of strings */
    OPTION_CHOICE,         /* an enum, in the order of the choices in `value` */
    OPTION_SIZE,           /* int32_t; 128k is 128,000 and 128K is 131,072 */
    OPTION_SIZE_OR_AUTO,   /* the same, and `auto` or -1 gives 0 */
    OPTION_BYTES,          /* int64_t, spelled like a size or with a unit such as GB or MiB */
    OPTION_REAL,           /* double; NaN if it is absent and has no default */
    OPTION_GIB,            /* the same, in GiB unless it has a unit such as GB or MiB */
    OPTION_SEED,           /* uint64_t */
    OPTION_OBJECT,         /* JSON, whole or from dotted keys; its text, unless the row has `read_object` */
} option_kind;

/* Honoured options have a field. An ignored one has a field only if its offset is not 0. */
typedef enum {
    ROLE_HONOURED,
    ROLE_IGNORED, /* accepted without effect, since it cannot change an answer or a guarantee. Any `help` is
                     advice for the notice, which is given only for the value `default_text` if there is one
                   */
    ROLE_REFUSED, /* `help` is the reason; the values in `default_text`, as "a/b", are accepted all the same
                   */
    ROLE_HEADING, /* not an option: `help` is the title of the rows that follow */
} option_role;

typedef struct {
    const char *name; /* without the leading dashes */
    unsigned commands;
    option_kind kind;
    size_t offset;            /* of its field in `settings` */
    const char *value;        /* what help calls the value; choices are "a|b|c", and "b/d" are synonyms */
    const char *default_text; /* the default, as it would be typed; without one, the field is zero */
    double min, max;          /* of a size or a real */
    const char *help;
    option_role role;
    const char *alias;      /* a short name, which takes one dash */
    const char *variable;   /* an environment variable that is read if the option is absent */
    bool restricts_access;  /* an empty value stops start-up, where it would otherwise mean the default */
    const char *stands_for; /* another option, or "OPTION.key", which gets this one's value */
    bool (*read_object)(json_object *object, settings *s, error *err);
} option;

extern const option option_table[];
extern const size_t option_count;
/* The flags of vLLM that are ignored or refused. */
extern const option vllm_flag_table[];
extern const size_t vllm_flag_count;

/* The rows of both tables are numbered together, the honoured ones first. */
static inline size_t option_count_all(void)
{
    return option_count + vllm_flag_count;
}

static inline const option *option_at(size_t index)
{
    return index < option_count ? &option_table[index] : &vllm_flag_table[index - option_count];
}

static inline size_t option_index(const option *o)
{
    return o->role == ROLE_HONOURED ? (size_t)(o - option_table)
                                    : option_count + (size_t)(o - vllm_flag_table);
}

static inline bool option_is_switch(const option *o)
{
    return o->kind == OPTION_SWITCH || o->kind == OPTION_INVERSE_SWITCH;
}

/* The command's option with exactly this name, or null. */
const option *option_named(const command *c, const char *name);
/* The option that "--NAME" means: by its name or a unique start of that, with dashes or underscores, and
 * for a switch perhaps after "no-", or with "enable-" and "disable-" exchanged. The error suggests a near
 * name. */
const option *option_find(const command *c, span name, bool *is_negated, error *err);
/* The option that "-ALIAS" means. */
const option *option_find_alias(const command *c, span alias, error *err);
