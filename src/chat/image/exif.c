/* Reads the orientation tag from EXIF data, which is laid out as a TIFF directory. */
#include "chat/image/formats.h"

#include <string.h>

enum { ORIENTATION_TAG = 0x112, ENTRY_BYTES = 12, ENTRY_VALUE_AT = 8 };

/* Returns 0 for a position beyond the end of the data. */
static size_t read_number(span tiff, size_t at, size_t n_bytes)
{
    if (at > tiff.length || n_bytes > tiff.length - at)
        return 0;
    bool is_big_endian = tiff.data[0] == 'M';
    size_t number = 0;
    for (size_t i = 0; i < n_bytes; i++)
        number = number << 8 | (uint8_t)tiff.data[at + (is_big_endian ? i : n_bytes - 1 - i)];
    return number;
}

int32_t exif_orientation(span exif)
{
    static const char label[6] = "Exif";
    if (exif.length >= sizeof label && memcmp(exif.data, label, sizeof label) == 0)
        exif = (span){exif.data + sizeof label, exif.length - sizeof label};
    if (read_number(exif, 2, 2) != 42)
        return 0;
    size_t directory = read_number(exif, 4, 4), n_entries = read_number(exif, directory, 2);
    for (size_t i = 0; i < n_entries; i++) {
        size_t entry = directory + 2 + i * ENTRY_BYTES, value = read_number(exif, entry + ENTRY_VALUE_AT, 2);
        if (read_number(exif, entry, 2) == ORIENTATION_TAG)
            return value <= 8 ? (int32_t)value : 0;
    }
    return 0;
}
