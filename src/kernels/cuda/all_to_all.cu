/* An all-to-all, in rounds of as many rows as fit half a box, where they lie back to back: those of
 * the first parcel, and then those of any second one.
 *
 * A round is three launches. The first writes the parcels to the members' boxes. The second, one
 * warp, tells each member so and waits for its word; or NCCL carries each box's odd half to the
 * other rank's even one. The third reads the parcels out. Only the warp ever waits, so a round
 * needs no room on the GPU that another rank might hold. */
#include "kernels/cuda/link.cuh"

namespace
{

constexpr int THREADS = 256;
constexpr int UNITS_A_THREAD = 4;

/* Of one round. */
struct Transfer {
    Extent team;
    RowRange rows;
    Parcel parcels[2][MAX_RANKS];
    Parcel own[2]; /* where this rank's parcels for itself go */
};

/* Of the block's parcel, in half a box. */
__device__ size_t parcel_offset(const Transfer &transfer)
{
    return blockIdx.z * transfer.parcels[0][blockIdx.y].bytes * transfer.rows.capacity;
}

template <typename Unit>
__device__ void move_rows(const char *from, size_t from_stride, Parcel to, int rows)
{
    unsigned width = to.bytes / sizeof(Unit);
    unsigned count = max(rows, 0) * width;
    unsigned first = blockIdx.x * THREADS * UNITS_A_THREAD + threadIdx.x;
    Unit units[UNITS_A_THREAD] = {};
#pragma unroll
    for (int i = 0; i < UNITS_A_THREAD; i++) {
        unsigned at = first + i * THREADS;
        if (from && at < count) {
            units[i] = __ldcv(reinterpret_cast<const Unit *>(from + at / width * from_stride) +
                              at % width);
        }
    }
#pragma unroll
    for (int i = 0; i < UNITS_A_THREAD; i++) {
        unsigned at = first + i * THREADS;
        if (at < count) {
            char *row = static_cast<char *>(to.data) + at / width * to.stride;
            reinterpret_cast<Unit *>(row)[at % width] = units[i];
        }
    }
}

__device__ int true_rows(RowRange rows)
{
    return min(*rows.end - rows.first, rows.capacity);
}

/* In these two, the grid is (pieces of a parcel, members, parcels). */
template <typename Unit>
__global__ void __launch_bounds__(THREADS)
    send_kernel(const __grid_constant__ Wires wires, const __grid_constant__ Transfer transfer)
{
    int rank = transfer.team.first + blockIdx.y;
    const Parcel &from = transfer.parcels[blockIdx.z][blockIdx.y];
    int rows = true_rows(transfer.rows);
    wait_for_input();
    Parcel to = transfer.own[blockIdx.z];
    if (rank != wires.rank) {
        uint32_t round = __ldcg(&wires.tallies->rounds[rank]) + 1;
        to = {box_half(wires, wires.to[rank], round) + parcel_offset(transfer), from.bytes,
              from.bytes};
    }
    move_rows<Unit>(static_cast<const char *>(from.data), from.stride, to, rows);
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence_system();
    }
}

template <typename Unit>
__global__ void __launch_bounds__(THREADS)
    receive_kernel(const __grid_constant__ Wires wires, const __grid_constant__ Transfer transfer)
{
    int rank = transfer.team.first + blockIdx.y;
    const Parcel &to = transfer.parcels[blockIdx.z][blockIdx.y];
    int rows = true_rows(transfer.rows);
    wait_for_input();
    if (rank != wires.rank) {
        uint32_t round = __ldcg(&wires.tallies->rounds[rank]);
        move_rows<Unit>(box_half(wires, wires.from[rank], round) + parcel_offset(transfer),
                        to.bytes, to, rows);
    } else if (blockIdx.x == 0 && threadIdx.x == 0) {
        wires.signals->pulse = nanoseconds();
    }
}

/* A thread for each member. */
__global__ void signal_kernel(const __grid_constant__ Wires wires, Extent team)
{
    int rank = team.first + threadIdx.x;
    wait_for_input();
    bool is_other = threadIdx.x < team.count && rank != wires.rank;
    uint32_t round = 0;
    if (is_other) {
        round = __ldcg(&wires.tallies->rounds[rank]) + 1;
        wires.tallies->rounds[rank] = round;
        __threadfence_system();
        *static_cast<volatile uint32_t *>(&wires.to[rank]->rounds) = round;
    }
    __syncwarp(); /* all have told before any waits */
    if (is_other) {
        const volatile uint32_t *arrived = &wires.from[rank]->rounds;
        Waiter waiter;
        while (static_cast<int32_t>(*arrived - round) < 0 && waiter.goes_on(wires, rank)) {
        }
        __threadfence_system();
    }
}

