#include "weights/gguf/files.h"

#include <ctype.h>
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/stat.h>

#define MTP_PREFIX "mtp-"
#define MMPROJ_PREFIX "mmproj-"
#define PART_FORMAT "-%05d-of-%05d"
enum { PART_DIGITS = 5, PART_LENGTH = sizeof "-00001-of-00002" - 1, SUFFIX_LENGTH = sizeof GGUF_SUFFIX - 1 };

enum { UNQUANTISED_BITS = 16 };

/* ---- Names ---- */

static const char *without_folders(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

/* The number that follows the text, or 0. */
static int32_t number_after(const char *at, const char *text)
{
    size_t length = strlen(text);
    bool is_there = strncmp(at, text, length) == 0 && strspn(at + length, "0123456789") == PART_DIGITS;
    return is_there ? (int32_t)strtol(at + length, NULL, 10) : 0;
}

gguf_name gguf_parse_name(const char *path)
{
    const char *file = without_folders(path);
    gguf_name name = {.stem = span_of(file), .part = 1, .n_parts = 1};
    name.is_gguf = name.stem.length > SUFFIX_LENGTH &&
                   strcasecmp(file + name.stem.length - SUFFIX_LENGTH, GGUF_SUFFIX) == 0;
    if (!name.is_gguf)
        return name;
    name.stem.length -= SUFFIX_LENGTH;
    if (strncasecmp(file, MTP_PREFIX, strlen(MTP_PREFIX)) == 0) {
        name.role = GGUF_MTP;
        name.stem = (span){file + strlen(MTP_PREFIX), name.stem.length - strlen(MTP_PREFIX)};
    } else if (strcasestr(file, "mmproj")) {
        name.role = GGUF_MMPROJ;
    } else if (strncasecmp(file, "imatrix", strlen("imatrix")) == 0 ||
               strcasestr(file, "imatrix" GGUF_SUFFIX)) {
        name.role = GGUF_IMATRIX;
    }
    if (name.stem.length < PART_LENGTH)
        return name;
    const char *tail = name.stem.data + name.stem.length - PART_LENGTH;
    int32_t part = number_after(tail, "-"), n_parts = number_after(tail + 1 + PART_DIGITS, "-of-");
    if (part >= 1 && part <= n_parts) {
        name.stem.length -= PART_LENGTH;
        name.part = part;
        name.n_parts = n_parts;
    }
    return name;
}

char *gguf_part_path(const char *path, int32_t part)
{
    gguf_name name = gguf_parse_name(path);
    if (name.part == part)
        return xstrdup(path);
    const char *tail = name.stem.data + name.stem.length;
    buffer other = {0};
    buffer_printf(&other, "%.*s" PART_FORMAT "%s", (int)(tail - path), path, part, name.n_parts,
                  tail + PART_LENGTH);
    return other.data;
}

static const char *path_at(const json_object *paths, size_t index)
{
    return json_span(json_object_array_get_idx(paths, index)).data;
}

static int compare_paths(const void *left, const void *right)
{
    json_object *const *a = left, *const *b = right;
    return strcmp(json_span(*a).data, json_span(*b).data);
}

json_object *gguf_list_models(const json_object *paths, gguf_role role)
{
    /* Any part counts, so that a missing first one is reported by its name. */
    json_object *seen = json_object_new_object(), *models = json_object_new_array();
    for (size_t i = 0; i < json_count(paths); i++) {
        gguf_name name = gguf_parse_name(path_at(paths, i));
        if (!name.is_gguf || name.role != role)
            continue;
        char *first = gguf_part_path(path_at(paths, i), 1);
        if (!json_object_object_get_ex(seen, first, NULL)) {
            json_object_object_add(seen, first, NULL);
            json_object_array_add(models, json_object_new_string(first));
        }
        free(first);
    }
    json_object_put(seen);
    json_object_array_sort(models, compare_paths);
    return models;
}

static bool fail_listing(error *err, const char *problem, const json_object *paths)
{
    buffer names = {0};
    for (size_t i = 0; i < json_count(paths); i++)
        buffer_printf(&names, "%s%s", i > 0 ? ", " : "", without_folders(path_at(paths, i)));
    fail(err, "%s: %s", problem, buffer_span(&names).data);
    buffer_free(&names);
    return false;
}

/* ---- Companions ---- */

/* The number in the last word of a name, such as 4 in Q4_K_M and 16 in BF16. Without one, 16. */
static long bits_in_name(span stem)
{
    size_t at = stem.length;
    while (at > 0 && !strchr("-.", stem.data[at - 1]))
        at--;
    while (at < stem.length && !isdigit((unsigned char)stem.data[at]))
        at++;
    return at < stem.length ? MIN(strtol(stem.data + at, NULL, 10), 64) : UNQUANTISED_BITS;
}

static int count_shared_words(span model, span companion)
{
    if (strncasecmp(companion.data, MMPROJ_PREFIX, strlen(MMPROJ_PREFIX)) == 0)
        companion = (span){companion.data + strlen(MMPROJ_PREFIX),
                           companion.length - MIN(strlen(MMPROJ_PREFIX), companion.length)};
    int count = 0;
    for (size_t i = 0; i <= MIN(model.length, companion.length); i++) {
        int a = i < model.length ? tolower((unsigned char)model.data[i]) : '-';
        int b = i < companion.length ? tolower((unsigned char)companion.data[i]) : '-';
        if (a != b)
            break;
        count += a == '-';
    }
    return count;
}

/* Lower is better. */
static long companion_distance(const char *model, const char *companion, gguf_role role)
{
    enum { ANY_DIFFERENCE_IN_BITS = 100 };
    span ours = gguf_parse_name(model).stem, theirs = gguf_parse_name(companion).stem;
    long wanted_bits = role == GGUF_MTP ? bits_in_name(ours) : UNQUANTISED_BITS;
    return labs(bits_in_name(theirs) - wanted_bits) -
           (long)ANY_DIFFERENCE_IN_BITS * count_shared_words(ours, theirs);
}

static void append_ranked(json_object *ranked, const json_object *paths, const char *model, gguf_role role)
{
    json_object *left = gguf_list_models(paths, role);
    while (json_count(left) > 0) {
        size_t best = 0;
        for (size_t i = 1; i < json_count(left); i++)
            if (companion_distance(model, path_at(left, i), role) <
                companion_distance(model, path_at(left, best), role))
                best = i;
        json_object_array_add(ranked, json_object_new_string(path_at(left, best)));
        json_object_array_del_idx(left, best, 1);
    }
    json_object_put(left);
}

json_object *gguf_rank_companions(const json_object *paths, const char *model, gguf_role role)
{
    json_object *ranked = json_object_new_array();
    append_ranked(ranked, paths, model, role);
    return ranked;
}

const char *gguf_choose_companion(const json_object *ranked, const char *name)
{
    for (size_t i = 0; i < json_count(ranked); i++)
        if (!name || strcmp(without_folders(path_at(ranked, i)), without_folders(name)) == 0)
            return path_at(ranked, i);
    return NULL;
}

/* ---- On disk ---- */

/* The paths of the folder's GGUF files; none if it cannot be read. */
static json_object *list_folder(const char *folder)
{
    json_object *paths = json_object_new_array();
    DIR *entries = opendir(folder);
    buffer path = {0};
    for (const struct dirent *entry; entries && (entry = readdir(entries));) {
        if (entry->d_name[0] == '.' || !gguf_parse_name(entry->d_name).is_gguf)
            continue;
        buffer_truncate(&path, 0);
        buffer_printf(&path, "%s/%s", folder, entry->d_name);
        json_object_array_add(paths, json_object_new_string(path.data));
    }
    if (entries)
        closedir(entries);
    buffer_free(&path);
    return paths;
}

bool gguf_is_in_folder(const char *folder)
{
    json_object *paths = list_folder(folder);
    bool has_any = json_count(paths) > 0;
    json_object_put(paths);
    return has_any;
}

char *gguf_find_model(const char *path, error *err)
{
    struct stat status;
    if (stat(path, &status) != 0 || !S_ISDIR(status.st_mode))
        return gguf_part_path(path, 1);
    json_object *paths = list_folder(path), *models = gguf_list_models(paths, GGUF_MODEL);
    char *first = NULL;
    if (json_count(models) == 1)
        first = xstrdup(path_at(models, 0));
    else if (json_count(models) == 0)
        fail_listing(err, "none of its GGUF files is a model", paths);
    else
        fail_listing(err, "it holds several GGUF models, so name one", models);
    json_object_put(paths);
    json_object_put(models);
    if (!first)
        error_prefix(err, "%s", path);
    return first;
}

json_object *gguf_find_companions(const char *model, gguf_role role)
{
    static const char *const places[] = {".", ".."};
    json_object *ranked = json_object_new_array();
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        buffer folder = {0};
        buffer_printf(&folder, "%.*s%s", (int)(without_folders(model) - model), model, places[i]);
        json_object *paths = list_folder(folder.data);
        append_ranked(ranked, paths, model, role);
        json_object_put(paths);
        buffer_free(&folder);
    }
    return ranked;
}

