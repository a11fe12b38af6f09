/* Safetensors headers and indexes: sound ones are read, and no lie in one is believed. */
#include "base/buffer.h"
#include "ops/random.h"
#include "weights/checkpoint.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cmocka.h>

#define INDEX "model.safetensors.index.json"

/* JSON below is written with single quotes. */
#define TENSOR(name, dtype, shape, offsets)                                                                  \
    "'" name "':{'dtype':'" dtype "','shape':[" shape "],'data_offsets':[" offsets "]}"
#define SOUND_HEADER                                                                                         \
    "{" TENSOR("b", "F32", "1,2", "6,14") ",'__metadata__':{'format':'pt'}," TENSOR(                         \
        "a", "BF16", "3", "0,6") "," TENSOR("empty", "F8_E4M3", "0,5", "14,14") "}  "

static char folder[] = "/tmp/glim-safetensors-XXXXXX";

static const char *path_of(const char *name)
{
    static char path[256];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return path;
}

static void write_file(const char *name, span content)
{
    FILE *file = fopen(path_of(name), "wbe");
    assert_non_null(file);
    assert_int_equal(fwrite(content.data, 1, content.length, file), content.length);
    fclose(file);
}

static void append_json(buffer *out, const char *text)
{
    for (; *text; text++)
        buffer_append_byte(out, *text == '\'' ? '"' : *text);
}

static buffer shard_bytes(const char *header, size_t n_data)
{
    static const uint8_t data[32] = {0x80, 0x3F, 0x00, 0xC0, 0x20, 0x41, 0,
                                     0,    0,    0x3F, 0x31, 0x08, 0xE0, 0x40};
    buffer out = {0};
    uint64_t length = strlen(header);
    buffer_append(&out, &length, sizeof length);
    append_json(&out, header);
    buffer_append(&out, data, n_data);
    return out;
}

static void write_shard(const char *name, const char *header, size_t n_data)
{
    buffer content = shard_bytes(header, n_data);
    write_file(name, buffer_span(&content));
    buffer_free(&content);
}

static void write_index(const char *json)
{
    buffer text = {0};
    append_json(&text, json);
    write_file(INDEX, buffer_span(&text));
    buffer_free(&text);
}

static void assert_mentions(const error *err, const char *cause)
{
    if (!strstr(err->message, cause))
        fail_msg("\"%s\" does not mention \"%s\"", err->message, cause);
}

static void assert_shard_refused(const char *cause)
{
    error err;
    assert_null(shard_open(path_of("one"), &err));
    assert_mentions(&err, path_of("one"));
    assert_mentions(&err, cause);
}

static void reads_tensors_and_widens_them(void **state)
{
    (void)state;
    error err;
    write_shard("one", SOUND_HEADER, 14);
    shard *s = shard_open(path_of("one"), &err);
    assert_non_null(s);
    assert_int_equal(s->n_tensors, 3);
    assert_string_equal(s->tensors[1].name, "b");
    assert_int_equal(s->tensors[1].shape.rank, 2);

    float values[4];
    assert_true(stored_read_floats(&s->tensors[0], 1, 2, values, &err));
    assert_true(stored_read_floats(&s->tensors[1], 0, 2, values + 2, &err));
    assert_memory_equal(values, ((float[]){-2, 10, 0.5F, 7.001F}), sizeof values);

    assert_int_equal(truncate(path_of("one"), s->tensors[1].offset + 1), 0);
    assert_false(stored_read_floats(&s->tensors[1], 0, 2, values, &err));
    assert_mentions(&err, "tensor b: the file is truncated");
    shard_close(s);
}

