/* The exchange op. All ways add the same terms in the same order, so neither the size of a step nor
 * the path changes a bit.
 *
 * A small sum is one shot: a single kernel writes its term to every other rank's box, waits for
 * theirs, and adds them to the output. Each value travels in one 8-byte word with the number of its
 * shot, so it announces itself: there is no fence and no flag, and the wait is one trip over the
 * bus. A block takes SHOT_VALUES values, always the same ones, and counts its own shots.
 *
 * In a large sum each rank gets all terms of some columns and adds them, and then all gather the
 * results, which moves 2 / ranks as many bytes. Those are all-to-alls, and so is a join. */
#include "kernels/cuda/link.cuh"

namespace
{

constexpr int THREADS = 256;
constexpr int HELD = SHOT_VALUES / THREADS;
constexpr int COLUMN_UNIT = sizeof(float4) / sizeof(float);

/* Fills `values` for every other rank. */
__device__ void await_shots(const Wires &wires, uint32_t shot, float (&values)[MAX_RANKS][HELD])
{
    Waiter waiter;
    int missing = 0;
    do {
        uint64_t words[MAX_RANKS][HELD];
#pragma unroll
        for (int rank = 0; rank < MAX_RANKS; rank++) {
#pragma unroll
            for (int i = 0; i < HELD; i++) {
                words[rank][i] = uint64_t{shot} << 32;
                if (rank < wires.ranks && rank != wires.rank) {
                    const volatile uint64_t *block = wires.from[rank]->shots[shot % 2][blockIdx.x];
                    words[rank][i] = block[i * THREADS + threadIdx.x];
                }
            }
        }
        missing = -1;
#pragma unroll
        for (int rank = 0; rank < MAX_RANKS; rank++) {
#pragma unroll
            for (int i = 0; i < HELD; i++) {
                values[rank][i] = __uint_as_float(static_cast<uint32_t>(words[rank][i]));
                missing = words[rank][i] >> 32 == shot ? missing : rank;
            }
        }
    } while (missing >= 0 && waiter.goes_on(wires, missing));
}

/* Threads past the end send zeros, so that no word keeps an old number until that comes again. */
__global__ void __launch_bounds__(THREADS)
    shot_kernel(const __grid_constant__ Wires wires, RowRange rows, const float *term,
                Output output)
{
    int count = *rows.end * output.rows.width;
    int first = blockIdx.x * SHOT_VALUES + threadIdx.x;
    auto *results = static_cast<float *>(output.rows.data);
    release_next(); /* which fetches its weights while the term is still being made */
    wait_for_input();
    if (blockIdx.x * SHOT_VALUES >= count) {
        return;
    }
    uint32_t shot = __ldcg(&wires.tallies->shots[blockIdx.x]) + 1;
    float own[HELD];
    float before[HELD];
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        int at = first + i * THREADS;
        own[i] = term && at < count ? __ldcg(&term[at]) : 0.0F;
        before[i] = output.add && at < count ? __ldcg(&results[at]) : 0.0F;
    }
    for (int turn = 1; turn < wires.ranks; turn++) {
        volatile uint64_t *block =
            wires.to[(wires.rank + turn) % wires.ranks]->shots[shot % 2][blockIdx.x];
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            block[i * THREADS + threadIdx.x] = uint64_t{shot} << 32 | __float_as_uint(own[i]);
        }
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        wires.tallies->shots[blockIdx.x] = shot;
    }

    float values[MAX_RANKS][HELD];
    await_shots(wires, shot, values);
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        float sum = wires.rank == 0 ? own[i] : values[0][i];
#pragma unroll
        for (int rank = 1; rank < MAX_RANKS; rank++) {
            if (rank < wires.ranks) {
                sum += rank == wires.rank ? own[i] : values[rank][i];
            }
        }
        if (first + i * THREADS < count) {
            results[first + i * THREADS] = output.add ? sum + before[i] : sum;
        }
    }
}

struct Addition {
    int ranks;
    RowRange rows;
    Parcel terms[MAX_RANKS];
    Parcel results;
    bool add;
};

__device__ float4 *quad_at(const Parcel &parcel, int row, int quad)
{
    return reinterpret_cast<float4 *>(static_cast<char *>(parcel.data) + row * parcel.stride) +
           quad;
}

__device__ float4 add_quads(float4 left, float4 right)
{
    return make_float4(left.x + right.x, left.y + right.y, left.z + right.z, left.w + right.w);
}

/* A thread takes four columns of one row. */
__global__ void __launch_bounds__(THREADS) add_kernel(const __grid_constant__ Addition addition)
{
    int row = blockIdx.x;
    int quad = blockIdx.y * THREADS + threadIdx.x;
    bool present = row < *addition.rows.end && quad * sizeof(float4) < addition.results.bytes;
    wait_for_input();
    if (!present) {
        return;
    }
    float4 sum = {};
#pragma unroll
    for (int rank = 0; rank < MAX_RANKS; rank++) {
        if (rank < addition.ranks) {
            const Parcel &term = addition.terms[rank];
            float4 values = term.data ? __ldcg(quad_at(term, row, quad)) : float4{};
            sum = rank == 0 ? values : add_quads(sum, values);
        }
    }
    float4 *result = quad_at(addition.results, row, quad);
    *result = addition.add ? add_quads(sum, __ldcg(result)) : sum;
}

