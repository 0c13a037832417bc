#include "engine/launched.h"

#include "kernels/group/group.h"

bool launched_take_options(RuntimeOptions *options, Error *error)
{
    options->launch = launch_find();
    int processes = options->launch.ranks;
    if (processes > 0 && options->data_parallel_size > 1) {
        return error_field(error, "data_parallel_size",
                           "--data-parallel-size does not go with mpirun: start a server for each "
                           "replica");
    }
    return processes == 0 || processes == options->tensor_parallel_size ||
           error_field(error, "tensor_parallel_size",
                       "mpirun has started %d processes, and each is one rank: give it and "
                       "--tensor-parallel-size the same number, up to %d",
                       processes, MAX_RANKS);
}

/* After a failure nothing is closed, as the process is about to end, and a rank may be stuck. */
bool launched_follow(const RuntimeOptions *options, Error *error)
{
    RuntimeOptions bare = *options;
    bare.skip_text = true;
    bare.cache_ram = RUNTIME_NO_CACHE_RAM;
    bare.cache_dir = NULL;
    bare.cache_disk = 0;
    bare.cache_writes = NULL;
    bare.log = (Log){0};
    Runtime *runtime = runtime_open(&bare, error);
    if (!runtime || !group_follow(runtime->device, error)) {
        return false;
    }
    runtime_close(runtime);
    return true;
}

void launched_call_off(const RuntimeOptions *options, const Error *cause)
{
    crew_call_off(options->launch, cause);
}
