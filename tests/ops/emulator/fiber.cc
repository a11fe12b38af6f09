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

#ifdef __x86_64__
/* The built-ins would leave a call that never returns, after which the processor mispredicts every return. */
inline __attribute__((always_inline)) void swap_registers(fiber *from, fiber *to)
{
    asm volatile("lea 1f(%%rip), %%rax\n"
                 "mov %%rax, (%0)\n mov %%rsp, 8(%0)\n mov %%rbp, 16(%0)\n"
                 "mov 8(%1), %%rsp\n mov 16(%1), %%rbp\n jmp *(%1)\n"
                 "1:"
                 : "+D"(from), "+S"(to)
                 :
                 : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0",
                   "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11",
                   "xmm12", "xmm13", "xmm14", "xmm15", "memory", "cc");
}

void enter(fiber *from, fiber *to, void (*function)())
{
    /* Where a call would have left the stack's pointer, at a return address of 0. */
    to->registers[0] = (void *)function;
    to->registers[1] = (char *)to->stack + to->stack_bytes - sizeof(void *);
    swap_registers(from, to);
}
#else
/* The built-in may not share a function with its __builtin_setjmp(). */
__attribute__((noipa, no_sanitize_address)) void jump(fiber *to)
{
    __builtin_longjmp(to->registers, 1);
}

void swap_registers(fiber *from, fiber *to)
{
    if (!__builtin_setjmp(from->registers))
        jump(to);
}

void enter(fiber *from, fiber *to, void (*function)())
{
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {const_cast<void *>(to->stack), 0, to->stack_bytes};
    context.uc_link = nullptr;
    makecontext(&context, function, 0);
    if (!__builtin_setjmp(from->registers))
        setcontext(&context);
}
#endif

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

    newborn = f;
    newborn_entry = entry;

    static fiber creator;
    void *saved = nullptr;
    announce_leaving(&saved, &creator, f);
    enter(&creator, f, begin);
    announce_arrival(saved);
}

void fiber_switch(fiber *from, fiber *to)
{
    void *saved = nullptr;
    announce_leaving(&saved, from, to);
    swap_registers(from, to);
    announce_arrival(saved);
}
