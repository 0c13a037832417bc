/* What the options come to for each of several replicas (see settings.h). */
#include "base/thread_pool.h"
#include "engine/settings.h"

int settings_replicas(const RuntimeOptions *options)
{
    return options->data_parallel_size ? options->data_parallel_size : 1;
}

void settings_take_replica(Settings *settings, int index, int count)
{
    if (count == 1) {
        return;
    }
    int all = settings->device.threads ? settings->device.threads : thread_pool_usable_cores();
    int threads = MAX(all / count + (index < all % count), 1);
    settings->device.threads = threads;
    settings->load.threads = threads;
    settings->device.sharers = count;
    settings->device.card = index;
}
