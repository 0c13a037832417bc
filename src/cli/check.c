/* nybble check: this machine's tuned ops against the reference, or its exchange between ranks. */
#include <stdio.h>
#include <stdlib.h>

#include "cli/console.h"
#include "cli/options.h"
#include "tools/check/exchange.h"

/* At once, so that a kernel that hangs or crashes leaves the lines before it. */
static void print_lines(void *context, const char *lines)
{
    (void)context;
    fputs(lines, stdout);
    fflush(stdout);
}

static bool check_ops(Check *check, const DeviceOptions *device, CheckTally *tally, Error *error)
{
    bool ok = check_open_subjects(check, device->kind, device->threads, error) &&
              check_run(check, tally, error);
    check_close_subjects(check);
    return ok;
}

int command_check(const Options *options)
{
    Error error = {0};
    DeviceOptions device;
    Check check = {.only = options->op_filter, .quick = options->quick_check, .print = print_lines};
    CheckTally tally = {0};
    bool ok = runtime_device_options(&options->runtime, &device, &error) &&
              (device.ranks > 1 ? check_exchange(&check, &device, &tally, &error)
                                : check_ops(&check, &device, &tally, &error));
    if (!ok) {
        return console_fail(&options->runtime.log, &error);
    }
    printf("\n%d passed, %d failed\n", tally.passed, tally.failed);
    return tally.failed == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
