/* Choosing the path between ranks. All go through the same stages, and after each they tell each
 * other how it went, so that they fall back together. */
#include <stdlib.h>

#include "kernels/cuda/link.cuh"

extern "C" {
#include "kernels/group/group.h"
}

namespace
{

/* What a rank tells the others. */
struct Report {
    Error error; /* none if all is well */
    int card;
    char *boxes;
    NcclName name; /* rank 0's */
};

struct Attempt {
    CudaDevice *gpu;
    Report own;
    Report all[MAX_RANKS];
};

typedef bool Stage(Attempt *attempt, Error *error);

size_t box_bytes(const Wires &wires)
{
    return sizeof(Box) + 2 * wires.half_bytes;
}

/* Among the owner's boxes, of which none is for itself. */
Box *box_among(const Wires &wires, char *boxes, int owner, int sender)
{
    return reinterpret_cast<Box *>(boxes + (sender - (sender > owner)) * box_bytes(wires));
}

/* ---- Stages ---- */

/* Not from the driver's pool, which other cards cannot reach. */
template <typename T>
bool allocate(CudaDevice *gpu, T **block, size_t bytes, Error *error)
{
    const char *doing = "allocating memory for the exchange between ranks";
    return cuda_ok(cudaMalloc(block, bytes), doing, error) &&
           cuda_ok(cudaMemsetAsync(*block, 0, bytes, gpu->stream), doing, error) &&
           cuda_ok(cudaStreamSynchronize(gpu->stream), doing, error);
}

/* What is sent stays in this rank's own boxes, unless a later stage finds others. */
bool make_boxes(Attempt *attempt, Error *error)
{
    CudaDevice *gpu = attempt->gpu;
    Link *link = gpu->link;
    Wires &wires = link->wires;
    size_t bytes = (wires.ranks - 1) * box_bytes(wires);
    bool ok = link->boxes_are_on_host ? cuda_pin(&link->boxes, bytes, error)
                                      : allocate(gpu, &link->boxes, bytes, error);
    for (int rank = 0; ok && rank < wires.ranks; rank++) {
        if (rank != wires.rank) {
            wires.to[rank] = wires.from[rank] = box_among(wires, link->boxes, wires.rank, rank);
        }
    }
    attempt->own.boxes = link->boxes;
    return ok && allocate(gpu, &wires.tallies, sizeof(Tallies), error);
}

bool make_boxes_on_host(Attempt *attempt, Error *error)
{
    attempt->gpu->link->boxes_are_on_host = true;
    return make_boxes(attempt, error);
}

bool find_others_boxes(Attempt *attempt, Error *)
{
    Wires &wires = attempt->gpu->link->wires;
    for (int rank = 0; rank < wires.ranks; rank++) {
        if (rank != wires.rank) {
            wires.to[rank] = box_among(wires, attempt->all[rank].boxes, rank, wires.rank);
        }
    }
    return true;
}

bool reach_other_cards(Attempt *attempt, Error *error)
{
    const CudaDevice *gpu = attempt->gpu;
    for (int rank = 0; rank < gpu->link->wires.ranks; rank++) {
        int card = attempt->all[rank].card;
        cudaError_t status = card == gpu->card ? cudaSuccess : cudaDeviceEnablePeerAccess(card, 0);
        cudaGetLastError();
        if (status != cudaSuccess && status != cudaErrorPeerAccessAlreadyEnabled) {
            return error_set(error, ERROR_SYSTEM, "GPU %d cannot reach GPU %d (%s)", gpu->card,
                             card, cudaGetErrorString(status));
        }
    }
    return find_others_boxes(attempt, error);
}

bool open_nccl(Attempt *attempt, Error *error)
{
    Link *link = attempt->gpu->link;
    if (link->options.shares_card && link->options.launch.ranks == 0) {
        return error_set(error, ERROR_SYSTEM, "it takes no two ranks of one process on one GPU");
    }
    link->nccl = nccl_open(error);
    return link->nccl && make_boxes(attempt, error) &&
           (link->wires.rank > 0 || nccl_make_name(link->nccl, &attempt->own.name, error));
}

bool join_nccl(Attempt *attempt, Error *error)
{
    const CudaDevice *gpu = attempt->gpu;
    return nccl_join(gpu->link->nccl, attempt->all[0].name, gpu->base.peers, error);
}

bool probe(Attempt *attempt, Error *error)
{
    return link_probe(attempt->gpu, error);
}

/* ---- Paths ---- */

struct Path {
    const char *name;
    Stage *stages[3];
};

const Path PEER_MEMORY = {"peer memory", {make_boxes, reach_other_cards, probe}};
const Path NCCL = {"NCCL", {open_nccl, join_nccl, probe}};
const Path HOST_MEMORY = {"pinned host memory", {make_boxes_on_host, find_others_boxes, probe}};
const Path LOOP = {"a loop back to the one rank that runs", {make_boxes}};

void disconnect(Link *link)
{
    nccl_close(link->nccl);
    if (link->boxes_are_on_host) {
        cudaFreeHost(link->boxes);
    } else {
        cudaFree(link->boxes);
    }
    cudaFree(link->wires.tallies);
    link->nccl = nullptr;
    link->boxes = nullptr;
    link->boxes_are_on_host = false;
    link->wires.tallies = nullptr;
}

/* On a failure, all ranks have the same error. */
bool run_stage(Attempt *attempt, Stage *stage, Error *error)
{
    const Device *device = &attempt->gpu->base;
    Error failure = {};
    if (!stage(attempt, &failure)) {
        attempt->own.error = failure;
    }
    if (!group_gather(device, &attempt->own, attempt->all, sizeof(Report), error)) {
        return false;
    }
    for (int rank = 0; rank < device->peers->count; rank++) {
        if (attempt->all[rank].error.kind != ERROR_NONE) {
            *error = attempt->all[rank].error;
            return false;
        }
    }
    return true;
}

bool try_path(CudaDevice *gpu, const Path *path, Error *error)
{
    Attempt attempt = {gpu};
    attempt.own.card = gpu->card;
    disconnect(gpu->link);
    gpu->link->wires.signals->has_given_up = false;
    gpu->link->wires.signals->missed = 0;
    for (Stage *stage : path->stages) {
        if (stage && !run_stage(&attempt, stage, error)) {
            return false;
        }
    }
    return true;
}

/* NULL after the last one. */
const Path *next_path(const DeviceOptions &options, const Path *failed)
{
    if (options.rank_alone || options.launch.ranks > 0) {
        const Path *only = options.rank_alone ? &LOOP : &NCCL;
        return failed ? nullptr : only;
    }
    if (!failed) {
        return options.avoids_peer_memory ? &NCCL : &PEER_MEMORY;
    }
    if (failed == &PEER_MEMORY) {
        return &NCCL;
    }
    return failed == &NCCL ? &HOST_MEMORY : nullptr;
}

/* NCCL would take the same way, and hang. It reads this later, once the ranks have met again. */
void keep_nccl_from_peer_memory()
{
    setenv("NCCL_P2P_DISABLE", "1", false);
}

} // namespace

