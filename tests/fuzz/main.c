/* usage: fuzz --target=NAME ...
 *
 * With libFuzzer, the other arguments are its own. Without, they are files to run once each. */
#include "base/common.h"
#include "base/log.h"
#include "fuzz/targets.h"

#include <string.h>

int LLVMFuzzerInitialize(const int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t length);

static void (*target)(span input);

int LLVMFuzzerInitialize(const int *argc, char ***argv)
{
#define CHOOSE_TARGET(name)                                                                                  \
    if (*argc > 1 && strcmp((*argv)[1], "--target=" #name) == 0)                                             \
        target = fuzz_##name;
    FOR_EACH_TARGET(CHOOSE_TARGET)
    if (!target)
        die("the first argument must be --target=NAME, for a name in tests/fuzz/targets.h");
    log_set_level(LOG_LEVEL_ERROR);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t length)
{
    target((span){(const char *)data, length});
    return 0;
}

#ifndef GLIM_FUZZ
int main(int argc, char **argv)
{
    LLVMFuzzerInitialize(&argc, &argv);
    for (int i = 2; i < argc; i++) {
        buffer file = {0};
        error err;
        if (!buffer_read_file(&file, argv[i], 1 << 30, &err))
            die("%s", err.message);
        target(buffer_span(&file));
        buffer_free(&file);
    }
}
#endif
