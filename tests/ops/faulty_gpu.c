/* Makes faulty_gpu_glim: glim with a fault planted in each tier's attention, for the self-test to find on a
 * real GPU. The linker puts these kernels in the true ones' places. */
#include "ops/kernel.h"

static void run_too_sharply(const kernel *sound, const void *args, const op_context *context)
{
    attend_args faulty = *(const attend_args *)args;
    faulty.scale *= 1.1F;
    sound->run(&faulty, context);
}

#define PLANT_FAULT(symbol, name, priority)                                                                  \
    extern const kernel sound_##symbol __asm__("__real_" #symbol),                                           \
        faulty_##symbol __asm__("__wrap_" #symbol);                                                          \
    static const char *reason_##symbol(const void *args, const op_context *context)                          \
    {                                                                                                        \
        return sound_##symbol.unsupported_reason(args, context);                                             \
    }                                                                                                        \
    static size_t scratch_##symbol(const void *args, const op_context *context)                              \
    {                                                                                                        \
        return sound_##symbol.scratch_bytes(args, context);                                                  \
    }                                                                                                        \
    static void run_##symbol(const void *args, const op_context *context)                                    \
    {                                                                                                        \
        run_too_sharply(&sound_##symbol, args, context);                                                     \
    }                                                                                                        \
    const kernel faulty_##symbol = {OP_ATTEND,        name,        priority, reason_##symbol,                \
                                    scratch_##symbol, run_##symbol}

PLANT_FAULT(hopper_attend_wgmma, "hopper/wgmma", 10);
PLANT_FAULT(portable_attend, "portable/tiles", 0);
