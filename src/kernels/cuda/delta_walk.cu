/* The walk over a prompt's tiles (see delta_prompt.cuh). A block takes 64 values of one head of one
 * sequence, and a warp keeps 16 rows of the transposed state in its accumulators. */
#include "kernels/cuda/delta_prompt.cuh"

namespace
{

constexpr int BLOCK_VALUES = 16 * VECTOR_WARPS;

/* Each buffer is refilled for the next tile as soon as it has been used. The keys are used first
 * and last, so they have two: for tiles in turn, or with decays by channel for each use. */
struct WalkShared {
    HeadTile keys[2];
    HeadTile queries;
    Vectors<BLOCK_VALUES, TILE> values;
    Vectors<TILE, TILE> solved[2];
    union {
        Fades fades[TILE];
        float tile_decays[DELTA_WIDTH];
    };
};

/* One warp's 16 values. Its arrays are MMA sums, with a row for each value. */
template <bool BY_CHANNEL>
struct Walker {
    const DeltaWork &work;
    WalkShared &shared;
    int head;
    int first_value; /* the warp's */
    float matrix[DELTA_WIDTH / 8][4];

    __device__ int value_of(int i) const
    {
        return first_value + i % 4 / 2 * 8 + quad_index();
    }

    __device__ static int column_of(int i)
    {
        return i / 4 * 8 + 2 * quad_lane() + i % 2;
    }

    __device__ void load_matrix(const DeltaState *state, int position)
    {
#pragma unroll
        for (int i = 0; i < DELTA_WIDTH / 2; i++) {
            matrix[i / 4][i % 4] = position > 0 ? state->matrix[value_of(i)][column_of(i)] : 0.0F;
        }
        for (int row = 0; row < rows_kept(state, position); row++) {
#pragma unroll
            for (int i = 0; i < DELTA_WIDTH / 2; i++) {
                float decay = BY_CHANNEL ? pending_decays(state, row)[column_of(i)]
                                         : state->header.decays[row];
                matrix[i / 4][i % 4] =
                    advance(matrix[i / 4][i % 4], decay, state->keys[row][column_of(i)],
                            state->corrections[row][value_of(i)]);
            }
        }
    }

    __device__ void store_matrix(DeltaState *state) const
    {
#pragma unroll
        for (int i = 0; i < DELTA_WIDTH / 2; i++) {
            state->matrix[value_of(i)][column_of(i)] = matrix[i / 4][i % 4];
        }
    }

    /* An empty tile still commits its group, so that the counts in await_copies() hold. */
    __device__ void fetch_head(HeadTile &to, PromptTile tile, int part) const
    {
        if (tile.count > 0) {
            fetch_part(work, to, tile, first_channel(work.op.shape, part, head));
        }
        commit_copies();
    }

    __device__ void fetch_rest(PromptTile tile) const
    {
        if (tile.count > 0) {
            int channel = first_channel(work.op.shape, DELTA_VALUE, head);
            size_t stride = work.op.shape.value_heads * 2 * TILE / 8;
            fetch_part(work, shared.values, tile, channel + blockIdx.x * BLOCK_VALUES);
            shared.solved[SOLVED_T].fetch(solved_row(work, tile.first_row, head, SOLVED_T), stride,
                                          tile.count);
            shared.solved[SOLVED_P].fetch(solved_row(work, tile.first_row, head, SOLVED_P), stride,
                                          tile.count);
            if (BY_CHANNEL && threadIdx.x < DELTA_WIDTH / 4) {
                copy_async(&shared.tile_decays[4 * threadIdx.x],
                           tile_decays_of(work, tile, head) + 4 * threadIdx.x);
            } else if (!BY_CHANNEL && threadIdx.x < TILE) {
                int row = tile.first_row + min(static_cast<int>(threadIdx.x), tile.count - 1);
                copy_async(&shared.fades[threadIdx.x], fades_of(work, row, head));
            }
        }
        commit_copies();
    }

