/* A greeting to a lobby starts with a proof: a digest of a secret, the lobby's challenge and the rest of the
 * greeting. The secret is never sent, and a proof is of no use twice. */
#pragma once

#include "state/prefix_key.h"

/* Reads the challenge, writes the proof into the greeting, and sends that. */
bool proof_greet(int socket, span secret, void *greeting, size_t n_bytes);
bool proof_holds(span secret, const uint8_t *challenge, const void *greeting, size_t n_bytes);
