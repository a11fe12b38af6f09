#include "ops/emulator/fiber.h"

#include "base/error.h"

#include <sanitizer/common_interface_defs.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

namespace
{

constexpr size_t STACK_BYTES = 256 << 10;

fiber *previous; /* the one that last stopped running */
fiber *newborn;
void (*newborn_entry)();

/* AddressSanitizer must be told whose stack is in use. */
void announce_leaving([[maybe_unused]] void **saved, fiber *from, [[maybe_unused]] const fiber *to)
{
    previous = from;
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_start_switch_fiber(saved, to->stack, to->stack_bytes);
#endif
}

void announce_arrival([[maybe_unused]] void *saved)
{
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_finish_switch_fiber(saved, &previous->stack, &previous->stack_bytes);
#endif
}

/* The built-in may not share a function with its __builtin_setjmp(). */
__attribute__((noipa, no_sanitize_address)) void jump(fiber *to)
{
    __builtin_longjmp(to->registers, 1);
}

void begin()
{
    void (*entry)() = newborn_entry;
    announce_arrival(nullptr);
    fiber_switch(newborn, previous);
    entry();
}

} // namespace

void fiber_create(fiber *f, void (*entry)())
{
    /* Staggered, or the tops of all stacks would compete for the same cache sets. */
    static size_t n_created;
    size_t stack_bytes = STACK_BYTES - n_created++ % 64 * 576;
    void *stack = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    INVARIANT(stack != MAP_FAILED && mprotect(stack, getpagesize(), PROT_NONE) == 0);
    *f = {{}, stack, stack_bytes};

    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stack, 0, stack_bytes};
    context.uc_link = nullptr;
    makecontext(&context, begin, 0);
    newborn = f;
    newborn_entry = entry;

    fiber creator = {};
    void *saved = nullptr;
    announce_leaving(&saved, &creator, f);
    if (!__builtin_setjmp(creator.registers))
        setcontext(&context);
    announce_arrival(saved);
}

void fiber_switch(fiber *from, fiber *to)
{
    void *saved = nullptr;
    announce_leaving(&saved, from, to);
    if (!__builtin_setjmp(from->registers))
        jump(to);
    announce_arrival(saved);
}
