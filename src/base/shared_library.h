/* Opens a shared library on first use, so that glim starts on a host that lacks it. */
#pragma once

#include "base/error.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    const char *name;
    void *pointer; /* the address of the function pointer that is to be set */
} library_function;

typedef struct {
    const char *name;                  /* for messages, with the package that has it if that is not obvious */
    const char *files[3];              /* these are tried in order */
    const library_function *functions; /* the list ends with a null name */
    bool is_loaded;
} shared_library;

/* Sets the pointers to the library's functions, unless an earlier call has. The library then stays open until
 * the process ends. After a failure, no pointer may be used. Any thread may call this. */
bool shared_library_load(shared_library *library, error *err);

#ifdef __cplusplus
}
#endif
