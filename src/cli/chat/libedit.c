#include "cli/chat/libedit.h"

#include <dlfcn.h>

libedit_functions libedit;

bool libedit_load(error *err)
{
    /* Debian numbers the library differently from other distributions. */
    void *library = dlopen("libedit.so.2", RTLD_NOW | RTLD_LOCAL);
    library = library ? library : dlopen("libedit.so.0", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return fail(err, "libedit (Debian's package libedit2) is not installed");
#define LOAD(name)                                                                                           \
    libedit.name = dlsym(library, #name);                                                                    \
    if (!libedit.name)                                                                                       \
        return fail(err, "libedit lacks " #name);
    FOR_EACH_LIBEDIT_FUNCTION(LOAD)
#undef LOAD
    return true;
}
