#include "server/http/tls.h"

#include "base/common.h"
#include "base/log.h"

#include <event2/buffer.h>
#include <event2/bufferevent_ssl.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <string.h>
#include <sys/socket.h>

/* ---- The context ---- */

/* The first of OpenSSL's queued errors is the cause, and the later ones only say what it interrupted. */
static bool check(long result, const char *flag, const char *value, error *err)
{
    unsigned long code = ERR_get_error();
    ERR_clear_error();
    if (result == 1)
        return true;
    const char *reason =
        ERR_SYSTEM_ERROR(code) ? strerror(ERR_GET_REASON(code)) : ERR_reason_error_string(code);
    return fail(err, "--%s %s cannot be used: %s", flag, value, reason ? reason : "OpenSSL gives no reason");
}

/* OpenSSL would otherwise ask for the password on the terminal. */
static int refuse_password(char *password, int capacity, int is_writing, void *was_asked)
{
    (void)password, (void)capacity, (void)is_writing;
    *(bool *)was_asked = true;
    return -1;
}

static bool load_identity(SSL_CTX *context, const tls_options *o, error *err)
{
    const char *key_file = o->key_file ? o->key_file : o->certificate_file;
    const char *key_flag = o->key_file ? "ssl-keyfile" : "ssl-certfile";
    bool is_encrypted = false;
    SSL_CTX_set_default_passwd_cb(context, refuse_password);
    SSL_CTX_set_default_passwd_cb_userdata(context, &is_encrypted);
    bool has_chain = check(SSL_CTX_use_certificate_chain_file(context, o->certificate_file), "ssl-certfile",
                           o->certificate_file, err);
    bool ok =
        has_chain &&
        check(SSL_CTX_use_PrivateKey_file(context, key_file, SSL_FILETYPE_PEM), key_flag, key_file, err) &&
        check(SSL_CTX_check_private_key(context), key_flag, key_file, err);
    SSL_CTX_set_default_passwd_cb(context, NULL);
    SSL_CTX_set_default_passwd_cb_userdata(context, NULL);
    if (is_encrypted)
        return fail(err, "the key in %s has a password; remove it with `openssl pkey`", key_file);
    if (has_chain && !ok && !o->key_file)
        return fail(err, "%s does not hold the certificate's key, so give --ssl-keyfile too", key_file);
    return ok;
}

static bool verify_clients(SSL_CTX *context, const tls_options *o, error *err)
{
    static const unsigned char session_name[] = "glim";
    if (o->client_certificates == CLIENT_CERTIFICATE_NONE) {
        if (o->authorities_file)
            log_warning("--ssl-ca-certs has no effect, since no client is asked for a certificate without "
                        "--ssl-cert-reqs");
        return true;
    }
    if (!o->authorities_file)
        return fail(err, "--ssl-cert-reqs needs --ssl-ca-certs, to verify clients' certificates with");
    bool is_required = o->client_certificates == CLIENT_CERTIFICATE_REQUIRED;
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER | (is_required ? SSL_VERIFY_FAIL_IF_NO_PEER_CERT : 0), NULL);
    /* Without this, a verified client that resumes its session gets an error. */
    SSL_CTX_set_session_id_context(context, session_name, sizeof session_name);
    return check(SSL_CTX_load_verify_file(context, o->authorities_file), "ssl-ca-certs", o->authorities_file,
                 err);
}

bool tls_open(const tls_options *o, tls_context **context, error *err)
{
    *context = NULL;
    if (!o->certificate_file)
        return !(o->key_file || o->authorities_file || o->ciphers || o->client_certificates) ||
               fail(err, "the other --ssl options need --ssl-certfile");
    SSL_CTX *made = SSL_CTX_new(TLS_server_method());
    if (!made)
        return fail(err, "OpenSSL cannot start");
    if (SSL_CTX_get_min_proto_version(made) < TLS1_2_VERSION)
        SSL_CTX_set_min_proto_version(made, TLS1_2_VERSION);
    SSL_CTX_set_options(made, SSL_OP_NO_RENEGOTIATION | SSL_OP_CIPHER_SERVER_PREFERENCE);
    /* Most connections are waiting for the model, and need no buffers meanwhile. */
    SSL_CTX_set_mode(made, SSL_MODE_RELEASE_BUFFERS);
    /* Sessions resume by tickets, which cost the server no memory. */
    SSL_CTX_set_session_cache_mode(made, SSL_SESS_CACHE_OFF);
    if (!load_identity(made, o, err) || !verify_clients(made, o, err) ||
        (o->ciphers && !check(SSL_CTX_set_cipher_list(made, o->ciphers), "ssl-ciphers", o->ciphers, err))) {
        SSL_CTX_free(made);
        return false;
    }
    *context = made;
    return true;
}

void tls_close(tls_context *context)
{
    SSL_CTX_free(context);
}

/* ---- Connections ---- */

struct bufferevent *tls_accept(tls_context *context, struct event_base *loop)
{
    SSL *session = SSL_new(context);
    return session ? bufferevent_openssl_socket_new(loop, -1, session, BUFFEREVENT_SSL_ACCEPTING,
                                                    BEV_OPT_CLOSE_ON_FREE)
                   : NULL;
}

bool tls_is_on(struct bufferevent *socket)
{
    return bufferevent_openssl_get_ssl(socket) != NULL;
}

void tls_send_now(struct bufferevent *socket, span message)
{
    SSL *session = bufferevent_openssl_get_ssl(socket);
    if (!session) {
        send(bufferevent_getfd(socket), message.data, message.length, MSG_NOSIGNAL | MSG_DONTWAIT);
    } else if (SSL_is_init_finished(session)) {
        SSL_write(session, message.data, (int)message.length);
        ERR_clear_error();
    }
}

void tls_say_goodbye(struct bufferevent *socket)
{
    SSL *session = bufferevent_openssl_get_ssl(socket);
    /* A reply that was cut short must not look whole. */
    if (session && SSL_is_init_finished(session) &&
        evbuffer_get_length(bufferevent_get_output(socket)) == 0) {
        SSL_shutdown(session);
        ERR_clear_error();
    }
}

void tls_take_pending_input(struct bufferevent *socket)
{
    SSL *session = bufferevent_openssl_get_ssl(socket);
    char bytes[SSL3_RT_MAX_PLAIN_LENGTH];
    int count = session && SSL_pending(session) > 0 ? SSL_read(session, bytes, sizeof bytes) : 0;
    if (count > 0)
        evbuffer_add(bufferevent_get_input(socket), bytes, (size_t)count);
}

/* It is the same function for every connection. */
static bufferevent_data_cb evhttp_on_written;

static void on_written(struct bufferevent *socket, void *argument)
{
    if (evbuffer_get_length(bufferevent_get_output(socket)) == 0)
        evhttp_on_written(socket, argument);
}

void tls_guard_write_callback(struct bufferevent *socket)
{
    if (!bufferevent_openssl_get_ssl(socket))
        return;
    bufferevent_data_cb on_read, on_write;
    bufferevent_event_cb on_event;
    void *argument;
    bufferevent_getcb(socket, &on_read, &on_write, &on_event, &argument);
    if (!on_write || on_write == on_written)
        return;
    evhttp_on_written = on_write;
    bufferevent_setcb(socket, on_read, on_written, on_event, argument);
}
