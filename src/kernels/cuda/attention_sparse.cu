/* Attention over the groups that the indexer chose (see attention_row.cuh). Each row has a list of
 * its own, so prompt rows go one at a time too, but with no split: there are enough of them. */
#include "kernels/cuda/attention_row.cuh"
#include "kernels/cuda/index.cuh"

namespace
{

template <typename Cache>
struct ChosenGroups {
    const AttentionOp &op;
    const int32_t *groups;
    int kv_head;
    int length;

    template <typename Span>
    __device__ void fetch(Span &to, int span, int side) const
    {
        to.gather(length - span * SPAN_KEYS<Cache>, [&](int key) {
            unsigned group = groups[(span * SPAN_KEYS<Cache> + key) / unsigned(INDEX_GROUP)];
            unsigned in_page = group % PAGE_GROUPS * INDEX_GROUP + key % unsigned(INDEX_GROUP);
            return Cache::vectors(op, group / PAGE_GROUPS, kv_head, side) + in_page * Span::CHUNKS;
        });
    }

    template <typename Span>
    __device__ void patch(Span &, int, int) const
    {
    }
};

/* Generated rows run on the grid of split_blocks(), and prompt rows on (rows, head sets). */
template <typename Cache, bool PROMPT>
__global__ void __launch_bounds__(ATTENTION_THREADS, ROW_BLOCKS_RESIDENT<Cache::WIDTH>)
    attend_kernel(const __grid_constant__ AttentionOp op, const Step *step, RowRange range,
                  const int32_t *choices, Partials partials)
{
    constexpr int WIDTH = Cache::WIDTH;
    extern __shared__ uint4 shared_memory[];
    __shared__ int32_t groups[ROUND_UP(CHOICES_A_ROW, DEAL_KEYS / INDEX_GROUP)]; /* whole spans */
    auto &shared = *reinterpret_cast<RowShared<Cache> *>(shared_memory);
    int row = range.first + (PROMPT ? blockIdx.x : blockIdx.z);
    int split = PROMPT ? 0 : blockIdx.x;
    int length = row < *range.end ? list_length(op, step, row) : 0;
    wait_for_input();
    if (split >= splits_used(length)) {
        return;
    }
    HeadSet heads(op);
    shared.queries.fetch(query_vector<WIDTH>(op, row, heads.first), (WIDTH / 8) << op.gated,
                         heads.count);
#pragma unroll 4
    for (int i = threadIdx.x; i < DIVIDE_UP(length, INDEX_GROUP); i += ATTENTION_THREADS) {
        groups[i] = choices[static_cast<size_t>(row) * CHOICES_A_ROW + i];
    }
    __syncthreads();

    ChosenGroups<Cache> source = {op, groups, heads.kv_head, length};
    RowAttention<Cache, ChosenGroups<Cache>> attention = {
        op, shared, source, heads, row, PROMPT ? 1 : SPLITS,
    };
    if (PROMPT) {
        attention.start_whole();
        attention.run_whole();
    } else {
        attention.start(split);
        attention.run_splits(partials);
    }
}

} // namespace

void attend_sparse(CudaDevice *gpu, const AttentionOp &op)
{
    const Pass &pass = gpu->pass;
    Scratch scratch = {gpu};
    fill_cache(gpu, op, {}, pass.all);
    pool_index_keys(gpu, op);
    const int32_t *choices = choose_groups(&scratch, op);
    Partials partials = take_partials(&scratch, op);
    with_even_cache(op, [&](auto cache) {
        using Cache = decltype(cache);
        Grid grid = {{}, ATTENTION_THREADS, sizeof(RowShared<Cache>)};
        if (pass.generated.capacity > 0) {
            grid.blocks = split_blocks(gpu, op);
            launch(gpu, attend_kernel<Cache, false>, grid, op, pass.step, pass.generated, choices,
                   partials);
            merge_splits(gpu, op, partials);
        }
        if (pass.prompt.capacity > 0) {
            grid.blocks = dim3(pass.prompt.capacity, head_sets(op));
            launch(gpu, attend_kernel<Cache, true>, grid, op, pass.step, pass.prompt, choices,
                   partials);
        }
    });
}