    /* (vectors S)^T */
    __device__ void recall(float (&sums)[EIGHTS][4], HeadTile &vectors) const
    {
#pragma unroll
        for (int chunk = 0; chunk < DELTA_WIDTH / 8; chunk += 2) {
            uint4 a = sums_as_operand<OPERANDS>(matrix[chunk], matrix[chunk + 1]);
#pragma unroll
            for (int eight = 0; eight < EIGHTS; eight += 2) {
                uint4 b = vectors.as_right(8 * eight, chunk);
                mma<OPERANDS>(sums[eight], a, b.x, b.y);
                mma<OPERANDS>(sums[eight + 1], a, b.z, b.w);
            }
        }
    }

    /* sums += (triangle input)^T */
    __device__ void add_triangle(float (&sums)[EIGHTS][4], Solved triangle,
                                 const float (&input)[EIGHTS][4]) const
    {
#pragma unroll
        for (int chunk = 0; chunk < EIGHTS; chunk += 2) {
            uint4 a = sums_as_operand<OPERANDS>(input[chunk], input[chunk + 1]);
#pragma unroll
            for (int eight = chunk; eight < EIGHTS; eight += 2) {
                uint4 b = shared.solved[triangle].as_right(8 * eight, chunk);
                mma<OPERANDS>(sums[eight], a, b.x, b.y);
                mma<OPERANDS>(sums[eight + 1], a, b.z, b.w);
            }
        }
    }

    /* Turns K S into V - exp(g) K S, and fades Q S. */
    __device__ void find_surprises(float (&recalled)[EIGHTS][4], float (&output)[EIGHTS][4]) const
    {
#pragma unroll
        for (int eight = 0; eight < EIGHTS; eight += 2) {
            uint4 pairs = shared.values.as_columns(8 * eight, 2 * warp_index());
            Octet values = unpack_octet<OPERANDS>({pairs.x, pairs.z, pairs.y, pairs.w});
#pragma unroll
            for (int i = 4 * eight; i < 4 * eight + 8; i++) {
                float fade = BY_CHANNEL ? 1.0F : shared.fades[column_of(i)].from_start;
                recalled[i / 4][i % 4] = fmaf(-fade, recalled[i / 4][i % 4], values.values[i % 8]);
                output[i / 4][i % 4] *= fade;
            }
        }
    }

    __device__ void fade_to_end(float (&corrections)[EIGHTS][4])
    {
#pragma unroll
        for (int i = 0; i < 4 * EIGHTS; i++) {
            corrections[i / 4][i % 4] *= shared.fades[column_of(i)].to_end;
        }
#pragma unroll
        for (int i = 0; i < DELTA_WIDTH / 2; i++) {
            matrix[i / 4][i % 4] *= shared.fades[0].whole;
        }
    }

    __device__ void fade_channels()
    {
#pragma unroll
        for (int i = 0; i < DELTA_WIDTH / 2; i++) {
            matrix[i / 4][i % 4] *= shared.tile_decays[column_of(i)];
        }
    }

    __device__ void write(const float (&corrections)[EIGHTS][4], HeadTile &keys)
    {
#pragma unroll
        for (int eight = 0; eight < EIGHTS; eight += 2) {
            uint4 a = sums_as_operand<OPERANDS>(corrections[eight], corrections[eight + 1]);
#pragma unroll
            for (int chunk = 0; chunk < DELTA_WIDTH / 8; chunk += 2) {
                uint4 b = keys.as_columns(8 * eight, chunk);
                mma<OPERANDS>(matrix[chunk], a, b.x, b.y);
                mma<OPERANDS>(matrix[chunk + 1], a, b.z, b.w);
            }
        }
    }

    __device__ void store_output(const float (&output)[EIGHTS][4], PromptTile tile) const
    {
#pragma unroll
        for (int i = 0; i < 2 * EIGHTS; i++) {
            const float *sums = &output[i / 2][i % 2 * 2];
            uint32_t pair = transpose_fragment(pack_pair(sums[0], sums[1]));
            int member = i / 2 * 8 + quad_index();
            int column = head * DELTA_WIDTH + first_value + i % 2 * 8 + 2 * quad_lane();
            if (member < tile.count) {
                Bf16 *to = row_at<Bf16>(work.op.output, tile.first_row + member) + column;
                *reinterpret_cast<uint32_t *>(to) = pair;
            }
        }
    }

