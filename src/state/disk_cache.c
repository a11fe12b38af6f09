#include "state/disk_cache.h"

#include "base/folders.h"
#include "base/log.h"
#include "state/direct_read.h"

#include <errno.h>
#include <fcntl.h>
#include <libdeflate.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

/* The format of a record. Every later release must go on reading this one; tests/state has a sample. */
enum { FORMAT_VERSION = 1 };
static const char MAGIC[4] = {'g', 'l', 'k', 'v'};

/* It is stored as it is in memory, which is little-endian wherever glim runs. */
typedef struct {
    char magic[4];
    uint32_t version;
    uint64_t serial; /* rises with each write */
    block_hash store_id, key;
    uint32_t data_crc, record_crc; /* CRC-32 of the block, and of the fields above */
} index_record;
_Static_assert(sizeof(index_record) == 88, "a record has no padding");

/* The files of one kind of block. */
typedef struct {
    int index, data;
    int direct_data; /* the data file again, for reads that bypass the page cache; -1 if its file system has
                        none */
    int64_t block_bytes;
    int32_t n_blocks;
} block_files;

typedef struct {
    uint64_t serial;
    transfer_block block;
} found_block;

struct disk_cache {
    block_hash store_id;
    block_files snapshots, pages;
    buffer found; /* of found_block: what the files held when they were opened */
    atomic_uint_fast64_t latest_serial;
};

static uint32_t checksum(const void *bytes, size_t n_bytes)
{
    return libdeflate_crc32(0, bytes, n_bytes);
}

static bool is_own_record(const disk_cache *disk, const index_record *record)
{
    return memcmp(record->magic, MAGIC, sizeof MAGIC) == 0 && record->version == FORMAT_VERSION &&
           block_hash_equal(&record->store_id, &disk->store_id) &&
           record->record_crc == checksum(record, offsetof(index_record, record_crc));
}

/* ---- Blocks ---- */

static bool read_at(int file, void *bytes, int64_t n_bytes, int64_t offset, error *err)
{
    for (int64_t done = 0; done < n_bytes;) {
        ssize_t count = pread(file, (uint8_t *)bytes + done, (size_t)(n_bytes - done), offset + done);
        if (count == 0 || (count < 0 && errno != EINTR))
            return fail(err, "%s", count == 0 ? "a file has been cut short" : strerror(errno));
        done += MAX(count, 0);
    }
    return true;
}

static bool write_at(int file, const void *bytes, int64_t n_bytes, int64_t offset, error *err)
{
    for (int64_t done = 0; done < n_bytes;) {
        ssize_t count = pwrite(file, (const uint8_t *)bytes + done, (size_t)(n_bytes - done), offset + done);
        if (count < 0 && errno != EINTR)
            return fail(err, "%s", strerror(errno));
        done += MAX(count, 0);
    }
    return true;
}

bool disk_cache_write(disk_cache *disk, const transfer_block *block, const void *data, error *err)
{
    const block_files *files = block->is_page ? &disk->pages : &disk->snapshots;
    index_record record = {.version = FORMAT_VERSION,
                           .serial = ++disk->latest_serial,
                           .store_id = disk->store_id,
                           .key = block->key,
                           .data_crc = checksum(data, (size_t)files->block_bytes)};
    memcpy(record.magic, MAGIC, sizeof MAGIC);
    record.record_crc = checksum(&record, offsetof(index_record, record_crc));
    return write_at(files->data, data, files->block_bytes, block->other * files->block_bytes, err) &&
           write_at(files->index, &record, sizeof record, block->other * (int64_t)sizeof record, err);
}

/* Finds where a block is, and the checksum that it must have. */
static bool locate_block(const disk_cache *disk, const transfer_block *block, file_range *range,
                         uint32_t *crc, error *err)
{
    const block_files *files = block->is_page ? &disk->pages : &disk->snapshots;
    index_record record;
    if (!read_at(files->index, &record, sizeof record, block->other * (int64_t)sizeof record, err))
        return false;
    range->file = files->direct_data >= 0 ? files->direct_data : files->data;
    range->offset = block->other * files->block_bytes;
    range->n_bytes = files->block_bytes;
    *crc = record.data_crc;
    return (is_own_record(disk, &record) && block_hash_equal(&record.key, &block->key)) ||
           fail(err, "a block is missing");
}

bool disk_cache_read(const disk_cache *disk, const transfer_block *blocks, void *const *destinations,
                     size_t n_blocks, error *err)
{
    file_range *ranges = xcalloc(n_blocks, sizeof *ranges);
    uint32_t *crcs = xcalloc(n_blocks, sizeof *crcs);
    bool ok = true;
    for (size_t i = 0; ok && i < n_blocks; i++) {
        ranges[i].destination = destinations[i];
        ok = locate_block(disk, &blocks[i], &ranges[i], &crcs[i], err);
    }
    ok = ok && direct_read_ranges(ranges, n_blocks, err);
    for (size_t i = 0; ok && i < n_blocks; i++)
        ok = ranges[i].crc == crcs[i] || fail(err, "a block is damaged");
    free(ranges);
    free(crcs);
    return ok;
}

static bool empty_files(const block_files *files, error *err)
{
    return (ftruncate(files->index, 0) == 0 && ftruncate(files->data, 0) == 0) ||
           fail(err, "%s", strerror(errno));
}

bool disk_cache_erase(disk_cache *disk, error *err)
{
    return empty_files(&disk->pages, err) && empty_files(&disk->snapshots, err);
}

/* ---- Opening ---- */

