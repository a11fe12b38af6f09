#include "base/folders.h"

#include "base/common.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

bool make_folders(const char *path, mode_t mode, error *err)
{
    char *copy = xstrdup(path);
    bool ok = true;
    for (char *slash = copy; ok && *slash && (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        ok = mkdir(copy, mode) == 0 || errno == EEXIST ||
             fail(err, "cannot make %s: %s", copy, strerror(errno));
    }
    free(copy);
    return ok;
}