Link *link_open(const DeviceOptions *options, Error *error)
{
    if (options->launch.ranks > 0) { /* so that its lack shows before the weights are read */
        Nccl *nccl = nccl_open(error);
        if (!nccl) {
            return nullptr;
        }
        nccl_close(nccl);
    }
    auto *link = static_cast<Link *>(memory_new(1, sizeof(Link)));
    link->options = *options;
    return link;
}

bool link_connect(CudaDevice *gpu, Error *error)
{
    Link *link = gpu->link;
    if (!link || !link->is_needed || link->is_connected) {
        return true;
    }
    Peers *peers = gpu->base.peers;
    Wires &wires = link->wires;
    Signals *signals = nullptr;
    if (!cuda_pin(&signals, sizeof *signals, error)) {
        return false;
    }
    wires = {peers->rank, peers->count};
    wires.half_bytes = box_half_bytes(peers->count);
    wires.signals = signals;
    wires.patience = static_cast<uint64_t>(1e9 * link->options.timeout);

    Log log = peers->rank == 0 ? link->options.log : Log{};
    const Path *path = next_path(link->options, nullptr);
    while (!try_path(gpu, path, error)) {
        const Path *next = next_path(link->options, path);
        if (!next || !peers->go_on(peers)) {
            return error_prefix(error, "the ranks cannot exchange through %s", path->name);
        }
        log_line(&log, LOG_WARNING, "the ranks try %s, as they cannot exchange through %s: %s",
                 next->name, path->name, error->message);
        if (path == &PEER_MEMORY) {
            keep_nccl_from_peer_memory();
        }
        path = next;
    }
    log_line(&log, LOG_INFO, "exchange: through %s", path->name);
    link->is_connected = true;
    return true;
}

void link_close(Link *link)
{
    if (link) {
        disconnect(link);
        cudaFreeHost(const_cast<Signals *>(link->wires.signals));
        free(link);
    }
}
