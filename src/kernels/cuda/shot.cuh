/* A small sum over the ranks, in one shot: each writes its term to every other's box, waits for
 * theirs, and adds them to the output. A value travels in one 8-byte word with the number of its
 * shot, so it announces itself: there is no fence and no flag, and the wait is one trip over the
 * bus.
 *
 * A launch would cost more than that, so a kernel that runs anyway takes the shot. That is the
 * first of these that can:
 *
 *     the product that makes the term    as it ends, in a step of one generated row. The next
 *                                        product does the norm, as on one rank
 *     the norm that reads the sum        if it is the next launch. Until then the sum is owed
 *     a kernel of its own                just before the next launch
 *
 * Each pair of values has its own place in the boxes, and counts its own shots. So ranks may use
 * different kernels for the same sum. */
#pragma once

#include "kernels/cuda/link.cuh"

enum {
    /* What a shot adds to a pair's tally. Blocks that all want the same pair each add a part. */
    TALLY_STEP = STREAMS_MAX_COUNT,
};

/* One thread's pairs. It calls claim() after wait_for_input(), then send(), then finish(). */
template <int HELD>
struct ShotPairs {
    static constexpr int RANKS_A_POLL = HELD == 1 ? 4 : 2; /* as registers allow */
    int first;
    int stride;
    int end;
    uint32_t numbers[HELD];
    float2 before[HELD]; /* in the output */

    __device__ int pair(int i) const
    {
        return first + i * stride;
    }

    template <typename Run>
    __device__ void for_each(Run run) const
    {
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            if (pair(i) < end) {
                run(i);
            }
        }
    }

    __device__ void claim(const Shot &shot, int part = TALLY_STEP)
    {
        const auto *output = static_cast<const float2 *>(shot.output.rows.data);
        for_each([&](int i) {
            numbers[i] = atomicAdd(&shot.wires.tallies->shots[pair(i)], part);
            before[i] = shot.output.add ? __ldcg(&output[pair(i)]) : float2{};
        });
    }

    __device__ uint32_t number(int i) const
    {
        return numbers[i] / TALLY_STEP + 1;
    }

    __device__ ulonglong2 *words_in(Box *box, int i) const
    {
        return &box->shots[number(i) % 2][pair(i)];
    }

    __device__ void send(const Wires &wires, const float2 (&own)[HELD]) const
    {
#pragma unroll 1
        for (int turn = 1; turn < wires.ranks; turn++) {
            int rank = wires.rank + turn;
            Box *box = wires.to[rank < wires.ranks ? rank : rank - wires.ranks];
            for_each([&](int i) { store_volatile(words_in(box, i), tag(own[i], i)); });
        }
    }

    /* Waits for the other ranks' terms, and stores the sums. */
    __device__ void finish(const Shot &shot, const float2 (&own)[HELD]) const
    {
        float2 sums[HELD] = {};
#pragma unroll 1
        for (int first_rank = 0; first_rank < shot.wires.ranks; first_rank += RANKS_A_POLL) {
            ulonglong2 words[RANKS_A_POLL][HELD];
            await_terms(shot.wires, first_rank, own, words);
#pragma unroll
            for (int r = 0; r < RANKS_A_POLL; r++) {
                if (first_rank + r < shot.wires.ranks) {
                    for_each([&](int i) {
                        float2 term = untag(words[r][i]);
                        sums[i] = first_rank + r == 0 ? term : add_pairs(sums[i], term);
                    });
                }
            }
        }
        auto *output = static_cast<float2 *>(shot.output.rows.data);
        for_each([&](int i) {
            output[pair(i)] = shot.output.add ? add_pairs(sums[i], before[i]) : sums[i];
        });
    }

    __device__ static float2 add_pairs(float2 left, float2 right)
    {
        return make_float2(left.x + right.x, left.y + right.y);
    }

    __device__ ulonglong2 tag(float2 values, int i) const
    {
        uint64_t high = uint64_t{number(i)} << 32;
        return make_ulonglong2(high | __float_as_uint(values.x), high | __float_as_uint(values.y));
    }

    __device__ static float2 untag(ulonglong2 words)
    {
        return make_float2(__uint_as_float(static_cast<uint32_t>(words.x)),
                           __uint_as_float(static_cast<uint32_t>(words.y)));
    }

    /* All loads of a try wait together. */
    __device__ void await_terms(const Wires &wires, int first_rank, const float2 (&own)[HELD],
                                ulonglong2 (&words)[RANKS_A_POLL][HELD]) const
    {
        Waiter waiter;
        int missing = 0;
        do {
#pragma unroll
            for (int r = 0; r < RANKS_A_POLL; r++) {
                int rank = first_rank + r;
                bool is_other = rank < wires.ranks && rank != wires.rank;
                for_each([&](int i) {
                    words[r][i] =
                        is_other ? load_volatile(words_in(wires.from[rank], i)) : tag(own[i], i);
                });
            }
            missing = -1;
#pragma unroll
            for (int r = 0; r < RANKS_A_POLL; r++) {
                for_each([&](int i) {
                    bool has_come =
                        words[r][i].x >> 32 == number(i) && words[r][i].y >> 32 == number(i);
                    missing = has_come ? missing : first_rank + r;
                });
            }
        } while (missing >= 0 && waiter.goes_on(wires, missing));
    }
};

