#include "cluster/kv_events/zmq_library.h"

#include <dlfcn.h>
#include <pthread.h>

static zmq_library functions;
static bool is_loaded;
static error failure;

static bool load(error *err)
{
    void *library = dlopen("libzmq.so.5", RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return fail(err, "this needs libzmq (Debian's package libzmq5): %s", dlerror());
#define LOAD(name)                                                                                           \
    functions.name = dlsym(library, "zmq_" #name);                                                           \
    if (!functions.name)                                                                                     \
        return fail(err, "libzmq lacks zmq_" #name);
    FOR_EACH_ZMQ_FUNCTION(LOAD)
#undef LOAD
    return true;
}

static void load_once(void)
{
    is_loaded = load(&failure);
}

const zmq_library *zmq_library_open(error *err)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_once);
    if (!is_loaded)
        *err = failure;
    return is_loaded ? &functions : NULL;
}
