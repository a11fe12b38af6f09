#include "base/common.h"
#include "ops/random.h"
#include "state/direct_read.h"

#include <fcntl.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <zlib.h>

#include <cmocka.h>

enum { FILE_BYTES = (3 << 20) + 77, N_RANGES = 12 };

static uint8_t *contents;
static int file;

static int write_file(void **state)
{
    (void)state;
    contents = xmalloc(FILE_BYTES);
    for (uint64_t i = 0; i < FILE_BYTES; i++)
        contents[i] = (uint8_t)(i * i >> 11);
    char path[] = "/tmp/glim-direct-read-XXXXXX";
    file = mkstemp(path);
    assert_int_equal(write(file, contents, FILE_BYTES), FILE_BYTES);
    fcntl(file, F_SETFL, O_DIRECT); /* not every file system has it */
    return unlink(path);
}

static int close_file(void **state)
{
    (void)state;
    free(contents);
    return close(file);
}

static void test_any_range_is_read_with_the_checksum_that_zlib_gives(void **state)
{
    (void)state;
    file_range ranges[N_RANGES] = {{.n_bytes = FILE_BYTES},
                                   {.offset = FILE_BYTES - 1, .n_bytes = 1},
                                   {.offset = 4095, .n_bytes = 1 << 20},
                                   {.offset = 9, .n_bytes = 0}};
    for (size_t i = 0; i < N_RANGES; i++) {
        file_range *r = &ranges[i];
        if (i >= 4) {
            r->offset = (int64_t)(random_bits(1, i) % FILE_BYTES);
            r->n_bytes = (int64_t)(random_bits(2, i) % (uint64_t)(FILE_BYTES - r->offset));
        }
        r->file = file;
        r->destination = xmalloc((size_t)MAX(r->n_bytes, 1));
    }
    error err;
    assert_true(direct_read_ranges(ranges, N_RANGES, &err));
    for (file_range *r = ranges; r < ranges + N_RANGES; r++) {
        assert_int_equal(memcmp(r->destination, contents + r->offset, (size_t)r->n_bytes), 0);
        assert_int_equal(r->crc, crc32_z(0, contents + r->offset, (size_t)r->n_bytes));
        free(r->destination);
    }
}

static void test_a_range_beyond_the_end_fails(void **state)
{
    (void)state;
    uint8_t bytes[8];
    error err;
    for (int64_t offset = FILE_BYTES - 4; offset < FILE_BYTES + 9000; offset += 4096) {
        file_range range = {.file = file, .offset = offset, .n_bytes = sizeof bytes, .destination = bytes};
        assert_false(direct_read_ranges(&range, 1, &err));
        assert_string_equal(err.message, "a file has been cut short");
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_any_range_is_read_with_the_checksum_that_zlib_gives),
        cmocka_unit_test(test_a_range_beyond_the_end_fails),
    };
    return cmocka_run_group_tests(tests, write_file, close_file);
}
