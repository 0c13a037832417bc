/* Attention over a cache that is spread over a team of ranks (see kernels/spread.h).
 *
 * Each member has stored what it holds, and has rotated its own queries. With an indexer it then
 * nominates its best groups. The rest goes a slab of rows at a time:
 *
 *     one all-to-all gives every member all queries, with their gates, and all nominees
 *     each elects the row's groups, and keeps its own
 *     each attends with all heads to what it holds, as if that were all there is, without sinks
 *     one all-to-all brings each head's outputs, in BF16, and their weights to its owner
 *     the owner takes their weighted mean, in rank order */
#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/index.cuh"
#include "kernels/cuda/link.cuh"

namespace
{

constexpr int MERGE_THREADS = 128;
constexpr size_t SLAB_BYTES = size_t{128} << 20; /* of the team's queries and outputs */

/* What the members have sent of this rank's heads: [row][member][head][width + WEIGHT_COLUMNS]. */
__device__ const Bf16 *output_from(const AttentionOp &op, const Rows &received, int row, int member,
                                   int head)
{
    int stride = attention_output_width(op.shape) + WEIGHT_COLUMNS;
    return row_at<Bf16>(received, row) + (member * op.shape.heads + head) * stride;
}

/* The op has the rank's own heads. A thread takes eight columns of a row. Some member has a key, so
 * the total is never 0. */
__global__ void __launch_bounds__(MERGE_THREADS)
    merge_kernel(const __grid_constant__ AttentionOp op, RowRange rows, Rows received)
{
    int width = attention_output_width(op.shape);
    int row = rows.first + blockIdx.x;
    int octet = blockIdx.y * MERGE_THREADS + threadIdx.x;
    int head = 8 * octet / width;
    int column = 8 * octet % width;
    bool present = row < *rows.end && head < op.shape.heads;
    float sink = present ? sink_score(op, head) : 0.0F;
    wait_for_input();
    if (!present) {
        return;
    }
    float powers[MAX_RANKS];
    uint4 outputs[MAX_RANKS];
    float highest = sink;
#pragma unroll
    for (int member = 0; member < MAX_RANKS; member++) {
        bool is_member = member < op.spread.team.count;
        const Bf16 *from = output_from(op, received, row, is_member ? member : 0, head);
        powers[member] = is_member ? *reinterpret_cast<const float *>(from + width) : -INFINITY;
        outputs[member] = is_member ? *reinterpret_cast<const uint4 *>(from + column) : uint4{};
        highest = fmaxf(highest, powers[member]);
    }
    float total = fast_exp2(sink - highest);
    Octet sum = {};
#pragma unroll
    for (int member = 0; member < MAX_RANKS; member++) {
        if (powers[member] != -INFINITY) {
            float weight = fast_exp2(powers[member] - highest);
            total += weight;
            add_scaled(sum, unpack_octet(outputs[member]), weight);
        }
    }
#pragma unroll
    for (float &value : sum.values) {
        value /= total;
    }
    reinterpret_cast<uint4 *>(row_at<Bf16>(op.output, row))[octet] = pack_octet(sum);
}

int own_member(const CudaDevice *gpu, const AttentionOp &op)
{
    return gpu->base.peers->rank - op.spread.team.first;
}

/* These two are of one head. */
int query_columns(const AttentionOp &op)
{
    return op.shape.head_width << op.gated;
}

int output_columns(const AttentionOp &op)
{
    return attention_output_width(op.shape) + WEIGHT_COLUMNS;
}

/* Scratch for a slab, which kernels index by the step's rows all the same. */
template <typename T>
T *take_slab(Scratch *scratch, RowRange rows, size_t width)
{
    T *room = scratch->take<T>(rows.capacity * width);
    return room ? room - rows.first * width : nullptr;
}

Rows take_rows(Scratch *scratch, RowRange rows, int width)
{
    return {take_slab<Bf16>(scratch, rows, width), width, FORMAT_BF16};
}

template <typename T>
Parcel parcel_of(T *data, size_t stride, Extent columns)
{
    return {data ? data + columns.first : nullptr, stride * sizeof(T), columns.count * sizeof(T)};
}

Parcel parcel_of(Rows rows, Extent columns)
{
    return parcel_of(static_cast<Bf16 *>(rows.data), rows.width, columns);
}

/* One slab's work. */
struct Teamwork {
    CudaDevice *gpu;
    const AttentionOp &op;
    RowRange rows;
    AttentionOp team; /* with all members' queries and outputs, and no sinks */
    Rows received;
    uint64_t *nominees; /* [row][member][budget] */

