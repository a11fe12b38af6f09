#include "ops/twin.h"

enum { TOP_K = 8, WIDTH = 264 };

static errand_view blank_errand(twin *t, int64_t n_rows)
{
    return (errand_view){(errand_note *)twin_blank_ints(t, sizeof(errand_note) / sizeof(int32_t)),
                         twin_blank_ints(t, n_rows * TOP_K),
                         twin_blank(t, FORMAT_F32, n_rows * TOP_K),
                         twin_blank(t, FORMAT_BF16, n_rows * WIDTH),
                         twin_random(t, FORMAT_BF16, n_rows * WIDTH, -1, 1),
                         WIDTH};
}

/* The last of several rows is padding. */
static place_args random_placing(twin *t, int32_t n_rows, int32_t n_resident, int32_t n_absent)
{
    int32_t n_experts = n_resident + n_absent, n_pairs = n_rows * TOP_K;
    int32_t *ids = twin_blank_ints(t, n_pairs), *places = twin_blank_ints(t, n_experts),
            *uses = twin_blank_ints(t, n_experts + 1);
    for (int64_t row = 0; row < MAX(n_rows - 1, 1); row++)
        twin_distinct(t, ids + row * TOP_K, TOP_K, n_experts);
    twin_distinct(t, places, n_experts, n_experts);
    for (int32_t i = 0; i <= n_experts; i++)
        uses[i] = twin_below(t, 1000);
    return (place_args){n_rows,
                        TOP_K,
                        ids,
                        twin_random(t, FORMAT_F32, n_pairs, 0, 1),
                        twin_blank_ints(t, n_pairs),
                        twin_blank_ints(t, n_pairs),
                        places,
                        (uint32_t *)uses,
                        0,
                        n_resident,
                        n_absent,
                        .x = twin_random(t, FORMAT_BF16, (int64_t)n_rows * WIDTH, -1, 1),
                        .layer = 5};
}

static void check_placing(twin *t, place_args args)
{
    twin_run(t, OP_PLACE, "portable/place", &args, sizeof args);
    twin_expect_equal(t, "resident_ids", args.resident_ids);
    twin_expect_equal(t, "absent_ids", args.absent_ids);
    twin_expect_equal(t, "uses", args.uses);
}

TWIN_CASE(place_many_rows, TWIN_SMALL)
{
    check_placing(t, random_placing(t, 130, 200, 88));
}

TWIN_CASE(place_shares_misses_with_the_cpu, TWIN_SMALL)
{
    const struct {
        int32_t n_rows, n_resident, n_absent;
        float cpu_cost;
    } cases[] = {{1, 0, 288, 1.6F}, {40, 200, 88, 0.5F}, {3, 8, 64, 0}, {2, 8, 8, 100}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        place_args args = random_placing(t, cases[i].n_rows, cases[i].n_resident, cases[i].n_absent);
        args.errand = blank_errand(t, args.n_rows);
        args.cpu_cost = cases[i].cpu_cost, args.row_cost = cases[i].cpu_cost / 4;
        check_placing(t, args);
        twin_expect(t, (args.errand.note->state == ERRAND_ASKED) == (args.cpu_cost < 100),
                    "the wrong side has the misses");
        twin_expect_equal(t, "note", args.errand.note);
        twin_expect_equal(t, "ids", args.errand.ids);
        twin_expect_equal(t, "shares", args.errand.shares);
        twin_expect_equal(t, "x", args.errand.x);
    }
}

TWIN_CASE(collect_adds_only_an_errand_that_was_run, TWIN_SMALL)
{
    for (int32_t n_rows = 1; n_rows <= 151; n_rows += 75) {
        collect_args args = {n_rows, blank_errand(t, n_rows),
                             twin_random(t, FORMAT_BF16, (int64_t)n_rows * WIDTH, -1, 1)};
        args.errand.note->state = n_rows == 76 ? ERRAND_NONE : ERRAND_DONE;
        twin_run(t, OP_COLLECT, "portable/collect", &args, sizeof args);
        twin_expect_equal(t, "out", args.out);
    }
}