/* The fault: a loader that trusts the counts, sizes and offsets that a small file declares. */
static void refuses_a_header_that_lies(void **state)
{
    (void)state;
    static const struct {
        const char *header;
        size_t n_data;
        const char *cause;
    } cases[] = {
        {"{" TENSOR("x", "F32", "1099511627776", "0,4398046511104") "}", 4,
         "tensor x: the file is truncated"},
        {"{" TENSOR("x", "F32", "4611686018427387905", "0,4") "}", 4, "too large"},
        {"{" TENSOR("x", "U8", "4294967296,4294967296", "0,0") "}", 0, "too large"},
        {"{" TENSOR("x", "U8", "18446744073709551620", "0,4") "}", 4, "shape"},
        {"{" TENSOR("x", "U8", "-2,-2", "0,4") "}", 4, "shape"},
        {"{" TENSOR("x", "U8", "1,1,1,1,1,1,1,1,1", "0,1") "}", 1, "more than 8 dimensions"},
        {"{" TENSOR("x", "U8", "4", "9223372036854775803,9223372036854775807") "}", 4, "truncated"},
        {"{" TENSOR("x", "U8", "4", "-4,0") "}", 4, "data_offsets"},
        {"{" TENSOR("x", "U8", "4", "4,0") "}", 4, "data_offsets"},
        {"{" TENSOR("x", "U8", "4", "4") "}", 4, "two integers"},
        {"{" TENSOR("x", "F32", "4", "0,4") "}", 4, "has 4 bytes, but its dtype and shape take 16"},
        {"{" TENSOR("x", "F7", "4", "0,4") "}", 4, "unknown dtype \"F7\""},
        {"{" TENSOR("x", "U8", "4", "0,4") "," TENSOR("y", "U8", "4", "2,6") "}", 6, "x and y overlap"},
        {"{" TENSOR("x", "U8", "4", "0,4") "," TENSOR("x", "U8", "4", "4,8") "}", 8, "before tensor x"},
        {"{" TENSOR("x", "U8", "4", "0,4") "}", 7, "last 3 bytes"},
        {"{'x':null}", 0, "tensor x"},
        {"{'x':{'dtype':'U8','shape':[1]}}", 1, "data_offsets"},
        {"[]", 0, "header"},
        {"", 0, "header"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        write_shard("one", cases[i].header, cases[i].n_data);
        assert_shard_refused(cases[i].cause);
    }

    const uint64_t lengths[] = {93, (uint64_t)1 << 40, UINT64_MAX - 7, UINT64_MAX};
    for (size_t i = 0; i < COUNT_OF(lengths); i++) {
        char content[100] = {0};
        memcpy(content, &lengths[i], sizeof lengths[i]);
        write_file("one", (span){content, sizeof content});
        assert_shard_refused("it has 100 bytes, and declares a header of");
    }
    write_file("one", (span){(const char *)&(uint64_t){(uint64_t)1 << 32}, 8});
    assert_int_equal(truncate(path_of("one"), (off_t)1 << 33), 0);
    assert_shard_refused("above the limit");
}

static void names_what_is_not_a_shard(void **state)
{
    (void)state;
    write_file("one", span_of("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"));
    assert_shard_refused("Git LFS pointer");
    unlink(path_of("one"));
    assert_shard_refused("No such file");
    assert_int_equal(mkfifo(path_of("one"), 0600), 0);
    assert_shard_refused("not a regular file");
    unlink(path_of("one"));
}

static void refuses_every_truncation(void **state)
{
    (void)state;
    buffer whole = shard_bytes(SOUND_HEADER, 14);
    for (size_t length = 0; length < whole.length; length++) {
        write_file("one", (span){whole.data, length});
        assert_shard_refused("truncated");
    }
    buffer_free(&whole);
}

static void a_mutated_shard_is_refused_or_readable(void **state)
{
    (void)state;
    static const char likely[] = "0123456789-,[]{}\": \0e";
    int n_opened = 0, n_trials = 3000;
    for (int trial = 0; trial < n_trials; trial++) {
        buffer content = shard_bytes(SOUND_HEADER, 14);
        for (int i = 0; i <= trial % 3; i++) {
            uint64_t bits = random_bits((uint64_t)trial, (uint64_t)i);
            content.data[(bits >> 32) % content.length] = likely[bits % sizeof likely];
        }
        write_file("one", buffer_span(&content));
        buffer_free(&content);

        error err;
        shard *s = shard_open(path_of("one"), &err);
        for (size_t i = 0; s && i < s->n_tensors; i++) {
            uint8_t bytes[16];
            assert_in_range(s->tensors[i].n_bytes, 0, sizeof bytes);
            assert_true(stored_read(&s->tensors[i], 0, (size_t)s->tensors[i].n_bytes, bytes, &err));
        }
        n_opened += s != NULL;
        shard_close(s);
    }
    assert_in_range(n_opened, 10, n_trials / 2);
}

static void joins_the_shards_of_an_index(void **state)
{
    (void)state;
    error err;
    write_shard("one", SOUND_HEADER, 14);
    write_shard("two", "{" TENSOR("ab", "U8", "2", "0,2") "}", 2);
    write_index("{'weight_map':{'a':'one','ab':'two','b':'one'}}");
    checkpoint *c = checkpoint_open(folder, &err);
    assert_non_null(c);
    assert_int_equal(c->n_shards, 2);
    assert_int_equal(c->n_tensors, 4); /* what the index forgets is still accounted for */
    assert_int_equal(checkpoint_find(c, "ab"), 1);
    assert_int_equal(checkpoint_find(c, "em"), -1);
    assert_int_equal(checkpoint_find(c, "z"), -1);
    assert_true(checkpoint_has_prefix(c, "em"));
    assert_false(checkpoint_has_prefix(c, "c"));
    checkpoint_close(c);
}

static void refuses_an_index_that_disagrees_with_its_shards(void **state)
{
    (void)state;
    static const struct {
        const char *index, *cause;
    } cases[] = {
        {"{'weight_map':{'a':'one','c':'one'}}", "one: missing tensor c"},
        {"{'weight_map':{'a':'one','b':'two'}}", "tensor a is stored twice"},
        {"{'weight_map':{'a':'three'}}", "three: cannot open"},
        {"{'weight_map':{'a':'./one'}}", "a file in that folder"},
        {"{'weight_map':{'a':'one\\u0000x'}}", "a file in that folder"},
        {"{'weight_map':{'a':1}}", "a file in that folder"},
        {"{'weight_map':[]}", "weight_map"},
        {"{}", "weight_map"},
        {"{", INDEX},
    };
    error err;
    write_shard("one", SOUND_HEADER, 14);
    write_shard("two", "{" TENSOR("a", "U8", "2", "0,2") "}", 2);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        write_index(cases[i].index);
        assert_null(checkpoint_open(folder, &err));
        assert_mentions(&err, cases[i].cause);
    }
    unlink(path_of(INDEX));
    assert_null(checkpoint_open(folder, &err));
    assert_mentions(&err, "has no weights");
}

static int make_folder(void **state)
{
    (void)state;
    return mkdtemp(folder) ? 0 : -1;
}

static int remove_folder(void **state)
{
    (void)state;
    unlink(path_of("one"));
    unlink(path_of("two"));
    unlink(path_of(INDEX));
    return rmdir(folder);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reads_tensors_and_widens_them),
        cmocka_unit_test(refuses_a_header_that_lies),
        cmocka_unit_test(names_what_is_not_a_shard),
        cmocka_unit_test(refuses_every_truncation),
        cmocka_unit_test(a_mutated_shard_is_refused_or_readable),
        cmocka_unit_test(joins_the_shards_of_an_index),
        cmocka_unit_test(refuses_an_index_that_disagrees_with_its_shards),
    };
    return cmocka_run_group_tests(tests, make_folder, remove_folder);
}
