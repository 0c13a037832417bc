/* The host's part while ranks wait for each other on their GPUs. */
#include "kernels/cuda/link.cuh"

/* Some calls of the driver wait for the GPU while they hold up other threads: a kernel's first
 * launch loads it, and a launch may find its queue full. One that waited for a kernel whose partner
 * is still to be launched would never return. So the threads of one process launch such kernels
 * together. A graph's kernels are loaded beforehand, and launched by one call. */
bool link_meet(CudaDevice *gpu, Extent team)
{
    if (gpu->measuring || gpu->recording) {
        return true;
    }
    Peers *peers = gpu->base.peers;
    char signs[MAX_RANKS];
    Trade trades[MAX_RANKS] = {};
    for (int rank = team.first; rank < extent_end(team); rank++) {
        trades[rank] = {"", 1, &signs[rank], 1};
    }
    bool is_process = gpu->link->options.launch.ranks > 0;
    if (is_process ? peers->go_on(peers) : peers->trade(peers, trades)) {
        return true;
    }
    cuda_give_up(&gpu->base);
    return error_set(&gpu->failure, ERROR_SYSTEM, "another rank has failed");
}

/* After another rank's failure the wait goes on, so that a rank whose GPU hangs stays at its job,
 * and nothing of it is freed. */
bool link_watch(CudaDevice *gpu, Error *error)
{
    Link *link = gpu->link;
    if (!link || !link->wires.signals) {
        return true;
    }
    Peers *peers = gpu->base.peers;
    uint32_t pulse = link->wires.signals->pulse;
    if (pulse != link->pulse_seen) {
        link->pulse_seen = pulse;
        peers->go_on(peers);
    }
    if (!peers->await_device(peers, true)) {
        cuda_give_up(&gpu->base);
    }
    return !link->nccl || nccl_is_sound(link->nccl, error);
}

bool link_end_watch(CudaDevice *gpu, Error *error)
{
    const Link *link = gpu->link;
    if (!link || !link->wires.signals) {
        return true;
    }
    Peers *peers = gpu->base.peers;
    peers->await_device(peers, false);
    const Wires &wires = link->wires;
    if (wires.signals->missed > 0) {
        return error_set(error, ERROR_SYSTEM,
                         "rank %u hangs: nothing has come from its GPU for %g s; if it is only "
                         "slow, raise --distributed-timeout-seconds",
                         wires.signals->missed - 1, 1e-9 * wires.patience);
    }
    return (peers->go_on(peers) && !wires.signals->has_given_up) ||
           error_set(error, ERROR_SYSTEM, "another rank has failed");
}

void cuda_give_up(Device *device)
{
    Link *link = cuda_device(device)->link;
    if (!link || !link->wires.signals) {
        return;
    }
    link->wires.signals->has_given_up = true;
    if (link->nccl) {
        nccl_give_up(link->nccl);
    }
}
