#include "cli/chat/libedit.h"

#include "base/shared_library.h"

libedit_functions libedit;

bool libedit_load(error *err)
{
#define ENTRY(name) {#name, (void *)&libedit.name},
    static const library_function functions[] = {FOR_EACH_LIBEDIT_FUNCTION(ENTRY){0}};
    /* Debian numbers the library differently from other distributions. */
    static shared_library library = {.name = "libedit (Debian's package libedit2)",
                                     .files = {"libedit.so.2", "libedit.so.0"},
                                     .functions = functions};
    return shared_library_load(&library, err);
}
