/* The memory plan, with the sizes of GLM-5.3-Flash's state. */
#include "model/memory_plan.h"
#include "ops/ops.h"
#include "ops/random.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

static const int64_t GB = 1000000000;

static memory_needs flash_needs(int64_t weight_bytes)
{
    return (memory_needs){
        .weight_bytes = weight_bytes,
        .working_bytes = 4 * GB,
        .page_bytes = (int64_t)11968 * PAGE_TOKENS,
        .slot_bytes = 147636736,
        .max_positions = 1048576,
        .n_slots = 256,
    };
}

static memory_supply card(int64_t total_bytes)
{
    return (memory_supply){
        .device = {.kind = DEVICE_CUDA, .name = "Card", .total_bytes = (size_t)total_bytes},
        .free_bytes = total_bytes - GB,
        .utilization = 0.9,
    };
}

static memory_plan plan_of(memory_needs needs, memory_supply supply)
{
    memory_plan plan;
    error err;
    assert_true(plan_memory(&plan, &needs, &supply, &err));
    return plan;
}

static void assert_refused(memory_needs needs, memory_supply supply, const char *words)
{
    memory_plan plan;
    error err;
    assert_false(plan_memory(&plan, &needs, &supply, &err));
    if (!strstr(err.message, words))
        assert_string_equal(err.message, words);
}

static void test_with_room_to_spare_no_limit_is_lowered(void **state)
{
    (void)state;
    memory_needs needs = flash_needs(50 * GB);
    memory_plan plan = plan_of(needs, card(150 * GB));
    assert_int_equal(plan.n_slots, 256);
    assert_int_equal(plan.max_length, 1048576);
    assert_true(plan.usable_bytes - plan.total_bytes < needs.page_bytes);

    needs.max_length = 100;
    assert_int_equal(plan_of(needs, card(150 * GB)).n_pages, 2 * 256);
}

static void test_slots_that_do_not_fit_are_lowered_and_leave_room_for_pages(void **state)
{
    (void)state;
    /* 17.5 GB is left, of which pages keep a quarter. */
    memory_plan plan = plan_of(flash_needs(50 * GB), card(80 * GB));
    assert_int_equal(plan.n_slots, 88);
    assert_int_equal(plan.max_length, plan.n_pages * PAGE_TOKENS);
    assert_in_range(plan.max_length, 360000, 380000);
}

static void test_a_refusal_says_what_is_needed_and_what_there_is(void **state)
{
    (void)state;
    assert_refused(flash_needs(320 * GB), card(80 * GB), "needs 324.1 GB (320.0 GB of weights");
    assert_refused(flash_needs(320 * GB), card(80 * GB),
                   "Card has 80.0 GB, of which 79.0 GB is free and 71.5");

    memory_needs needs = flash_needs(60 * GB);
    needs.max_length = 1048576;
    assert_refused(needs, card(80 * GB), "a context of 611200 tokens would fit");
    needs.max_length = 611200;
    assert_int_equal(plan_of(needs, card(80 * GB)).n_slots, 1);

    needs.max_length = 129;
    needs.n_pages = 2;
    assert_refused(needs, card(80 * GB), "needs 3 pages, but the cache was given 2");
}

static void test_a_cpu_takes_a_modest_cache_unless_the_context_needs_more(void **state)
{
    (void)state;
    memory_supply host = {.device = {.kind = DEVICE_CPU}, .free_bytes = 500 * GB};
    memory_needs needs = flash_needs(320 * GB);
    assert_in_range(plan_of(needs, host).n_pages * needs.page_bytes, GB, (int64_t)1 << 30);
    needs.max_length = 1048576;
    assert_int_equal(plan_of(needs, host).n_pages, 1048576 / PAGE_TOKENS);
    host.free_bytes = 300 * GB;
    assert_refused(needs, host, "not enough memory");
}

static void test_snapshots_take_a_third_of_what_slots_leave_and_the_host_tier_is_halved(void **state)
{
    (void)state;
    memory_needs needs = flash_needs(50 * GB);
    needs.wants_prefix_caching = true;
    needs.host_tier_bytes = 30 * GB;
    memory_plan plan = plan_of(needs, card(150 * GB));
    assert_int_equal(plan.n_slots, 256);
    assert_int_equal(plan.n_snapshots, 96);
    assert_int_equal(plan.n_host_snapshots, 101);
    assert_in_range(plan.n_host_pages * needs.page_bytes, 15 * GB, 30 * GB - 101 * needs.slot_bytes);

    needs.host_tier_bytes = GB / 10;
    assert_refused(needs, card(150 * GB), "needs at least 295273472 bytes");

    needs = flash_needs(60 * GB);
    needs.wants_prefix_caching = true;
    needs.max_length = 611200;
    assert_false(plan_of(needs, card(80 * GB)).has_prefix_caching);
}

/* Flash on each of four RTX PRO 6000 cards, where a slot is a quarter of the model's and about 7 GB is left.
 */
static void test_automatic_slots_leave_a_tight_card_room_for_long_contexts(void **state)
{
    (void)state;
    memory_needs needs = flash_needs(61 * GB);
    needs.slot_bytes /= 4;
    needs.wants_prefix_caching = true;
    assert_true(plan_of(needs, card(80 * GB)).max_length < 131072);
    needs.is_n_slots_automatic = true;
    memory_plan plan = plan_of(needs, card(80 * GB));
    assert_true(plan.max_length >= 262144 && plan.n_slots >= 32 && plan.n_snapshots >= 32);
}

