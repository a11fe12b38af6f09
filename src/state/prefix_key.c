#include "state/prefix_key.h"

/* The later interface allocates for each digest, and links megabytes. */
#define OPENSSL_API_COMPAT 10101
#include <openssl/sha.h>

/* A digest starts with its kind, or a salt could spell out a link of someone else's chain. */
static SHA256_CTX begin_digest(char kind)
{
    SHA256_CTX context;
    SHA256_Init(&context);
    SHA256_Update(&context, &kind, sizeof kind);
    return context;
}

static prefix_key end_digest(SHA256_CTX *context)
{
    prefix_key key;
    _Static_assert(sizeof key.bytes == SHA256_DIGEST_LENGTH, "a key is a whole digest");
    SHA256_Final(key.bytes, context);
    return key;
}

prefix_key prefix_key_of_salt(span salt)
{
    SHA256_CTX context = begin_digest('S');
    SHA256_Update(&context, salt.data, salt.length);
    return end_digest(&context);
}

prefix_key prefix_key_extend(const prefix_key *before, const int32_t *tokens, int32_t n_tokens)
{
    SHA256_CTX context = begin_digest('P');
    SHA256_Update(&context, before->bytes, sizeof before->bytes);
    SHA256_Update(&context, tokens, (size_t)n_tokens * sizeof *tokens);
    return end_digest(&context);
}

prefix_key prefix_key_of_picture(int32_t width, span pixels)
{
    SHA256_CTX context = begin_digest('I');
    SHA256_Update(&context, &width, sizeof width);
    SHA256_Update(&context, pixels.data, pixels.length);
    return end_digest(&context);
}

prefix_key prefix_key_add_picture(const prefix_key *before, const prefix_key *picture, int32_t position)
{
    SHA256_CTX context = begin_digest('A');
    SHA256_Update(&context, before->bytes, sizeof before->bytes);
    SHA256_Update(&context, picture->bytes, sizeof picture->bytes);
    SHA256_Update(&context, &position, sizeof position);
    return end_digest(&context);
}
