#include "cluster/kv_transfer/kv_protocol.h"

#include <string.h>

bool kv_check_socket(bool ok, error *err)
{
    if (!ok)
        fail(err, "the other server closed the connection, or said nothing for %d s", KV_TIMEOUT_SECONDS);
    return ok;
}

bool kv_exchange_hello(int socket, const uint8_t *token, kv_hello hello, kv_reply *reply, error *err)
{
    memcpy(hello.protocol, KV_PROTOCOL, sizeof hello.protocol);
    span secret = {(const char *)token, TICKET_TOKEN_BYTES};
    return kv_check_socket(auth_send_hello(socket, secret, &hello, sizeof hello) &&
                               socket_receive(socket, reply, sizeof *reply),
                           err) &&
           ((reply->verdict >= 0 && reply->verdict < N_HANDOVER_VERDICTS) ||
            fail(err, "it does not answer as glim does"));
}

kv_attestation kv_attestation_of(const block_hash *model, const block_hash *prompt, socket_address source)
{
    _Static_assert(sizeof(kv_attestation) == sizeof(auth_tag) + 8 + 2 * sizeof(block_hash) +
                                                 sizeof source.host + sizeof source.port,
                   "every byte is signed, so there must be no padding");
    return (kv_attestation){.protocol = KV_PROTOCOL, .model = *model, .prompt = *prompt, .source = source};
}

bool kv_send_signal(int socket, kv_signal signal, error *err)
{
    return kv_check_socket(socket_send(socket, &(uint8_t){(uint8_t)signal}, 1), err);
}

bool kv_signal_queued(int socket, error *err)
{
    return kv_send_signal(socket, SIGNAL_QUEUED, err) &&
           kv_check_socket(socket_receive(socket, &(uint8_t){0}, 1), err);
}

bool kv_receive_signal(int socket, uint8_t *signal, error *err)
{
    do {
        if (!kv_check_socket(socket_receive(socket, signal, 1), err))
            return false;
    } while (*signal == SIGNAL_QUEUED && kv_send_signal(socket, SIGNAL_QUEUED, err));
    return *signal != SIGNAL_QUEUED;
}

bool kv_wants_any_head(const kv_request *request)
{
    for (int set = 0; set < N_HEAD_SETS; set++)
        if (request->wanted.of[set].count > 0)
            return true;
    return false;
}
