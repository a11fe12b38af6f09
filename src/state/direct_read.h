/* Reads many ranges of files at an SSD's full speed, and checksums them on the way.
 *
 * An SSD needs several large reads under way, so threads share the work, and a long range is cut into pieces.
 * The reads suit a file that was opened with O_DIRECT, which takes a tenth of the processor time that the
 * page cache does. A range itself need not be aligned. */
#pragma once

#include "base/error.h"

#include <stddef.h>
#include <stdint.h>

typedef struct {
    int file;
    int64_t offset, n_bytes;
    void *destination;
    uint32_t crc; /* gets the CRC-32 of the bytes */
} file_range;

/* Stops at the first failure. */
bool direct_read_ranges(file_range *ranges, size_t n_ranges, error *err);
