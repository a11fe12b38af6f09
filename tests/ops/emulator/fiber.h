/* Stacks that take turns on one CPU thread. A switch makes no system call. */
#pragma once

#include <cstddef>

struct fiber {
    void *registers[5]; /* at most what __builtin_setjmp() keeps */
    const void *stack;
    size_t stack_bytes;
};

/* Gives the fiber a stack for good. The first switch to it calls `entry`, which must never return.
 * The stack of the CPU thread itself needs only a zeroed struct. */
void fiber_create(fiber *f, void (*entry)());
/* Returns when something switches back to `from`, which must be running. */
void fiber_switch(fiber *from, fiber *to);
