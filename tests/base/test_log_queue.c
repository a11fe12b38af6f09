/* The log's queue, with a pipe for standard error that is read only afterwards. */
#include "base/log.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

enum { N_LINES = 5000, PADDING = 1000 };

static void every_line_is_written_whole_and_in_order_or_is_counted(void **state)
{
    (void)state;
    int ends[2], original = dup(STDERR_FILENO);
    assert_int_equal(pipe(ends), 0);
    dup2(ends[1], STDERR_FILENO);
    log_never_block();
    for (int i = 0; i < N_LINES; i++)
        log_info("%d %*s", i, PADDING, "end");

    FILE *log = fdopen(ends[0], "r");
    char line[2 * PADDING];
    long n_seen = 0, n_dropped = 0, n_wrong = 0;
    while (n_seen < N_LINES && fgets(line, sizeof line, log)) {
        if (strstr(line, "log lines were dropped")) {
            long count = strtol(line + strlen("glim: warning: "), NULL, 10);
            n_dropped += count;
            n_seen += count;
        } else {
            n_wrong += strtol(line + strlen("glim: "), NULL, 10) != n_seen++ || !strstr(line, " end\n");
        }
    }
    log_flush();
    dup2(original, STDERR_FILENO);
    fclose(log);
    assert_int_equal(n_wrong, 0);
    assert_int_equal(n_seen, N_LINES);
    assert_in_range(n_dropped, N_LINES / 2, N_LINES - 1000);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_line_is_written_whole_and_in_order_or_is_counted),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
