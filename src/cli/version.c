/* `glim --version`: what went into this build, and which optional libraries this machine offers it. */
#include "cli/version.h"

#include "base/common.h"
#include "base/shared_library.h"
#include "commit.h"
#include "glim.h"

#include <event2/event.h>
#include <gif_lib.h>
#include <jconfig.h>
#include <json-c/json_c_version.h>
#include <openssl/crypto.h>
#include <png.h>
#include <stdio.h>
#include <string.h>
#include <utf8proc.h>
#include <webp/decode.h>
#include <yaml.h>

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

static void print_curl_version(void *function)
{
    const char *text = ((const char *(*)(void))function)(); /* "libcurl/8.5.0 OpenSSL/3.0.13 ..." */
    const char *number = text + strcspn(text, "0123456789");
    printf("%.*s", (int)strcspn(number, " "), number);
}

static void print_cublas_version(void *function)
{
    size_t version = ((size_t(*)(void))function)();
    printf("%zu.%zu.%zu", version / 10000, version / 100 % 100, version % 100);
}

static void print_nccl_version(void *function)
{
    int version = 0;
    ((int (*)(int *))function)(&version);
    printf("%d.%d.%d", version / 10000, version / 100 % 100, version % 100);
}

static void print_ucx_version(void *function)
{
    fputs(((const char *(*)(void))function)(), stdout);
}

static void print_zmq_version(void *function)
{
    int major = 0, minor = 0, patch = 0;
    ((void (*)(int *, int *, int *))function)(&major, &minor, &patch);
    printf("%d.%d.%d", major, minor, patch);
}

static void print_optional_libraries(void)
{
    static const struct {
        const char *name, *file, *function;
        void (*print)(void *function);
    } libraries[] = {
        {"libcurl", "libcurl.so.4", "curl_version", print_curl_version},
        {"cuBLASLt", "libcublasLt.so.13", "cublasLtGetVersion", print_cublas_version},
        {"NCCL", "libnccl.so.2", "ncclGetVersion", print_nccl_version},
        {"RCCL", "librccl.so.1", "ncclGetVersion", print_nccl_version},
        {"UCX", "libucp.so.0", "ucp_get_version_string", print_ucx_version},
        {"libzmq", "libzmq.so.5", "zmq_version", print_zmq_version},
    };
    for (size_t i = 0; i < COUNT_OF(libraries); i++) {
        printf("%s%s ", i == 0 ? "opened on use: " : ", ", libraries[i].name);
        void *function = NULL;
        const library_function functions[] = {{libraries[i].function, (void *)&function}, {0}};
        shared_library library = {
            .name = libraries[i].name, .files = {libraries[i].file}, .functions = functions};
        error absent;
        if (shared_library_load(&library, &absent))
            libraries[i].print(function);
        else
            fputs("not found", stdout);
    }
    putchar('\n');
}

void print_version(void)
{
    printf("glim %s\ncommit: %s\nGPUs: %s\n", glim_version(), GLIM_COMMIT, GLIM_GPU_SUPPORT);
    printf(
        "linked: libevent %s, json-c %s, PCRE2 %d.%d, utf8proc %s, LibYAML %s, libcrypto %s, XGrammar %s\n",
        event_get_version(), json_c_version(), PCRE2_MAJOR, PCRE2_MINOR, utf8proc_version(),
        yaml_get_version_string(), OpenSSL_version(OPENSSL_VERSION_STRING), GLIM_XGRAMMAR_VERSION);
    printf("for images: libjpeg-turbo %d.%d.%d, libpng %s, libwebp %d.%d.%d, giflib %d.%d.%d\n",
           LIBJPEG_TURBO_VERSION_NUMBER / 1000000, LIBJPEG_TURBO_VERSION_NUMBER / 1000 % 1000,
           LIBJPEG_TURBO_VERSION_NUMBER % 1000, png_get_libpng_ver(NULL), WebPGetDecoderVersion() >> 16,
           WebPGetDecoderVersion() >> 8 & 0xFF, WebPGetDecoderVersion() & 0xFF, GIFLIB_MAJOR, GIFLIB_MINOR,
           GIFLIB_RELEASE);
    print_optional_libraries();
}
