/* libedit, which is opened on first use. Linking it statically would bring in libbsd, whose getentropy() and
 * arc4random() would replace the C library's. */
#pragma once

#include "base/error.h"

#include <histedit.h>

/* clang-format off */
#define FOR_EACH_LIBEDIT_FUNCTION(X) \
    X(el_init) X(el_end) X(el_gets) X(el_set) X(el_wset) X(el_get) X(el_push) X(el_resize) X(el_wgetc) \
    X(el_winsertstr) X(history_init) X(history_end) X(history)
/* clang-format on */

typedef struct {
#define DECLARE(name) __typeof__(name) *(name);
    FOR_EACH_LIBEDIT_FUNCTION(DECLARE)
#undef DECLARE
} libedit_functions;

/* Valid once libedit_load() has succeeded. */
extern libedit_functions libedit;

bool libedit_load(error *err);
