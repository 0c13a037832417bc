/* The real server and engine on a device that breaks: `failing_server serve MODEL`. Of any further
 * arguments only `--data-parallel-size N`, at the end, counts. The last replica's device fails on
 * the first step whose first row is FATAL_POSITION. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "server/server.h"

enum {
    FATAL_POSITION = 100,
};

/* The device points at `methods`, which leads back to the rest. */
typedef struct {
    DeviceMethods methods;
    const DeviceMethods *real;
} Saboteur;

static bool submit_or_fail(Device *device, const Step *step, Error *error)
{
    if (step_rows(step)[0].position == FATAL_POSITION) {
        return error_set(error, ERROR_SYSTEM, "the device fell off the bus");
    }
    return ((const Saboteur *)device->methods)->real->submit(device, step, error);
}

static void print_line(void *context, LogLevel level, const char *text)
{
    (void)context;
    (void)level;
    fprintf(stderr, "%s\n", text);
}

int main(int count, char **arguments)
{
    if (count < 3) {
        return EXIT_FAILURE;
    }
    signal(SIGPIPE, SIG_IGN);
    const char *model = arguments[2];
    Log log = {.line = print_line};
    ServerOptions settings = {
        .host = "127.0.0.1",
        .model = model,
        .model_names = &model,
        .model_name_count = 1,
        .log = log,
    };
    RuntimeOptions options = {.model = model, .device = "cpu", .threads = 1, .max_num_seqs = 1};
    if (strcmp(arguments[count - 2], "--data-parallel-size") == 0) {
        options.data_parallel_size = (int)strtol(arguments[count - 1], NULL, 10);
    }
    Error error = {0};
    Server *server = server_open(&settings, &error);
    Runtime *runtime = server ? runtime_open(&options, &error) : NULL;
    if (runtime) {
        Device *device = runtime_replica(runtime, runtime->replica_count - 1)->device;
        Saboteur saboteur = {*device->methods, device->methods};
        saboteur.methods.submit = submit_or_fail;
        device->methods = &saboteur.methods;
        if (server_run(server, runtime, &error)) {
            _exit(EXIT_SUCCESS);
        }
    }
    log_line(&log, LOG_ERROR, "error: %s", error.message);
    _exit(EXIT_FAILURE);
}