    Teamwork(Scratch *scratch, const AttentionOp &of, RowRange slab)
        : gpu(scratch->gpu), op(of), rows(slab), team(of)
    {
        size_t members = op.spread.team.count;
        team.sinks = nullptr;
        team.qkv = take_rows(scratch, rows, op.shape.heads * query_columns(op));
        team.output = take_rows(scratch, rows, op.shape.heads * output_columns(op));
        received = take_rows(scratch, rows, members * own_heads() * output_columns(op));
        nominees = take_slab<uint64_t>(scratch, rows, members * op.indexer.budget);
    }

    int own_heads() const
    {
        return op.spread.heads[own_member(gpu, op)].count;
    }

    size_t most_bytes(int head_columns) const
    {
        int most = 0;
        for (int member = 0; member < op.spread.team.count; member++) {
            most = MAX(most, op.spread.heads[member].count);
        }
        return sizeof(Bf16) * most * head_columns;
    }

    void gather(uint64_t *own_nominees) const
    {
        int budget = op.indexer.budget;
        size_t members = op.spread.team.count;
        AllToAll trade = {op.spread.team, rows};
        trade.most_bytes = most_bytes(query_columns(op)) + budget * sizeof(uint64_t);
        for (int member = 0; member < op.spread.team.count; member++) {
            Extent columns = extent_times(op.spread.heads[member], query_columns(op));
            trade.sent[member] = parcel_of(op.qkv, {0, own_heads() * query_columns(op)});
            trade.received[member] = parcel_of(team.qkv, columns);
            trade.also_sent[member] = parcel_of(own_nominees, budget, {0, budget});
            trade.also_received[member] =
                parcel_of(nominees, members * budget, {member * budget, budget});
        }
        all_to_all(gpu, trade);
    }

    void merge() const
    {
        int own_columns = own_heads() * output_columns(op);
        AllToAll trade = {op.spread.team, rows, most_bytes(output_columns(op))};
        for (int member = 0; member < op.spread.team.count; member++) {
            Extent columns = extent_times(op.spread.heads[member], output_columns(op));
            trade.sent[member] = parcel_of(team.output, columns);
            trade.received[member] = parcel_of(received, {member * own_columns, own_columns});
        }
        all_to_all(gpu, trade);
        if (own_heads() > 0) {
            int octets = own_heads() * attention_output_width(op.shape) / 8;
            dim3 blocks(rows.capacity, DIVIDE_UP(octets, MERGE_THREADS));
            launch(gpu, merge_kernel, {blocks, MERGE_THREADS, 0}, with_own_heads(gpu, op), rows,
                   received);
        }
    }
};

void attend_slab(Scratch scratch, const AttentionOp &op, const History &window,
                 const Election &election, RowRange rows)
{
    Teamwork work(&scratch, op, rows);
    work.gather(election.own_nominees);
    if (op.indexer.heads > 0) {
        elect_groups(scratch.gpu, op, election, rows, work.nominees);
    }
    Slab slab = {rows, election.choices, election.counts};
    if (attention_is_latent(op.shape)) {
        attend_held_latents(scratch, work.team, slab, window);
    } else if (rows.prompt && op.indexer.heads == 0) {
        attend_held_tiles(scratch.gpu, work.team, rows);
    } else {
        attend_held_rows(scratch, work.team, slab);
    }
    work.merge();
}

/* The same on all members. A power of two, so that the usual steps leave no small slab over. */
int slab_rows(const AttentionOp &op)
{
    size_t row_bytes = sizeof(Bf16) * op.shape.heads * (query_columns(op) + output_columns(op));
    int rows = PAGE_TOKENS;
    while (rows * row_bytes <= SLAB_BYTES / 2) {
        rows *= 2;
    }
    return rows;
}

} // namespace

AttentionOp with_own_heads(const CudaDevice *gpu, const AttentionOp &op)
{
    AttentionOp own = op;
    if (is_spread(&op.spread)) {
        own.shape.heads = op.spread.heads[own_member(gpu, op)].count;
    }
    return own;
}

void attend_as_team(Scratch *scratch, const AttentionOp &op, const History &window)
{
    const Pass &pass = scratch->gpu->pass;
    Election election = op.indexer.heads > 0 ? nominate_groups(scratch, op) : Election{};
    int most = slab_rows(op);
    const RowRange types[] = {pass.generated, pass.prompt};
    for (RowRange all : types) {
        for (int done = 0; done < all.capacity; done += most) {
            RowRange rows = {all.first + done, MIN(most, all.capacity - done), all.end, all.prompt};
            attend_slab(*scratch, op, window, election, rows);
        }
    }
}
