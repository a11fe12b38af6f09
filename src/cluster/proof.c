#include "cluster/proof.h"

#include "base/sockets.h"

#include <string.h>

/* All three parts have fixed lengths, so no digest can be extended into another's. */
static prefix_key make_proof(span secret, const uint8_t *challenge, const void *greeting, size_t n_bytes)
{
    prefix_key of_secret = prefix_key_of_salt(secret);
    buffer all = {0};
    buffer_append(&all, &of_secret, sizeof of_secret);
    buffer_append(&all, challenge, CHALLENGE_BYTES);
    buffer_append(&all, (const prefix_key *)greeting + 1, n_bytes - sizeof(prefix_key));
    prefix_key proof = prefix_key_of_salt(buffer_span(&all));
    buffer_free(&all);
    return proof;
}

bool proof_greet(int socket, span secret, void *greeting, size_t n_bytes)
{
    uint8_t challenge[CHALLENGE_BYTES];
    if (!socket_receive(socket, challenge, sizeof challenge))
        return false;
    *(prefix_key *)greeting = make_proof(secret, challenge, greeting, n_bytes);
    return socket_send(socket, greeting, n_bytes);
}

/* Its time does not depend on where they differ. */
bool proof_holds(span secret, const uint8_t *challenge, const void *greeting, size_t n_bytes)
{
    prefix_key right = make_proof(secret, challenge, greeting, n_bytes);
    uint8_t difference = 0;
    for (size_t i = 0; i < sizeof right.bytes; i++)
        difference |= right.bytes[i] ^ ((const uint8_t *)greeting)[i];
    return difference == 0;
}
