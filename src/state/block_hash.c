#include "state/block_hash.h"

#include "base/text_encoding.h"

/* OpenSSL's newer EVP interface allocates for each digest, and would add megabytes to libglim. */
#define OPENSSL_API_COMPAT 10101
#include <openssl/sha.h>

/* Each kind of digest starts with a different byte. Otherwise a client could choose a salt that equals the
 * input of a page's hash, and so get a key from another user's chain. */
static SHA256_CTX begin_digest(char kind)
{
    SHA256_CTX context;
    SHA256_Init(&context);
    SHA256_Update(&context, &kind, sizeof kind);
    return context;
}

static block_hash end_digest(SHA256_CTX *context)
{
    block_hash key;
    _Static_assert(sizeof key.bytes == SHA256_DIGEST_LENGTH, "a key is a whole digest");
    SHA256_Final(key.bytes, context);
    return key;
}

block_hash block_hash_of_salt(span salt)
{
    SHA256_CTX context = begin_digest('S');
    SHA256_Update(&context, salt.data, salt.length);
    return end_digest(&context);
}

block_hash block_hash_add_tenant(const block_hash *before, span tenant)
{
    if (tenant.length == 0)
        return *before;
    SHA256_CTX context = begin_digest('T');
    SHA256_Update(&context, before->bytes, sizeof before->bytes);
    SHA256_Update(&context, tenant.data, tenant.length);
    return end_digest(&context);
}

block_hash block_hash_extend(const block_hash *before, const int32_t *tokens, int32_t n_tokens)
{
    SHA256_CTX context = begin_digest('P');
    SHA256_Update(&context, before->bytes, sizeof before->bytes);
    SHA256_Update(&context, tokens, (size_t)n_tokens * sizeof *tokens);
    return end_digest(&context);
}

block_hash block_hash_of_image(int32_t width, span pixels)
{
    SHA256_CTX context = begin_digest('I');
    SHA256_Update(&context, &width, sizeof width);
    SHA256_Update(&context, pixels.data, pixels.length);
    return end_digest(&context);
}

block_hash block_hash_add_image(const block_hash *before, const block_hash *image, int32_t position)
{
    SHA256_CTX context = begin_digest('A');
    SHA256_Update(&context, before->bytes, sizeof before->bytes);
    SHA256_Update(&context, image->bytes, sizeof image->bytes);
    SHA256_Update(&context, &position, sizeof position);
    return end_digest(&context);
}

block_hash_text block_hash_to_text(const block_hash *hash)
{
    block_hash_text hex;
    hex_encode(hex.text, hash->bytes, sizeof hash->bytes);
    return hex;
}
