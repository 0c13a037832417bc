/* The exchange op. All ways add the same terms in the same order, so neither the size of a step nor
 * the path changes a bit.
 *
 * A small sum is one shot, as shot.cuh says. In a large sum each rank gets all terms of some
 * columns and adds them, and then all gather the results, which moves 2 / ranks as many bytes.
 * Those are all-to-alls, and so is a join. */
#include "kernels/cuda/shot.cuh"

namespace
{

constexpr int THREADS = 256;
constexpr int COLUMN_UNIT = sizeof(float4) / sizeof(float);

/* A thread takes one pair of values. */
__global__ void __launch_bounds__(THREADS) shot_kernel(const __grid_constant__ Shot shot)
{
    int pairs = *shot.rows.end * shot.output.rows.width / 2;
    int first = blockIdx.x * THREADS;
    release_next(); /* which fetches its weights while the term is still being made */
    wait_for_input();
    sum_term<1>(shot, {first, min(pairs - first, THREADS)});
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

/* Where ranks share a card, the blocks that wait must leave whole multiprocessors to the rank that
 * is late. */
int most_sharing_blocks(const CudaDevice *gpu)
{
    return gpu->multiprocessors / 2 / (gpu->base.peers->count - 1);
}

size_t most_shot_pairs(const CudaDevice *gpu)
{
    int pairs = MAX_SHOT_PAIRS / (gpu->base.peers->count - 1);
    return gpu->sharers > 1 ? MIN(most_sharing_blocks(gpu) * THREADS, pairs) : pairs;
}

size_t count_pairs(RowRange rows, int width)
{
    return static_cast<size_t>(rows.capacity) * width / 2;
}

/* All ranks give the same answer. */
bool is_one_shot(const CudaDevice *gpu, const ExchangeOp *op, RowRange rows)
{
    return !gpu->measuring && !gpu->link->nccl &&
           count_pairs(rows, op->own.width) <= most_shot_pairs(gpu);
}

Shot describe_shot(const CudaDevice *gpu, const ExchangeOp *op, RowRange rows)
{
    return {gpu->link->wires, rows, static_cast<const float *>(term_of(op).data), op->output};
}

/* A block that waits must not hold up one that another rank waits for, so all must fit at once.
 * Should fewer be resident after all, the ranks still agree on which: blocks start in order. */
bool may_wait_for_ranks(CudaDevice *gpu, const void *kernel, Grid grid)
{
    int blocks = grid.blocks.x * grid.blocks.y;
    if (gpu->sharers > 1) {
        return blocks <= most_sharing_blocks(gpu);
    }
    if (grid.shared_bytes > DEFAULT_DYNAMIC_BYTES) {
        cuda_allow_shared(gpu, kernel, grid.shared_bytes);
    }
    int resident = 0;
    cuda_note_launch(gpu, cudaOccupancyMaxActiveBlocksPerMultiprocessor(
                              &resident, kernel, grid.threads, grid.shared_bytes));
    return blocks <= resident * gpu->multiprocessors;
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
    if (is_one_shot(gpu, op, rows)) {
        gpu->link->owed = describe_shot(gpu, op, rows);
        gpu->owes_sum = true;
        return;
    }
    if (gpu->measuring) { /* a small sum through NCCL may take more than the largest */
        Scratch{gpu}.take<float2>(others * most_shot_pairs(gpu));
    }
    bool is_small = count_pairs(rows, width) <= most_shot_pairs(gpu);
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

Shot shot_for_term(CudaDevice *gpu, const Output &output, const void *kernel, Grid grid)
{
    const Pass &pass = gpu->pass;
    bool is_one_row = pass.all.capacity == 1 && pass.generated.capacity == 1;
    if (!output.sum || !is_one_row || gpu->failure.kind != ERROR_NONE ||
        !is_one_shot(gpu, output.sum, pass.all) || !may_wait_for_ranks(gpu, kernel, grid)) {
        return {};
    }
    assert(output.rows.width == output.sum->own.width && !output.add);
    cuda_settle_sum(gpu);
    gpu->link->made = output.sum;
    return describe_shot(gpu, output.sum, pass.all);
}

Shot shot_for_norm(CudaDevice *gpu, Rows rows, const void *kernel, Grid grid)
{
    if (!gpu->owes_sum) {
        return {};
    }
    const Shot &owed = gpu->link->owed;
    if (owed.output.rows.data != rows.data || owed.output.rows.width != rows.width ||
        static_cast<unsigned>(owed.rows.capacity) != grid.blocks.x ||
        (owed.output.add && grid.blocks.y > 1) || !may_wait_for_ranks(gpu, kernel, grid)) {
        return {};
    }
    gpu->owes_sum = false;
    return owed;
}

void cuda_settle_sum(CudaDevice *gpu)
{
    if (gpu->owes_sum) {
        gpu->owes_sum = false;
        const Shot &owed = gpu->link->owed;
        dim3 blocks(DIVIDE_UP(count_pairs(owed.rows, owed.output.rows.width), THREADS));
        ShotKernels(shot_kernel, shot_kernel).launch_with(gpu, {blocks, THREADS, 0}, owed);
    }
}

void cuda_exchange(Device *device, const ExchangeOp *op)
{
    CudaDevice *gpu = cuda_device(device);
    cuda_settle_sum(gpu);
    if (gpu->link->made) {
        assert(gpu->link->made == op);
        gpu->link->made = nullptr;
        return;
    }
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
