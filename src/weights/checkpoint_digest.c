#include "weights/checkpoint_digest.h"

#include "base/common.h"

/* The newer interface allocates memory for each digest. */
#define OPENSSL_API_COMPAT 10101
#include <omp.h>
#include <openssl/sha.h>
#include <stdlib.h>
#include <string.h>

enum {
    SAMPLE_BYTES = 4 << 10,
    MAX_WHOLE_BYTES = 64 << 10, /* covers every norm, bias and router correction */
    MAX_GAP_BYTES = 4 << 20,
    SHARED_BYTES =
        64 << 20,   /* divided among the tensors, so that a model with few of them is read more closely */
    N_READERS = 16, /* the reads are small and scattered, so they wait for latency and not for a core */
};

static int64_t count_samples(const stored_tensor *t, size_t n_tensors)
{
    int64_t count = MAX(SHARED_BYTES / SAMPLE_BYTES / (int64_t)n_tensors, t->n_bytes / MAX_GAP_BYTES);
    /* Where one tensor stacks a layer's experts, a fine-tune may have changed only one of them. */
    return MAX(MAX(count, 2), t->shape.rank == 3 ? t->shape.sizes[0] : 0);
}

static bool digest_tensor(const stored_tensor *t, size_t n_tensors, uint8_t *digest, error *err)
{
    SHA256_CTX context;
    SHA256_Init(&context);
    SHA256_Update(&context, t->name, strlen(t->name) + 1);
    SHA256_Update(&context, t->type_name, strlen(t->type_name) + 1);
    SHA256_Update(&context, t->shape.sizes, (size_t)t->shape.rank * sizeof *t->shape.sizes);

    int64_t n_reads = count_samples(t, n_tensors);
    bool is_whole = t->n_bytes <= MAX_WHOLE_BYTES || n_reads >= t->n_bytes / SAMPLE_BYTES;
    int64_t length = is_whole ? MAX_WHOLE_BYTES : SAMPLE_BYTES;
    int64_t stride = is_whole ? length : t->n_bytes / n_reads;
    if (is_whole)
        n_reads = CEIL_DIV(t->n_bytes, length);
    uint8_t *bytes = xmalloc((size_t)length);
    bool ok = true;
    for (int64_t i = 0; ok && i < n_reads; i++) {
        size_t n_bytes = (size_t)MIN(length, t->n_bytes - i * stride);
        ok = stored_read(t, i * stride, n_bytes, bytes, err);
        SHA256_Update(&context, bytes, ok ? n_bytes : 0);
    }
    free(bytes);
    SHA256_Final(digest, &context);
    return ok;
}

bool checkpoint_digest(const checkpoint *c, uint8_t digest[CHECKPOINT_DIGEST_BYTES], error *err)
{
    uint8_t *digests = xcalloc(c->n_tensors, CHECKPOINT_DIGEST_BYTES);
    bool ok = true;
#pragma omp parallel for schedule(dynamic, 16) num_threads(N_READERS)
    for (size_t i = 0; i < c->n_tensors; i++) {
        error cause;
        if (digest_tensor(c->tensors[i], c->n_tensors, digests + i * CHECKPOINT_DIGEST_BYTES, &cause))
            continue;
#pragma omp critical
        ok = fail(err, "%s", cause.message);
    }
    /* Idle threads would count against the cores of whichever thread later runs the model. */
    omp_pause_resource_all(omp_pause_soft);
    SHA256_CTX context;
    SHA256_Init(&context);
    SHA256_Update(&context, digests, c->n_tensors * CHECKPOINT_DIGEST_BYTES);
    SHA256_Final(digest, &context);
    free(digests);
    return ok;
}