static int64_t host_tier_bytes(memory_needs needs, memory_supply supply)
{
    memory_plan plan = plan_of(needs, supply);
    return plan.n_host_pages * needs.page_bytes + plan.n_host_snapshots * needs.slot_bytes;
}

static void test_the_automatic_host_tier_takes_a_share_of_what_experts_leave(void **state)
{
    (void)state;
    memory_needs needs = flash_needs(50 * GB);
    needs.wants_prefix_caching = needs.is_host_tier_automatic = needs.is_n_slots_automatic = true;
    memory_supply supply = card(80 * GB); /* which has 13 GB of cache */
    supply.host_share = 1;
    supply.host_bytes = 200 * GB;
    assert_in_range(host_tier_bytes(needs, supply), 79 * GB, 80 * GB);
    needs.n_offloaded = 100;
    needs.expert_bytes = GB;
    assert_in_range(host_tier_bytes(needs, supply), 39 * GB, 40 * GB);
    supply.host_share = 0.5;
    assert_in_range(host_tier_bytes(needs, supply), 19 * GB, 20 * GB);
    supply.host_share = 0.25;
    assert_int_equal(host_tier_bytes(needs, supply), 0);
    supply.host_bytes = 100000 * GB;
    assert_in_range(host_tier_bytes(needs, supply), 100 * GB, 110 * GB);
    supply.device.is_integrated = true;
    assert_int_equal(host_tier_bytes(needs, supply), 0);
}

static void test_an_integrated_gpu_leaves_the_system_room_at_any_utilization(void **state)
{
    (void)state;
    memory_needs needs = flash_needs(80 * GB);
    memory_supply supply = card(130 * GB);
    supply.device.is_integrated = true;
    supply.utilization = 1;
    supply.free_bytes = 120 * GB;
    assert_in_range(supply.free_bytes - plan_of(needs, supply).total_bytes, 8 * GB, 10 * GB);
    needs.host_tier_bytes = 5 * GB;
    assert_in_range(supply.free_bytes - plan_of(needs, supply).total_bytes, 13 * GB, 15 * GB);
    assert_refused(flash_needs(110 * GB), supply, "with at least 8.6 GB left to the system");
}

/* Zero a quarter of the time, and otherwise of any magnitude up to 2^bits. */
static int64_t any_size(uint64_t *key, int bits)
{
    *key = random_bits(*key, 0);
    return *key % 4 == 0 ? 0
                         : (int64_t)(random_bits(*key, 1) >> (63 - random_bits(*key, 2) % (uint64_t)bits));
}

static void test_every_plan_fits_and_holds_one_whole_context(void **state)
{
    (void)state;
    int n_plans = 0;
    for (uint64_t seed = 0; seed < 20000; seed++) {
        uint64_t key = seed;
        memory_needs needs = {.max_positions = 1 << 20, .wants_prefix_caching = seed % 5 > 0};
        needs.weight_bytes = any_size(&key, 38);
        needs.page_bytes = any_size(&key, 26);
        needs.slot_bytes = any_size(&key, 32);
        needs.n_slots = 1 + (int32_t)any_size(&key, 20);
        needs.max_length = (int32_t)any_size(&key, 20);
        needs.n_pages = seed % 2 ? (int32_t)any_size(&key, 20) : 0;
        memory_supply supply = card(GB + any_size(&key, 40));
        supply.device.kind = seed % 3 ? DEVICE_CUDA : DEVICE_CPU;

        memory_plan plan;
        error err;
        if (!plan_memory(&plan, &needs, &supply, &err))
            continue;
        n_plans++;
        assert_true(needs.weight_bytes + ((int64_t)plan.n_slots + plan.n_snapshots) * needs.slot_bytes +
                        plan.n_pages * needs.page_bytes <=
                    supply.free_bytes);
        assert_in_range(plan.n_slots, 1, needs.n_slots);
        assert_in_range(plan.max_length, 1, (int64_t)plan.n_pages * PAGE_TOKENS);
        assert_true(needs.max_length == 0 || plan.max_length == needs.max_length);
        assert_true(needs.n_pages == 0 || plan.n_pages == needs.n_pages);
    }
    assert_true(n_plans > 2000);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_with_room_to_spare_no_limit_is_lowered),
        cmocka_unit_test(test_slots_that_do_not_fit_are_lowered_and_leave_room_for_pages),
        cmocka_unit_test(test_a_refusal_says_what_is_needed_and_what_there_is),
        cmocka_unit_test(test_a_cpu_takes_a_modest_cache_unless_the_context_needs_more),
        cmocka_unit_test(test_automatic_slots_leave_a_tight_card_room_for_long_contexts),
        cmocka_unit_test(test_the_automatic_host_tier_takes_a_share_of_what_experts_leave),
        cmocka_unit_test(test_snapshots_take_a_third_of_what_slots_leave_and_the_host_tier_is_halved),
        cmocka_unit_test(test_an_integrated_gpu_leaves_the_system_room_at_any_utilization),
        cmocka_unit_test(test_every_plan_fits_and_holds_one_whole_context),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
