/* Which device is opened. The program is linked to a mock of NVIDIA's driver, which then stands for any
 * real one. */
#include "base/buffer.h"
#include "ops/cpu_fixture.h"
#include "ops/gpu_probe.h"

#include <stdio.h>
#include <sys/stat.h>

static void show_gpus(void)
{
    unsetenv("CUDA_VISIBLE_DEVICES");
    unsetenv("HIP_VISIBLE_DEVICES");
    unsetenv("ROCR_VISIBLE_DEVICES");
}

TEST(auto_stops_at_a_gpu_that_it_cannot_use_and_names_it)
{
    error err;
    show_gpus();
    assert_null(device_open(DEVICE_AUTO, &err));
    assert_non_null(strstr(err.message, "NVIDIA Mock 0"));
    assert_non_null(strstr(err.message, "--device cpu"));
}

TEST(with_no_gpu_in_sight_only_auto_takes_the_cpu)
{
    error err;
    setenv("CUDA_VISIBLE_DEVICES", "", true);
    assert_null(device_open(DEVICE_CUDA, &err));
    device *d = device_open(DEVICE_AUTO, &err);
    succeed(d, &err);
    assert_int_equal(device_describe(d)->kind, DEVICE_CPU);
    device_close(d);
}

TEST(an_amd_gpu_is_named_by_its_architecture)
{
    char folder[] = "/tmp/glim-nodes-XXXXXX";
    static const char *const properties[] = {"simd_count 0\ngfx_target_version 0\n",
                                             "simd_count 416\ngfx_target_version 90010\n"};
    buffer nodes[2] = {{0}}, files[2] = {{0}};
    detected_gpu detected;
    assert_non_null(mkdtemp(folder));
    show_gpus();
    for (int i = 0; i < 2; i++) {
        assert_false(gpu_probe_amd(folder, &detected));
        buffer_printf(&nodes[i], "%s/%d", folder, i);
        buffer_printf(&files[i], "%s/properties", nodes[i].data);
        assert_int_equal(mkdir(nodes[i].data, 0700), 0);
        FILE *file = fopen(files[i].data, "w");
        fputs(properties[i], file);
        fclose(file);
    }
    assert_true(gpu_probe_amd(folder, &detected));
    assert_string_equal(detected.name, "AMD gfx90a");
    setenv("HIP_VISIBLE_DEVICES", "-1", true);
    assert_false(gpu_probe_amd(folder, &detected));

    for (int i = 0; i < 2; i++) {
        remove(files[i].data);
        remove(nodes[i].data);
        buffer_free(&files[i]);
        buffer_free(&nodes[i]);
    }
    remove(folder);
}

TEST(the_cpu_refuses_more_memory_than_it_has)
{
    error err;
    size_t total = device_describe(fixture.dev)->total_bytes;
    assert_in_range(device_free_bytes(fixture.dev), 1, total);
    assert_null(device_alloc(fixture.dev, total + 1, &err));
    assert_non_null(strstr(err.message, "cannot allocate"));
    void *memory = device_alloc(fixture.dev, 0, &err);
    assert_true(memory && (uintptr_t)memory % 256 == 0);
    device_free(fixture.dev, memory);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_FIXTURE(auto_stops_at_a_gpu_that_it_cannot_use_and_names_it),
        WITH_FIXTURE(with_no_gpu_in_sight_only_auto_takes_the_cpu),
        WITH_FIXTURE(an_amd_gpu_is_named_by_its_architecture),
        WITH_FIXTURE(the_cpu_refuses_more_memory_than_it_has),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
