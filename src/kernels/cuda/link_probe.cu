/* The test of a path between ranks. On some boards the driver offers peer-to-peer, and writes then
 * vanish or arrive out of order. So every rank sends every other a pattern, through both halves of
 * the boxes. */
#include <sched.h>
#include <stdlib.h>

#include "kernels/cuda/link.cuh"

extern "C" {
#include "base/random.h"
#include "kernels/group/group.h"
}

namespace
{

constexpr int ROWS = 2; /* a round takes one at a time */
constexpr int WORDS = 16 * 1024;
constexpr uint64_t PATIENCE_NANOSECONDS = 2000000000;

struct Probe {
    uint32_t sent[MAX_RANKS][ROWS][WORDS];
    uint32_t received[MAX_RANKS][ROWS][WORDS];
    int32_t rows;
};

uint32_t pattern(int from, int to, int index)
{
    return random_at(from * MAX_RANKS + to, index);
}

void write_patterns(Probe *probe, const Wires &wires)
{
    probe->rows = ROWS;
    for (int rank = 0; rank < wires.ranks; rank++) {
        for (int i = 0; i < ROWS * WORDS; i++) {
            probe->sent[rank][i / WORDS][i % WORDS] = pattern(wires.rank, rank, i);
        }
    }
}

bool check_patterns(const Probe *probe, const Wires &wires, Error *error)
{
    for (int rank = 0; rank < wires.ranks; rank++) {
        for (int i = 0; i < ROWS * WORDS; i++) {
            if (probe->received[rank][i / WORDS][i % WORDS] != pattern(rank, wires.rank, i)) {
                return error_set(error, ERROR_SYSTEM, "data from rank %d reaches rank %d damaged",
                                 rank, wires.rank);
            }
        }
    }
    return true;
}

void launch_rounds(CudaDevice *gpu, Probe *probe)
{
    constexpr size_t BYTES = WORDS * sizeof(uint32_t);
    Wires &wires = gpu->link->wires;
    AllToAll trade = {{0, wires.ranks}, {0, ROWS, &probe->rows}, wires.half_bytes};
    for (int rank = 0; rank < wires.ranks; rank++) {
        trade.sent[rank] = {probe->sent[rank], BYTES, BYTES};
        trade.received[rank] = {probe->received[rank], BYTES, BYTES};
    }
    uint64_t patience = wires.patience;
    wires.patience = PATIENCE_NANOSECONDS;
    gpu->failure = {};
    all_to_all(gpu, trade);
    wires.patience = patience;
}

/* A GPU that hangs for good is for the group's watch to find. */
bool run_rounds(CudaDevice *gpu, Probe *probe, Error *error)
{
    launch_rounds(gpu, probe);
    const Wires &wires = gpu->link->wires;
    cudaError_t status = cudaErrorNotReady;
    while ((status = cudaStreamQuery(gpu->stream)) == cudaErrorNotReady) {
        if (!link_watch(gpu, &gpu->failure)) {
            cuda_give_up(&gpu->base);
        }
        sched_yield();
    }
    bool has_ended_well = link_end_watch(gpu, error);
    if (gpu->failure.kind != ERROR_NONE) {
        *error = gpu->failure;
        return false;
    }
    if (wires.signals->missed > 0) {
        return error_set(error, ERROR_SYSTEM, "nothing from rank %u reaches rank %d in %g s",
                         wires.signals->missed - 1, wires.rank, 1e-9 * PATIENCE_NANOSECONDS);
    }
    return cuda_ok(status, "testing its way to the other ranks", error) && has_ended_well;
}

} // namespace

bool link_probe(CudaDevice *gpu, Error *error)
{
    Device *device = &gpu->base;
    const DeviceMethods *methods = device->methods;
    const Wires &wires = gpu->link->wires;
    auto *on_host = static_cast<Probe *>(memory_new(1, sizeof(Probe)));
    write_patterns(on_host, wires);
    auto *probe = static_cast<Probe *>(methods->allocate(device, sizeof(Probe), error));
    bool is_ready = probe && methods->upload(device, probe, on_host, sizeof(Probe), error);
    Error disagreement = {};
    bool ok = group_agree(device, &is_ready, sizeof is_ready, "its free memory", &disagreement);
    if (is_ready && !ok) {
        *error = disagreement;
    }
    ok = ok && is_ready && run_rounds(gpu, probe, error) &&
         methods->download(device, on_host, probe, sizeof(Probe), error) &&
         check_patterns(on_host, wires, error);
    methods->release(device, probe);
    free(on_host);
    return ok;
}
