/* The disk tier's files: what survives, what is refused, and the format that every release must go on
 * reading. */
#include "state/disk_cache.h"

#include <fcntl.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cmocka.h>

enum { PAGE_BYTES = 64, SNAPSHOT_BYTES = 256 };

static const char *const FILES[] = {"rank0-pages.index", "rank0-pages.data", "rank0-snapshots.index",
                                    "rank0-snapshots.data"};
/* The blocks of the sample in disk_cache_v1, in the order of their writing. Each is filled with its key's
 * first byte. */
static const transfer_block BLOCKS[] = {{.is_page = true, .other = 1, .key = {{'b'}}},
                                        {.other = 0, .key = {{'c'}}},
                                        {.is_page = true, .other = 0, .key = {{'a'}}}};

static char folder[64];
static disk_cache_options options;

static const char *path_of(const char *name)
{
    static char path[128];
    snprintf(path, sizeof path, "%s/glim-kv-cache/%s", folder, name);
    return path;
}

/* Each test starts from a copy of the sample, which anyone may read. */
static int copy_sample(void **state)
{
    (void)state;
    options = (disk_cache_options){.folder = mkdtemp(strcpy(folder, "/tmp/glim-disk-cache-XXXXXX")),
                                   .store_id = {{7}},
                                   .page_bytes = PAGE_BYTES,
                                   .snapshot_bytes = SNAPSHOT_BYTES,
                                   .n_pages = 4,
                                   .n_snapshots = 2};
    assert_int_equal(mkdir(path_of(""), 0755), 0);
    for (size_t i = 0; i < COUNT_OF(FILES); i++) {
        buffer source = {0}, bytes = {0};
        error err;
        buffer_printf(&source, "tests/state/disk_cache_v1/%s", FILES[i]);
        assert_true(buffer_read_file(&bytes, source.data, 1 << 20, &err));
        int file = open(path_of(FILES[i]), O_WRONLY | O_CREAT, 0644);
        assert_int_equal(write(file, bytes.data, bytes.length), bytes.length);
        close(file);
        buffer_free(&source);
        buffer_free(&bytes);
    }
    return 0;
}

static int remove_folder(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(FILES); i++)
        remove(path_of(FILES[i]));
    return remove(path_of("")) | remove(folder);
}

/* Opens the files, and returns the key's first byte of each block that is listed and reads back, in order. */
static const char *readable_blocks(void)
{
    static char found[8];
    error err;
    disk_cache *disk = disk_cache_open(&options, &err);
    assert_non_null(disk);
    buffer list = {0};
    disk_cache_list(disk, &list);
    size_t count = 0;
    for (size_t i = 0; i < list.length / sizeof(transfer_block); i++) {
        const transfer_block *block = (const transfer_block *)list.data + i;
        uint8_t data[SNAPSHOT_BYTES];
        if (!disk_cache_read(disk, block, (void *[]){data}, 1, &err))
            continue;
        for (size_t at = 0; at < (block->is_page ? PAGE_BYTES : SNAPSHOT_BYTES); at++)
            assert_int_equal(data[at], block->key.bytes[0]);
        found[count++] = (char)block->key.bytes[0];
    }
    found[count] = '\0';
    buffer_free(&list);
    disk_cache_close(disk);
    return found;
}

static void test_the_first_format_is_read_and_can_be_added_to(void **state)
{
    (void)state;
    assert_string_equal(readable_blocks(), "bca");
    error err;
    uint8_t data[PAGE_BYTES];
    disk_cache *disk = disk_cache_open(&options, &err);
    assert_true(disk_cache_write(disk, &(transfer_block){.is_page = true, .other = 1, .key = {{'d'}}},
                                 memset(data, 'd', sizeof data), &err));
    assert_false(disk_cache_read(disk, &BLOCKS[0], (void *[]){data}, 1, &err));
    assert_true(disk_cache_read(disk, &BLOCKS[2], (void *[]){data}, 1, &err));
    disk_cache_close(disk);
    assert_string_equal(readable_blocks(), "cad");
}

static void flip_byte(const char *name, off_t at)
{
    int file = open(path_of(name), O_RDWR);
    uint8_t byte = 0;
    assert_int_equal(pread(file, &byte, 1, at), 1);
    byte ^= 0x10;
    assert_int_equal(pwrite(file, &byte, 1, at), 1);
    close(file);
}

static void test_damage_to_any_byte_loses_exactly_one_block(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(FILES); i++) {
        struct stat status;
        assert_int_equal(stat(path_of(FILES[i]), &status), 0);
        for (off_t at = 0; at < status.st_size; at++) {
            flip_byte(FILES[i], at);
            assert_int_equal(strlen(readable_blocks()), 2);
            flip_byte(FILES[i], at);
        }
    }
    assert_int_equal(truncate(path_of("rank0-pages.data"), PAGE_BYTES + 1), 0);
    assert_string_equal(readable_blocks(), "ca");
}

static void test_another_model_finds_nothing_and_a_smaller_size_cuts_the_files(void **state)
{
    (void)state;
    options.store_id.bytes[0]++;
    assert_string_equal(readable_blocks(), "");
    options.store_id.bytes[0]--;
    options.n_pages = 1;
    assert_string_equal(readable_blocks(), "ca");
    struct stat status;
    assert_int_equal(stat(path_of("rank0-pages.data"), &status), 0);
    assert_int_equal(status.st_size, PAGE_BYTES);
}

static void test_the_files_are_private_and_serve_one_process(void **state)
{
    (void)state;
    error err;
    disk_cache *disk = disk_cache_open(&options, &err);
    for (size_t i = 0; i <= COUNT_OF(FILES); i++) {
        struct stat status;
        assert_int_equal(stat(path_of(i < COUNT_OF(FILES) ? FILES[i] : ""), &status), 0);
        assert_int_equal(status.st_mode & 077, 0);
    }
    assert_null(disk_cache_open(&options, &err));
    assert_non_null(strstr(err.message, "another server is using it"));
    disk_cache_close(disk);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(test_the_first_format_is_read_and_can_be_added_to, copy_sample,
                                        remove_folder),
        cmocka_unit_test_setup_teardown(test_damage_to_any_byte_loses_exactly_one_block, copy_sample,
                                        remove_folder),
        cmocka_unit_test_setup_teardown(test_another_model_finds_nothing_and_a_smaller_size_cuts_the_files,
                                        copy_sample, remove_folder),
        cmocka_unit_test_setup_teardown(test_the_files_are_private_and_serve_one_process, copy_sample,
                                        remove_folder),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
