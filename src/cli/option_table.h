/* The rows of the table of options. */
#pragma once

#include "cli/options.h"

/* How a value is spelled, and the type of the field that holds it. */
typedef enum {
    OPTION_SWITCH,       /* bool; --no-NAME clears it */
    OPTION_TEXT,         /* const char * */
    OPTION_WORDS,        /* word_list, of one or more */
    OPTION_CHOICE,       /* an enum, in the order of the choices in `value` */
    OPTION_SIZE,         /* int32_t; 128k is 128,000 and 128K is 131,072 */
    OPTION_SIZE_OR_AUTO, /* the same, and `auto` or -1 gives 0 */
    OPTION_REAL,         /* double; NaN if it is absent and has no default */
    OPTION_SEED,         /* uint64_t */
} option_kind;

typedef struct {
    const char *name; /* without the leading dashes */
    unsigned commands;
    option_kind kind;
    size_t offset;        /* of its field in `settings` */
    const char *value;    /* what help calls the value; choices are "a|b|c" */
    const char *fallback; /* the default, as it would be typed; without one, the field is zero */
    double min, max;      /* of a size or a real */
    const char *help;
} option;

extern const option option_table[];
extern const size_t option_count;