Parcel columns_of(Rows rows, Extent columns)
{
    float *data = rows.data ? static_cast<float *>(rows.data) + columns.first : nullptr;
    return {data, rows.width * sizeof(float), columns.count * sizeof(float)};
}

Rows term_of(const ExchangeOp *op)
{
    return {op->has_no_term ? nullptr : op->own.data, op->own.width, FORMAT_F32};
}

/* The most that a rank sends in one shot, to all others together, in blocks. Where ranks share a
 * card, so many may be waiting, and must leave whole multiprocessors to the rank that is late. */
int most_shot_blocks(const CudaDevice *gpu)
{
    return gpu->sharers > 1 ? MIN(gpu->multiprocessors / 2, MAX_SHOT_BLOCKS) : MAX_SHOT_BLOCKS;
}

void sum_in_one_shot(CudaDevice *gpu, const ExchangeOp *op, RowRange rows, int blocks)
{
    const Wires &wires = gpu->link->wires;
    Extent all = {0, wires.ranks};
    if (link_meet(gpu, all)) {
        launch(gpu, shot_kernel, {dim3(blocks), THREADS, 0}, wires, rows,
               static_cast<const float *>(term_of(op).data), op->output);
        link_meet(gpu, all);
    }
}

/* Gives each rank the sums of its columns, in the output. */
void scatter_and_add(CudaDevice *gpu, const ExchangeOp *op, RowRange rows, const Extent *columns)
{
    const Peers *peers = gpu->base.peers;
    Extent own = columns[peers->rank];
    Scratch scratch = {gpu};
    AllToAll scatter = {{0, peers->count}, rows, columns[0].count * sizeof(float)};
    Addition addition = {peers->count, rows};
    for (int rank = 0; rank < peers->count; rank++) {
        Parcel term = columns_of(term_of(op), own);
        if (rank != peers->rank) {
            float *room = scratch.take<float>(static_cast<size_t>(rows.capacity) * own.count);
            term = {room, term.bytes, term.bytes};
            scatter.sent[rank] = columns_of(term_of(op), columns[rank]);
            scatter.received[rank] = term;
        }
        addition.terms[rank] = term;
    }
    all_to_all(gpu, scatter);
    addition.results = columns_of(op->output.rows, own);
    addition.add = op->output.add;
    dim3 blocks(rows.capacity, DIVIDE_UP(own.count, COLUMN_UNIT * THREADS));
    launch(gpu, add_kernel, {blocks, THREADS, 0}, addition);
}

/* Gives all ranks each one's columns of the output. This rank's may be there already. */
void gather(CudaDevice *gpu, Parcel own, Rows output, RowRange rows, const Extent *columns)
{
    const Peers *peers = gpu->base.peers;
    AllToAll trade = {{0, peers->count}, rows};
    for (int rank = 0; rank < peers->count; rank++) {
        Parcel theirs = columns_of(output, columns[rank]);
        trade.most_bytes = MAX(trade.most_bytes, theirs.bytes);
        if (rank != peers->rank || theirs.data != own.data) {
            trade.sent[rank] = own;
            trade.received[rank] = theirs;
        }
    }
    all_to_all(gpu, trade);
}

void sum(CudaDevice *gpu, const ExchangeOp *op, RowRange rows)
{
    const Peers *peers = gpu->base.peers;
    int width = op->own.width;
    int others = peers->count - 1;
    assert(width == op->output.rows.width && width % COLUMN_UNIT == 0);
    assert(width >= COLUMN_UNIT * peers->count);
    size_t blocks = DIVIDE_UP(static_cast<size_t>(rows.capacity) * width, SHOT_VALUES);
    size_t most_blocks = most_shot_blocks(gpu) / others;
    bool is_small = blocks <= most_blocks;
    if (gpu->measuring) { /* a small sum through NCCL may take more than the largest */
        Scratch{gpu}.take<float>(others * most_blocks * SHOT_VALUES);
    } else if (is_small && !gpu->link->nccl) {
        sum_in_one_shot(gpu, op, rows, static_cast<int>(blocks));
        return;
    }
    /* With two ranks, that moves no more bytes. */
    bool all_add_all = is_small || others == 1;
    Extent columns[MAX_RANKS] = {};
    for (int rank = 0; rank < peers->count; rank++) {
        Extent quads = extent_deal(width / COLUMN_UNIT, peers->count, rank);
        columns[rank] = all_add_all ? Extent{0, width} : extent_times(quads, COLUMN_UNIT);
    }
    scatter_and_add(gpu, op, rows, columns);
    if (!all_add_all) {
        Rows output = op->output.rows;
        gather(gpu, columns_of(output, columns[peers->rank]), output, rows, columns);
    }
}

} // namespace

void cuda_exchange(Device *device, const ExchangeOp *op)
{
    CudaDevice *gpu = cuda_device(device);
    RowRange rows = op->samples_only ? gpu->pass.samples : gpu->pass.all;
    if (rows.capacity == 0 || gpu->failure.kind != ERROR_NONE) {
        return;
    }
    if (op->kind == EXCHANGE_SUM) {
        sum(gpu, op, rows);
        return;
    }
    assert(!op->output.add && op->own.width == op->columns[device->peers->rank].count);
    gather(gpu, columns_of(op->own, {0, op->own.width}), op->output.rows, rows, op->columns);
}
