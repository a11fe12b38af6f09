#include "state/direct_read.h"

#include "base/buffer.h"
#include "base/common.h"

#include <errno.h>
#include <libdeflate.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include <zlib.h>

enum { MAX_THREADS = 8, PIECE_BYTES = 1 << 20, ALIGNMENT = 4096 };
/* A thread's staging buffer is one huge page, so that the kernel pins it at once and the disk gets one
 * segment. */
enum { STAGING_BYTES = 2 << 20 };
_Static_assert(PIECE_BYTES + ALIGNMENT <= STAGING_BYTES, "a piece may begin and end inside an aligned block");

typedef struct {
    file_range *range;
    int64_t start, n_bytes; /* within the range */
    uint32_t crc;
} range_piece;

typedef struct {
    range_piece *pieces;
    size_t n_pieces;
    atomic_size_t n_taken;
    atomic_bool has_failed;
    error failure;
} shared_reading;

static bool read_piece(range_piece *piece, uint8_t *staging, error *err)
{
    const file_range *range = piece->range;
    int64_t offset = range->offset + piece->start, n_before = offset % ALIGNMENT;
    int64_t n_needed = n_before + piece->n_bytes;
    for (int64_t done = 0; done < n_needed;) {
        ssize_t count = pread(range->file, staging + done, (size_t)(ROUND_UP(n_needed, ALIGNMENT) - done),
                              offset - n_before + done);
        if (count < 0 && errno != EINTR)
            return fail(err, "%s", strerror(errno));
        done += MAX(count, 0);
        /* Only the end of the file stops a read inside an aligned block. */
        if (count == 0 || (done < n_needed && done % ALIGNMENT != 0))
            return fail(err, "a file has been cut short");
    }
    piece->crc = libdeflate_crc32(0, staging + n_before, (size_t)piece->n_bytes);
    memcpy((uint8_t *)range->destination + piece->start, staging + n_before, (size_t)piece->n_bytes);
    return true;
}

static void *read_pieces(void *argument)
{
    shared_reading *r = argument;
    uint8_t *staging = aligned_alloc(STAGING_BYTES, STAGING_BYTES);
    if (!staging)
        die("there is no memory for a buffer to read the disk into");
    madvise(staging, STAGING_BYTES, MADV_HUGEPAGE);
    for (size_t i; !r->has_failed && (i = r->n_taken++) < r->n_pieces;) {
        error err;
        if (!read_piece(&r->pieces[i], staging, &err) && !atomic_exchange(&r->has_failed, true))
            r->failure = err;
    }
    free(staging);
    return NULL;
}

/* If a thread cannot be started, the others do its share. */
static void read_on_threads(shared_reading *r, int64_t n_threads)
{
    pthread_t others[MAX_THREADS - 1];
    int32_t n_others = 0;
    while (n_others < n_threads - 1 && pthread_create(&others[n_others], NULL, read_pieces, r) == 0)
        n_others++;
    read_pieces(r);
    while (n_others > 0)
        pthread_join(others[--n_others], NULL);
}

bool direct_read_ranges(file_range *ranges, size_t n_ranges, error *err)
{
    buffer pieces = {0};
    for (file_range *range = ranges; range < ranges + n_ranges; range++) {
        range->crc = 0;
        for (int64_t start = 0; start < range->n_bytes; start += PIECE_BYTES) {
            range_piece piece = {
                .range = range, .start = start, .n_bytes = MIN(range->n_bytes - start, PIECE_BYTES)};
            buffer_append(&pieces, &piece, sizeof piece);
        }
    }
    shared_reading reading = {.pieces = (range_piece *)pieces.data,
                              .n_pieces = pieces.length / sizeof(range_piece)};
    read_on_threads(&reading, (int64_t)MIN(reading.n_pieces, MAX_THREADS));
    for (size_t i = 0; i < reading.n_pieces; i++) {
        const range_piece *piece = &reading.pieces[i];
        piece->range->crc = (uint32_t)crc32_combine(piece->range->crc, piece->crc, piece->n_bytes);
    }
    buffer_free(&pieces);
    return !reading.has_failed || fail(err, "%s", reading.failure.message);
}
