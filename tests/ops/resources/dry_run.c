/* Makes the dry run call each chosen kernel's host code, which works out the shapes of its launches. */
#include "ops/dispatch/internal.h"

void __real_dispatch_plan_call(dispatcher *d, op_id op, const void *args);

/* The dry run's pointers are null, but a block's output is not, and its presence selects a variant of mHC. */
static void run_with_an_output(const kernel *k, mix_args args, const op_context *context)
{
    static _Alignas(16) bf16 never_read[8];
    args.residual.output = never_read;
    k->run(&args, context);
}

void __wrap_dispatch_plan_call(dispatcher *d, op_id op, const void *args)
{
    __real_dispatch_plan_call(d, op, args);
    error unused;
    const kernel *k = dispatcher_choose(d, op, args, &unused);
    if (!k || strcmp(k->name, "portable/nccl") == 0) /* which would call NCCL */
        return;
    k->run(args, &d->context);
    if (op == OP_MIX)
        run_with_an_output(k, *(const mix_args *)args, &d->context);
}
