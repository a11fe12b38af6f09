/* The CPU reference of `copy_pages`. It uses only the calling thread, since it runs beside the engine. */
#include "ops/kernel.h"

#include <string.h>

static void run_copy_pages(const void *args, const op_context *context)
{
    (void)context;
    const copy_pages_args *a = args;
    for (int32_t page = 0; page < a->n_pages; page++)
        for (int32_t component = 0; component < a->n_components; component++) {
            page_component_copy copy = copy_of_component(a, page, component);
            memcpy(copy.to, copy.from, (size_t)copy.n_bytes);
        }
}

const kernel cpu_copy_pages = {.op = OP_COPY_PAGES, .name = "cpu/reference", .run = run_copy_pages};
