/* A GPU that shares the host's memory must never have its weights in the page cache as well. */
#include "model/weights.h"
#include "ops/backend.h"

#include <fcntl.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include <cmocka.h>

#define MODEL "tiny/tiny-flash"

/* The CPU, disguised as a GPU so that loading takes the staged path, and watched at each step. */
static struct {
    device_backend cpu, backend;
    const checkpoint *files;
    size_t cached_at_allocation, n_uploads, most_cached_at_upload;
} watch;

static size_t cached_bytes(const checkpoint *files)
{
    size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE), total = 0;
    for (size_t i = 0; i < files->n_shards; i++) {
        size_t n_bytes = (size_t)files->shards[i]->n_bytes, n_pages = CEIL_DIV(n_bytes, page_bytes);
        void *mapped = mmap(NULL, n_bytes, PROT_READ, MAP_SHARED, files->shards[i]->file, 0);
        unsigned char *is_cached = xcalloc(n_pages, 1);
        assert_int_equal(mincore(mapped, n_bytes, is_cached), 0);
        for (size_t page = 0; page < n_pages; page++)
            total += (is_cached[page] & 1) * page_bytes;
        free(is_cached);
        munmap(mapped, n_bytes);
    }
    return total;
}

static void *watched_alloc(device *d, size_t n_bytes, error *err)
{
    watch.cached_at_allocation = cached_bytes(watch.files);
    return watch.cpu.alloc(d, n_bytes, err);
}

static void watched_upload(device *d, void *to, const void *from, size_t n_bytes)
{
    watch.n_uploads++;
    watch.most_cached_at_upload = MAX(watch.most_cached_at_upload, cached_bytes(watch.files));
    watch.cpu.upload(d, to, from, n_bytes);
}

static void copy_file(const char *from, const char *folder)
{
    buffer path = {0};
    buffer_printf(&path, "%s%s", folder, strrchr(from, '/'));
    int source = open(from, O_RDONLY), target = open(path.data, O_WRONLY | O_CREAT, 0600);
    assert_true(source >= 0 && target >= 0);
    while (sendfile(target, source, NULL, 1 << 30) > 0)
        ;
    close(source);
    close(target);
    buffer_free(&path);
}

/* Opens a private copy, which like a fresh download is all in the page cache and not yet on the disk. The
 * files are then unlinked, so that nothing is left behind. */
static model_weights *describe_copy(checkpoint **files)
{
    error err;
    char folder[] = "/var/tmp/glim-page-cache-XXXXXX", index[sizeof folder + sizeof CHECKPOINT_INDEX_FILE];
    assert_non_null(mkdtemp(folder));
    checkpoint *original = checkpoint_open(MODEL, &err);
    for (size_t i = 0; i < original->n_shards; i++)
        copy_file(original->shards[i]->path, folder);
    checkpoint_close(original);
    copy_file(MODEL "/" CHECKPOINT_INDEX_FILE, folder);

    model_config config;
    assert_true(config_read(&config, MODEL, &err));
    model_weights *weights = weights_describe(&config, folder, DTYPE_BF16, &err);
    *files = checkpoint_open(folder, &err);
    assert_non_null(*files);
    for (size_t i = 0; i < (*files)->n_shards; i++)
        unlink((*files)->shards[i]->path);
    snprintf(index, sizeof index, "%s/" CHECKPOINT_INDEX_FILE, folder);
    unlink(index);
    rmdir(folder);
    return weights;
}

/* Returns the bytes that were cached at first. */
static size_t load_watched(bool is_integrated, bool *can_evict)
{
    error err;
    checkpoint *files;
    model_weights *weights = describe_copy(&files);
    size_t at_first = cached_bytes(files);
    device *dev = device_open(DEVICE_CPU, &err);
    dispatcher *ops = dispatcher_create(dev, DTYPE_BF16);
    memset(&watch, 0, sizeof watch);
    watch.files = files;
    watch.cpu = watch.backend = *dev->backend;
    watch.backend.alloc = watched_alloc;
    watch.backend.upload = watched_upload;
    dev->backend = &watch.backend;
    dev->info.kind = DEVICE_CUDA;
    dev->info.is_integrated = is_integrated;
    assert_true(weights_load(weights, ops, &err));

    for (size_t i = 0; i < files->n_shards; i++) {
        fsync(files->shards[i]->file);
        posix_fadvise(files->shards[i]->file, 0, 0, POSIX_FADV_DONTNEED);
    }
    *can_evict = cached_bytes(files) < at_first / 10;
    weights_free(weights);
    dispatcher_free(ops);
    device_close(dev);
    checkpoint_close(files);
    return at_first;
}

static void an_integrated_gpu_keeps_its_weights_out_of_the_page_cache(void **state)
{
    (void)state;
    bool can_evict;
    size_t at_first = load_watched(true, &can_evict);
    if (!can_evict)
        skip(); /* as on tmpfs */
    assert_true(at_first > 10 << 20 && watch.n_uploads >= 8);
    assert_in_range(watch.cached_at_allocation, 0, at_first / 10);
    assert_in_range(watch.most_cached_at_upload, 0, at_first / 2);
}

/* There the cache costs the GPU nothing, and makes the next start quick. */
static void a_discrete_gpu_leaves_the_page_cache_alone(void **state)
{
    (void)state;
    bool can_evict;
    size_t at_first = load_watched(false, &can_evict);
    assert_true(watch.most_cached_at_upload > at_first / 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_integrated_gpu_keeps_its_weights_out_of_the_page_cache),
        cmocka_unit_test(a_discrete_gpu_leaves_the_page_cache_alone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
