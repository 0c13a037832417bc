/* nybble check: this machine's tuned ops against the reference. */
#include <stdio.h>
#include <stdlib.h>

#include "cli/console.h"
#include "cli/options.h"
#include "tools/check/check.h"

/* At once, so that a kernel that hangs or crashes leaves the lines before it. */
static void print_lines(void *context, const char *lines)
{
    (void)context;
    fputs(lines, stdout);
    fflush(stdout);
}

int command_check(const Options *options)
{
    Error error = {0};
    DeviceOptions device;
    Check check = {.only = options->op_filter, .quick = options->quick_check, .print = print_lines};
    CheckTally tally;
    bool ok = runtime_device_options(&options->runtime, &device, &error) &&
              check_open_subjects(&check, device.kind, device.threads, &error) &&
              check_run(&check, &tally, &error);
    check_close_subjects(&check);
    if (!ok) {
        return console_fail(&options->runtime.log, &error);
    }
    printf("\n%d passed, %d failed\n", tally.passed, tally.failed);
    return tally.failed == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
