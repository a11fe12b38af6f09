#include "cluster/auth.h"

#include "base/sockets.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <stdlib.h>
#include <string.h>

span auth_cluster_key(void)
{
    const char *key = getenv("GLIM_CLUSTER_KEY");
    return span_of(key && key[strspn(key, " \t\r\n")] ? key : "");
}

static auth_tag compute_tag(span secret, const uint8_t *challenge, const void *message, size_t n_bytes)
{
    /* libcrypto is linked statically, so the host's openssl.cnf is written for another build of it. */
    OPENSSL_init_crypto(OPENSSL_INIT_NO_LOAD_CONFIG | OPENSSL_INIT_NO_ATEXIT, NULL);
    buffer signed_bytes = {0};
    buffer_append(&signed_bytes, challenge, CHALLENGE_BYTES);
    buffer_append(&signed_bytes, (const auth_tag *)message + 1, n_bytes - sizeof(auth_tag));
    auth_tag tag;
    if (!HMAC(EVP_sha256(), secret.data, (int)secret.length, (const uint8_t *)signed_bytes.data,
              signed_bytes.length, tag.bytes, NULL))
        die("libcrypto cannot compute an HMAC");
    buffer_free(&signed_bytes);
    return tag;
}

void auth_sign(span secret, const uint8_t *challenge, void *message, size_t n_bytes)
{
    *(auth_tag *)message = compute_tag(secret, challenge, message, n_bytes);
}

bool auth_verify(span secret, const uint8_t *challenge, const void *message, size_t n_bytes)
{
    auth_tag expected = compute_tag(secret, challenge, message, n_bytes);
    return CRYPTO_memcmp(&expected, message, sizeof expected) == 0;
}

bool auth_send_hello(int socket, span secret, void *hello, size_t n_bytes)
{
    uint8_t challenge[CHALLENGE_BYTES];
    if (!socket_receive(socket, challenge, sizeof challenge))
        return false;
    auth_sign(secret, challenge, hello, n_bytes);
    return socket_send(socket, hello, n_bytes);
}
