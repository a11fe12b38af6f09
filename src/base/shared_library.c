#include "base/shared_library.h"

#include "base/common.h"

#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

/* The error is that of the first file, since the others are less usual names for it. */
static void *open_file(const shared_library *library, error *err)
{
    for (size_t i = 0; i < COUNT_OF(library->files) && library->files[i]; i++) {
        void *handle = dlopen(library->files[i], RTLD_NOW | RTLD_LOCAL);
        if (handle)
            return handle;
        if (i == 0)
            fail(err, "cannot load %s; install it, or put its folder on LD_LIBRARY_PATH: %s", library->name,
                 dlerror());
    }
    return NULL;
}

static bool load(const shared_library *library, error *err)
{
    void *handle = open_file(library, err);
    if (!handle)
        return false;
    for (const library_function *function = library->functions; function->name; function++) {
        void *address = dlsym(handle, function->name);
        if (!address)
            return fail(err, "%s has no function %s; install a newer version", library->name, function->name);
        memcpy(function->pointer, (const void *)&address, sizeof address);
    }
    return true;
}

bool shared_library_load(shared_library *library, error *err)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    bool is_loaded = library->is_loaded || load(library, err);
    library->is_loaded = is_loaded;
    pthread_mutex_unlock(&lock);
    return is_loaded;
}