/* For a product of one row: a lane that would store two columns of the term. */
struct TermPair {
    ShotPairs<1> pairs;

    /* Before the wait. A graph's step may have no row, and then there is no shot. */
    __device__ TermPair(const Shot &shot, int column, bool takes_shot)
    {
        bool is_due = takes_shot && *shot.rows.end > 0;
        pairs.first = column / 2;
        pairs.stride = 0;
        pairs.end = is_due ? INT_MAX : 0;
    }

    __device__ bool is_due() const
    {
        return pairs.end > 0;
    }

    __device__ void sum(const Shot &shot, float2 term) const
    {
        const float2 own[] = {term};
        pairs.send(shot.wires, own);
        pairs.finish(shot, own);
    }
};

/* A block sums some pairs of a term that is in memory. Where several blocks want the same sums,
 * each stores them, so the output cannot be one that is added to. */
template <int HELD>
__device__ inline void sum_term(const Shot &shot, Extent pairs_of_block, int block = 0,
                                int blocks = 1)
{
    const auto *term = reinterpret_cast<const float2 *>(shot.term);
    int end = pairs_of_block.first + pairs_of_block.count;
    int stride = blockDim.x;
#pragma unroll 1
    for (int first = pairs_of_block.first + threadIdx.x; first < end; first += HELD * stride) {
        ShotPairs<HELD> pairs = {first, stride, end};
        pairs.claim(shot, block == 0 ? TALLY_STEP - (blocks - 1) : 1);
        float2 own[HELD] = {};
        if (term) {
            pairs.for_each([&](int i) { own[i] = __ldcg(&term[pairs.pair(i)]); });
        }
        if (block == 0) {
            pairs.send(shot.wires, own);
        }
        pairs.finish(shot, own);
    }
}

/* For a norm's block, which may read the row afterwards. */
__device__ inline void sum_row(const Shot &shot, int row, int block = 0, int blocks = 1)
{
    int pairs = shot.output.rows.width / 2;
    sum_term<4>(shot, {row * pairs, pairs}, block, blocks);
    __syncthreads();
}

/* ---- exchange.cu ---- */

/* Each gives the shot if the kernel may take it, and otherwise a zeroed one. */
Shot shot_for_term(CudaDevice *gpu, const Output &output, const void *kernel, Grid grid);
Shot shot_for_norm(CudaDevice *gpu, Rows rows, const void *kernel, Grid grid);

/* A kernel that can take a shot has it as its first parameter, and comes in two forms. */
template <typename... Parameters>
struct ShotKernels {
    void (*plain)(Shot, Parameters...);
    void (*summing)(Shot, Parameters...);

    ShotKernels(void (*without)(Shot, Parameters...), void (*with)(Shot, Parameters...))
        : plain(without), summing(with)
    {
    }

    template <typename... Arguments>
    void launch_with(CudaDevice *gpu, Grid grid, const Shot &shot, Arguments... arguments) const
    {
        Extent all = {0, shot.wires.ranks};
        if (all.count == 0) {
            launch(gpu, plain, grid, shot, arguments...);
        } else if (link_meet(gpu, all)) {
            launch(gpu, summing, grid, shot, arguments...);
            link_meet(gpu, all);
        }
    }

    /* As the last kernel of an op that writes `output`. */
    template <typename... Arguments>
    void launch_for_term(CudaDevice *gpu, Grid grid, Output output, Arguments... arguments) const
    {
        const auto *kernel = reinterpret_cast<const void *>(summing);
        launch_with(gpu, grid, shot_for_term(gpu, output, kernel, grid), arguments...);
    }

    /* As a norm of `rows`, whose grid is (rows, blocks that read the same). */
    template <typename... Arguments>
    void launch_for_norm(CudaDevice *gpu, Grid grid, Rows rows, Arguments... arguments) const
    {
        const auto *kernel = reinterpret_cast<const void *>(summing);
        launch_with(gpu, grid, shot_for_norm(gpu, rows, kernel, grid), arguments...);
    }
};