/* Whoever could read the files would learn users' prompts, and whoever could write them could change answers.
 */
static bool make_private(int file, mode_t mode, error *err)
{
    struct stat status;
    if (file < 0 || fstat(file, &status) != 0)
        return fail(err, "%s", strerror(errno));
    if (status.st_uid != geteuid())
        return fail(err, "it belongs to another user");
    return fchmod(file, mode) == 0 || fail(err, "%s", strerror(errno));
}

static bool open_file(int *file, int folder, const char *name, int64_t max_bytes, error *err)
{
    *file = openat(folder, name, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (!make_private(*file, 0600, err))
        return error_prefix(err, "%s", name);
    if (flock(*file, LOCK_EX | LOCK_NB) != 0)
        return fail(err, "%s: %s", name,
                    errno == EWOULDBLOCK ? "another server is using it; give each server its own root_dir"
                                         : strerror(errno));
    return lseek(*file, 0, SEEK_END) <= max_bytes || ftruncate(*file, max_bytes) == 0 ||
           fail(err, "%s: %s", name, strerror(errno));
}

static bool open_files(block_files *files, int folder, int32_t rank, const char *kind, error *err)
{
    char index[64], data[64];
    snprintf(index, sizeof index, "rank%d-%s.index", rank, kind);
    snprintf(data, sizeof data, "rank%d-%s.data", rank, kind);
    if (!open_file(&files->index, folder, index, files->n_blocks * (int64_t)sizeof(index_record), err) ||
        !open_file(&files->data, folder, data, files->n_blocks * files->block_bytes, err))
        return false;
    files->direct_data = openat(folder, data, O_RDONLY | O_DIRECT | O_NOFOLLOW | O_CLOEXEC);
    if (files->direct_data < 0)
        log_info("the disk cache reads %s through the page cache, which is slower, since O_DIRECT fails: %s",
                 data, strerror(errno));
    return true;
}

/* A record that cannot be read counts as absent. */
static void scan_index(disk_cache *disk, const block_files *files)
{
    enum { RECORDS_AT_ONCE = 256 };
    index_record records[RECORDS_AT_ONCE];
    int64_t n_records = lseek(files->index, 0, SEEK_END) / (int64_t)sizeof *records;
    for (int64_t first = 0; first < n_records; first += RECORDS_AT_ONCE) {
        int64_t count = MIN(n_records - first, RECORDS_AT_ONCE);
        error ignored;
        if (!read_at(files->index, records, count * (int64_t)sizeof *records,
                     first * (int64_t)sizeof *records, &ignored))
            continue;
        for (int64_t i = 0; i < count; i++) {
            if (!is_own_record(disk, &records[i]))
                continue;
            found_block found = {.serial = records[i].serial,
                                 .block = {.is_page = files == &disk->pages,
                                           .other = (int32_t)(first + i),
                                           .key = records[i].key}};
            buffer_append(&disk->found, &found, sizeof found);
            disk->latest_serial = MAX(disk->latest_serial, found.serial);
        }
    }
}

static int compare_serials(const void *left, const void *right)
{
    const found_block *a = left, *b = right;
    return (a->serial > b->serial) - (a->serial < b->serial);
}

disk_cache *disk_cache_open(const disk_cache_options *options, error *err)
{
    disk_cache *disk = xcalloc(1, sizeof *disk);
    disk->store_id = options->store_id;
    disk->pages = (block_files){.index = -1,
                                .data = -1,
                                .direct_data = -1,
                                .block_bytes = options->page_bytes,
                                .n_blocks = options->n_pages};
    disk->snapshots = (block_files){.index = -1,
                                    .data = -1,
                                    .direct_data = -1,
                                    .block_bytes = options->snapshot_bytes,
                                    .n_blocks = options->n_snapshots};

    buffer path = {0};
    buffer_printf(&path, "%s/glim-kv-cache/", options->folder);
    bool ok = make_folders(path.data, 0700, err);
    /* With a trailing slash, open() would follow a symbolic link despite O_NOFOLLOW. */
    buffer_truncate(&path, path.length - 1);
    int folder = ok ? open(path.data, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC) : -1;
    ok = ok && make_private(folder, 0700, err) &&
         open_files(&disk->pages, folder, options->rank, "pages", err) &&
         open_files(&disk->snapshots, folder, options->rank, "snapshots", err);
    if (!ok)
        error_prefix(err, "the disk cache in %s", path.data);
    if (folder >= 0)
        close(folder);
    buffer_free(&path);
    if (!ok) {
        disk_cache_close(disk);
        return NULL;
    }
    scan_index(disk, &disk->pages);
    scan_index(disk, &disk->snapshots);
    if (disk->found.length > 0)
        qsort(disk->found.data, disk->found.length / sizeof(found_block), sizeof(found_block),
              compare_serials);
    return disk;
}

void disk_cache_close(disk_cache *disk)
{
    if (!disk)
        return;
    const int files[] = {disk->pages.index,     disk->pages.data,     disk->pages.direct_data,
                         disk->snapshots.index, disk->snapshots.data, disk->snapshots.direct_data};
    for (size_t i = 0; i < COUNT_OF(files); i++)
        if (files[i] >= 0)
            close(files[i]);
    buffer_free(&disk->found);
    free(disk);
}

void disk_cache_list(const disk_cache *disk, buffer *blocks)
{
    const found_block *found = (const found_block *)disk->found.data;
    for (size_t i = 0; i < disk->found.length / sizeof *found; i++)
        buffer_append(blocks, &found[i].block, sizeof found[i].block);
}
