/* nybble serve */
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "cli/console.h"
#include "cli/options.h"
#include "engine/launched.h"
#include "engine/option_checks.h"
#include "server/server.h"

/* Each client takes a descriptor, and the usual soft limit is only 1,024. */
static void allow_many_clients(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

/* mpirun kills all ranks as soon as one ends, so a follower leaves the first a moment to tell its
 * clients. Exit handlers could wait for a rank that is stuck in its device's driver. */
static int fail(const RuntimeOptions *options, const Error *error, int status)
{
    console_fail(&options->log, error);
    if (options->launch.ranks == 0 && options->tensor_parallel_size <= 1) {
        return status;
    }
    if (options->launch.ranks > 0) {
        launched_call_off(options, error);
    }
    if (options->launch.rank > 0) {
        sleep(1);
    }
    _exit(status);
}

/* mpirun passes signals on to every rank, and it is for the first to end the others. */
static int follow(const RuntimeOptions *options)
{
    signal(SIGINT, SIG_IGN);
    signal(SIGTERM, SIG_IGN);
    signal(SIGPIPE, SIG_IGN);
    Error error = {0};
    return launched_follow(options, &error) ? EXIT_SUCCESS : fail(options, &error, EXIT_FAILURE);
}

static int serve(const Options *options, const RuntimeOptions *runtime_options)
{
    const ServeFlags *flags = &options->serve;
    const Log *log = &options->runtime.log;
    ServerOptions settings = {
        .host = flags->host,
        .port = flags->port,
        .api_keys = flags->api_keys.items,
        .api_key_count = flags->api_keys.count,
        .model = options->runtime.model,
        .model_names = flags->model_names.items,
        .model_name_count = flags->model_names.count,
        .shutdown_timeout = flags->shutdown_timeout,
        .force_usage = flags->force_usage,
        .echo_request_ids = flags->echo_request_ids,
        .media_hosts = flags->media_hosts.items,
        .media_host_count = flags->media_hosts.count,
        .max_images = flags->max_images,
        .drops_media = flags->drops_media,
        .cors.origins = {flags->origins.items, flags->origins.count},
        .cors.methods = {flags->methods.items, flags->methods.count},
        .cors.headers = {flags->headers.items, flags->headers.count},
        .cors.allow_credentials = flags->allow_credentials,
        .log = *log,
    };
    if (settings.model_name_count == 0) {
        settings.model_names = &options->runtime.model;
        settings.model_name_count = 1;
    }
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN); /* a limit on the size of files is a full disk to --cache-dir */
    allow_many_clients();

    Error error = {0};
    Server *server = server_open(&settings, &error);
    Runtime *runtime = server ? runtime_open(runtime_options, &error) : NULL;
    if (runtime && !server_run(server, runtime, &error)) {
        /* Tidying up, even in exit handlers, could wait for ever on a broken device. */
        _exit(console_fail(log, &error));
    }
    int status = runtime ? EXIT_SUCCESS : fail(runtime_options, &error, EXIT_FAILURE);
    runtime_close(runtime);
    server_close(server);
    return status;
}

int command_serve(const Options *options)
{
    RuntimeOptions runtime = options->runtime;
    Error error = {0};
    if (!launched_take_options(&runtime, &error) || !runtime_check_options(&runtime, &error)) {
        return fail(&runtime, &error, EXIT_USAGE);
    }
    return runtime.launch.rank > 0 ? follow(&runtime) : serve(options, &runtime);
}
