#include "server/page.h"

#include "base/common.h"

#include <string.h>

/* The assembler finds the files in src/server/page. */
#define EMBED(name, file)                                                                                    \
    __asm__(".pushsection .rodata\n" #name "_start: .incbin \"" file "\"\n" #name "_end:\n.popsection");     \
    extern const char name##_start[] __attribute__((visibility("hidden")));                                  \
    extern const char name##_end[] __attribute__((visibility("hidden")))

EMBED(page_index, "index.html");
EMBED(page_style, "style.css");
EMBED(page_api, "api.js");
EMBED(page_chat, "chat.js");
EMBED(page_copy, "copy.js");
EMBED(page_markdown, "markdown.js");

#define SCRIPT "text/javascript; charset=utf-8"

static const page_file files[] = {
    {"/", "text/html; charset=utf-8", page_index_start, page_index_end},
    {"/page/style.css", "text/css; charset=utf-8", page_style_start, page_style_end},
    {"/page/api.js", SCRIPT, page_api_start, page_api_end},
    {"/page/chat.js", SCRIPT, page_chat_start, page_chat_end},
    {"/page/copy.js", SCRIPT, page_copy_start, page_copy_end},
    {"/page/markdown.js", SCRIPT, page_markdown_start, page_markdown_end},
};

/* Under this policy the page can reach no other host, and the browser refuses to turn any string into HTML.
 */
static const char policy[] =
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

const page_file *page_find(const char *path)
{
    for (const page_file *file = files; file < files + COUNT_OF(files); file++)
        if (strcmp(file->path, path) == 0)
            return file;
    return NULL;
}

void page_write(const page_file *file, struct evkeyvalq *headers, buffer *out)
{
    evhttp_add_header(headers, "Content-Security-Policy", policy);
    evhttp_add_header(headers, "X-Content-Type-Options", "nosniff");
    evhttp_add_header(headers, "Cache-Control", "no-cache");
    buffer_append(out, file->start, (uintptr_t)file->end - (uintptr_t)file->start);
}