static bool check_part(const shard *s, size_t index, size_t n_parts, size_t n_tensors, error *err)
{
    int32_t number = 0, count = 1, declared = (int32_t)n_tensors;
    if (!json_get_int32(s->metadata, "split.no", 0, UINT16_MAX, &number, err) ||
        !json_get_int32(s->metadata, "split.count", 0, UINT16_MAX, &count, err) ||
        !json_get_int32(s->metadata, "split.tensors.count", 0, INT32_MAX, &declared, err))
        return false;
    count = MAX(count, 1); /* a model whose parts were merged has a count of 0 */
    if ((size_t)number != index || (size_t)count != n_parts)
        return fail(
            err, "its header says that it is part %d of %d, so its name must end in " PART_FORMAT GGUF_SUFFIX,
            number + 1, count, number + 1, count);
    return (size_t)declared == n_tensors ||
           fail(err, "it is part of a model of %d tensors, but the parts hold %zu", declared, n_tensors);
}

bool gguf_check_parts(shard *const *parts, size_t n_parts, error *err)
{
    size_t n_tensors = 0;
    for (size_t i = 0; i < n_parts; i++)
        n_tensors += parts[i]->n_tensors;
    for (size_t i = 0; i < n_parts; i++)
        if (!check_part(parts[i], i, n_parts, n_tensors, err))
            return error_prefix(err, "%s", parts[i]->path);
    return true;
}

json_object *gguf_read_metadata(const char *path, bool keeps_vocabulary, error *err)
{
    char *first = gguf_find_model(path, err);
    shard *s = first ? shard_open_gguf(first, keeps_vocabulary, err) : NULL;
    json_object *metadata = s ? json_object_get(s->metadata) : NULL;
    shard_close(s);
    free(first);
    return metadata;
}
