/* Attention for one row at a time (see attention_row.cuh) over what a rank holds of a spread cache:
 * all its positions for a generated row, or for a row of either type its chosen groups. */
#include "kernels/cuda/attention_row.cuh"
#include "kernels/cuda/index.cuh"

namespace
{

template <typename Cache>
struct HeldPositions {
    const AttentionOp &op;
    HeldGroups all;
    const int32_t *chosen; /* NULL without an indexer */
    int kv_head;
    int length;

    template <typename Span>
    __device__ void fetch(Span &to, int span, int side) const
    {
        int first = span * SPAN_KEYS<Cache>;
        int index = min(first / INDEX_GROUP + lane_index(), (length - 1) / INDEX_GROUP);
        int group = chosen ? chosen[index] : all.find(index);
        fetch_held<Cache>(op, to, group, length - first, kv_head, side);
    }

    template <typename Span>
    __device__ void patch(Span &, int, int) const
    {
    }
};

/* Generated rows run on the grid of split_blocks(), and prompt rows on (rows, head sets). */
template <typename Cache, bool PROMPT>
__global__ void __launch_bounds__(ATTENTION_THREADS, ROW_BLOCKS_RESIDENT<Cache::WIDTH>)
    attend_kernel(const __grid_constant__ AttentionOp op, const Step *step, Slab slab,
                  Partials partials)
{
    constexpr int WIDTH = Cache::WIDTH;
    extern __shared__ uint4 shared_memory[];
    auto &shared = *reinterpret_cast<RowShared<Cache> *>(shared_memory);
    int row = slab.rows.first + (PROMPT ? blockIdx.x : blockIdx.z);
    if (row >= *slab.rows.end) {
        wait_for_input();
        return;
    }
    HeadSet heads(op);
    HeldGroups all(op.spread, step_row_pages(step, row), step_rows(step)[row].position + 1);
    wait_for_input();
    int length = held_length(op, step, slab, row);
    if (PROMPT && length == 0 && threadIdx.x < heads.count) {
        leave_weight<Cache::VALUE_WIDTH>(op, row, heads.first + threadIdx.x, 0.0F, 0.0F);
    }
    if ((PROMPT ? 0 : blockIdx.x) >= splits_used(length)) {
        return;
    }
    shared.queries.fetch(query_vector<WIDTH>(op, row, heads.first), (WIDTH / 8) << op.gated,
                         heads.count);

    const int32_t *chosen =
        slab.choices ? slab.choices + static_cast<size_t>(row) * CHOICES_A_ROW : nullptr;
    HeldPositions<Cache> source = {op, all, chosen, heads.kv_head, length};
    RowAttention<Cache, HeldPositions<Cache>> attention = {
        op, shared, source, heads, row, PROMPT ? 1 : SPLITS,
    };
    if constexpr (PROMPT) {
        attention.start_whole();
        attention.template run_whole<true>();
    } else {
        attention.start(blockIdx.x);
        attention.run_splits(partials);
    }
}

} // namespace

void attend_held_rows(Scratch scratch, const AttentionOp &team, const Slab &slab)
{
    CudaDevice *gpu = scratch.gpu;
    if (slab.rows.prompt) {
        with_even_cache(team, [&](auto cache) {
            using Cache = decltype(cache);
            dim3 blocks(slab.rows.capacity, head_sets(team));
            launch(gpu, attend_kernel<Cache, true>,
                   {blocks, ATTENTION_THREADS, sizeof(RowShared<Cache>)}, team, gpu->pass.step,
                   slab, Partials{});
        });
        return;
    }
    Partials partials = take_partials(&scratch, team);
    dim3 blocks = split_blocks(gpu, team);
    blocks.z = slab.rows.capacity;
    with_cache(team, [&](auto cache) {
        using Cache = decltype(cache);
        launch(gpu, attend_kernel<Cache, false>,
               {blocks, ATTENTION_THREADS, sizeof(RowShared<Cache>)}, team, gpu->pass.step, slab,
               partials);
    });
    merge_held_splits(gpu, team, partials, slab);
}
