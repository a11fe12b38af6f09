#include "cluster/kv_events/zmq_library.h"

#include "base/shared_library.h"

const zmq_library *zmq_library_open(error *err)
{
    static zmq_library zmq;
#define ENTRY(name) {"zmq_" #name, (void *)&zmq.name},
    static const library_function functions[] = {FOR_EACH_ZMQ_FUNCTION(ENTRY){0}};
    static shared_library library = {
        .name = "libzmq (Debian's package libzmq5)", .files = {"libzmq.so.5"}, .functions = functions};
    return shared_library_load(&library, err) ? &zmq : NULL;
}