    __device__ void run_tile(PromptTile tile, PromptTile next, int parity)
    {
        float surprises[EIGHTS][4] = {};
        float output[EIGHTS][4] = {};
        float corrections[EIGHTS][4] = {};
        await_copies<1>();
        fetch_head(shared.keys[parity ^ 1], next, DELTA_KEY);
        recall(surprises, shared.keys[parity]);
        recall(output, shared.queries);

        await_copies<1>();
        fetch_head(shared.queries, next, DELTA_QUERY);
        find_surprises(surprises, output);
        add_triangle(corrections, SOLVED_T, surprises);
        add_triangle(output, SOLVED_P, corrections);
        fade_to_end(corrections);

        __syncthreads();
        fetch_rest(next);
        store_output(output, tile);
        write(corrections, shared.keys[parity]);
    }

    /* The same with decays by channel, where the operands come faded. */
    __device__ void run_faded_tile(PromptTile tile, PromptTile next)
    {
        float surprises[EIGHTS][4] = {};
        float output[EIGHTS][4] = {};
        float corrections[EIGHTS][4] = {};
        await_copies<1>();
        shared.keys[1].fetch(row_at(work.ending_keys, tile.first_row) + head * DELTA_WIDTH,
                             work.ending_keys.stride / 8, tile.count);
        commit_copies();
        recall(surprises, shared.keys[0]);
        recall(output, shared.queries);

        await_copies<1>();
        fetch_head(shared.keys[0], next, DELTA_KEY);
        fetch_head(shared.queries, next, DELTA_QUERY);
        find_surprises(surprises, output);
        add_triangle(corrections, SOLVED_T, surprises);
        add_triangle(output, SOLVED_P, corrections);
        fade_channels();

        await_copies<2>();
        fetch_rest(next);
        store_output(output, tile);
        write(corrections, shared.keys[1]);
    }
};

/* The grid is (blocks a head, value heads, prompt sequences). */
template <bool BY_CHANNEL>
__global__ void __launch_bounds__(VECTOR_THREADS, 2)
    walk_kernel(const __grid_constant__ DeltaWork work)
{
    extern __shared__ uint4 shared_memory[];
    const Step *step = work.step;
    int index = step->counts.sequences - 1 - blockIdx.z;
    StepSequence sequence = step_sequences(step)[index];
    int position = step_rows(step)[sequence.first_row].position;
    int end_row = sequence.first_row + sequence.row_count;
    Walker<BY_CHANNEL> walker = {work, *reinterpret_cast<WalkShared *>(shared_memory)};
    walker.head = blockIdx.y;
    walker.first_value = blockIdx.x * BLOCK_VALUES + 16 * warp_index();
    DeltaState *state = delta_state(work.op, sequence.slot, walker.head, BY_CHANNEL);
    walker.load_matrix(state, position);
    wait_for_input();

    PromptTile tile = {sequence.first_row, min(sequence.row_count, TILE - position % TILE),
                       position, index};
    walker.fetch_head(walker.shared.keys[0], tile, DELTA_KEY);
    walker.fetch_head(walker.shared.queries, tile, DELTA_QUERY);
    walker.fetch_rest(tile);
    for (int parity = 0; tile.count > 0; parity ^= 1) {
        int next_row = tile.first_row + tile.count;
        PromptTile next = {next_row, min(TILE, end_row - next_row), tile.position + tile.count,
                           index};
        if constexpr (BY_CHANNEL) {
            walker.run_faded_tile(tile, next);
        } else {
            walker.run_tile(tile, next, parity);
        }
        tile = next;
    }
    walker.store_matrix(state);
}

} // namespace

void delta_walk(CudaDevice *gpu, const DeltaWork &work)
{
    const DeltaShape &shape = work.op.shape;
    dim3 blocks(DELTA_WIDTH / BLOCK_VALUES, shape.value_heads, gpu->pass.prompt_sequences);
    launch(gpu, shape.decays_by_channel ? walk_kernel<true> : walk_kernel<false>,
           {blocks, VECTOR_THREADS, sizeof(WalkShared)}, work);
}
