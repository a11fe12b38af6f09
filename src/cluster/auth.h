/* Challenge-response authentication with a shared secret. A signed message is a struct that starts with an
 * auth_tag, which is the HMAC-SHA256 of the other side's random challenge and the rest of the struct. So the
 * secret is never sent, and a recorded message cannot be replayed. */
#pragma once

#include "base/buffer.h"
#include "base/common.h"

enum { CHALLENGE_BYTES = 16 };

typedef struct {
    uint8_t bytes[32];
} auth_tag;

/* The operator's GLIM_CLUSTER_KEY. It is empty if that is unset or blank. */
span auth_cluster_key(void);

/* `n_bytes` is the size of the whole message, with its tag. */
void auth_sign(span secret, const uint8_t *challenge, void *message, size_t n_bytes);
bool auth_verify(span secret, const uint8_t *challenge, const void *message, size_t n_bytes);

/* The client's side of a handshake_listener: reads the challenge, signs the hello and sends it. */
bool auth_send_hello(int socket, span secret, void *hello, size_t n_bytes);