Parcel from_row(Parcel parcel, int row)
{
    if (parcel.data) {
        parcel.data = static_cast<char *>(parcel.data) + row * parcel.stride;
    }
    return parcel;
}

bool has_wide_units(Parcel parcel)
{
    size_t all = reinterpret_cast<uintptr_t>(parcel.data) | parcel.stride | parcel.bytes;
    assert(all % sizeof(uint32_t) == 0);
    return all % sizeof(uint4) == 0;
}

void launch_transfer(CudaDevice *gpu, const AllToAll &trade, RowRange rows, bool sends)
{
    const Wires &wires = gpu->link->wires;
    Transfer transfer = {trade.team, rows};
    transfer.own[0] = from_row(trade.received[wires.rank - trade.team.first], rows.first);
    transfer.own[1] = from_row(trade.also_received[wires.rank - trade.team.first], rows.first);
    bool is_wide = has_wide_units(transfer.own[0]) && has_wide_units(transfer.own[1]);
    bool has_seconds = false;
    size_t bytes = 1;
    for (int member = 0; member < trade.team.count; member++) {
        Parcel first = from_row((sends ? trade.sent : trade.received)[member], rows.first);
        Parcel second =
            from_row((sends ? trade.also_sent : trade.also_received)[member], rows.first);
        assert(first.bytes + second.bytes <= trade.most_bytes);
        transfer.parcels[0][member] = first;
        transfer.parcels[1][member] = second;
        is_wide = is_wide && has_wide_units(first) && has_wide_units(second);
        has_seconds = has_seconds || second.bytes > 0;
        bytes = MAX(bytes, MAX(first.bytes, second.bytes) * rows.capacity);
    }
    size_t block_bytes = (is_wide ? sizeof(uint4) : sizeof(uint32_t)) * THREADS * UNITS_A_THREAD;
    Grid grid = {dim3(DIVIDE_UP(bytes, block_bytes), trade.team.count, 1 + has_seconds), THREADS,
                 0};
    auto *wide = sends ? send_kernel<uint4> : receive_kernel<uint4>;
    auto *narrow = sends ? send_kernel<uint32_t> : receive_kernel<uint32_t>;
    launch(gpu, is_wide ? wide : narrow, grid, wires, transfer);
}

void carry_by_nccl(CudaDevice *gpu, const AllToAll &trade, size_t rows)
{
    const Wires &wires = gpu->link->wires;
    Trade trades[MAX_RANKS] = {};
    for (int member = 0; member < trade.team.count; member++) {
        int rank = trade.team.first + member;
        if (rank != wires.rank) {
            size_t sent = trade.sent[member].bytes + trade.also_sent[member].bytes;
            size_t received = trade.received[member].bytes + trade.also_received[member].bytes;
            trades[rank] = {box_half(wires, wires.to[rank], 1), rows * sent,
                            box_half(wires, wires.from[rank], 0), rows * received};
        }
    }
    nccl_trade(gpu->link->nccl, trades, gpu->stream, &gpu->failure);
}

void run_round(CudaDevice *gpu, const AllToAll &trade, RowRange rows)
{
    const Link *link = gpu->link;
    launch_transfer(gpu, trade, rows, true);
    if (!link_meet(gpu, trade.team)) {
        return;
    }
    if (link->nccl) {
        carry_by_nccl(gpu, trade, rows.capacity);
    } else {
        launch(gpu, signal_kernel, {1, WARP, 0}, link->wires, trade.team);
    }
    link_meet(gpu, trade.team);
    /* NCCL may put more than kernels on the stream, and only those can be overlapped. */
    bool overlaps = gpu->overlaps_launches;
    gpu->overlaps_launches = overlaps && !link->nccl;
    launch_transfer(gpu, trade, rows, false);
    gpu->overlaps_launches = overlaps;
}

} // namespace

void all_to_all(CudaDevice *gpu, const AllToAll &trade)
{
    size_t half_bytes = box_half_bytes(gpu->base.peers->count);
    gpu->link->is_needed = true;
    if (trade.most_bytes > half_bytes) {
        error_set(&gpu->failure, ERROR_INVALID,
                  "ranks would exchange %zu bytes of one row, and %zu are the most: use fewer",
                  trade.most_bytes, half_bytes);
    }
    if (gpu->measuring || trade.most_bytes == 0) {
        return;
    }
    int most_rows = static_cast<int>(half_bytes / trade.most_bytes);
    for (int done = 0; done < trade.rows.capacity; done += most_rows) {
        RowRange rows = trade.rows;
        rows.first += done;
        rows.capacity = MIN(most_rows, rows.capacity - done);
        run_round(gpu, trade, rows);
    }
}
