/* The kernels for one generated row (see single.cuh). A block takes one band. Its first warp asks
 * for the weights, and finishes the sums. */
#include "kernels/cuda/norm.cuh"
#include "kernels/cuda/shot.cuh"
#include "kernels/cuda/single.cuh"

namespace
{

/* Few enough that a kernel's blocks and the next one's fit on the GPU together. */
constexpr int REGISTERS = 48;
constexpr int REGISTER_FILE = 64 * 1024; /* of a multiprocessor */

__host__ __device__ int columns_of(const Product &product)
{
    return product.weights.band_tiles * TILE_COLUMNS;
}

struct Dense {
    Single single;
    Pieces pieces[2];
};

template <int WHICH, bool NORMS, bool SUMS>
__device__ void run_dense(const Shot &shot, const Dense &dense, int band,
                          RowProduct::Shared &shared)
{
    const Single &single = dense.single;
    const Product &product = single.products[WHICH];
    const Pieces &pieces = dense.pieces[WHICH];
    if (single.alongside) {
        release_next();
    }
    RowProduct block(pieces, shared);
    if (warp_index() == 0) {
        block.fetch(band_at(product.weights, 0, band));
    }
    if (!NORMS) {
        __syncthreads();
    }
    Finish finish = warp_index() == 0 ? load_finish(product, 0, band) : Finish{};
    RowNorm norm(NORMS ? single.input.norm : Norm{}, single.input.rows.width);
    Task task(pieces, 0, warp_index());
    Bf16 *row = block.row();
    bool stores =
        warp_index() == 0 && quad_lane() == 0 && finish.column < product.weights.output_width;
    TermPair term(shot, finish.column, SUMS && stores);
    if (!single.alongside) {
        wait_for_input();
    }

    term.pairs.claim(shot);
    bool adds_pair = product.output.add && product.weights.output_width % 2 == 0;
    auto *residual = reinterpret_cast<float2 *>(output_at<float>(product, 0, finish.column));
    float2 old = adds_pair && stores ? *residual : float2{};
    if (NORMS) {
        const auto *values = static_cast<const float *>(single.input.rows.data);
        norm.run([&](int column) { return load_octet(values + column); },
                 [&](int column, const Octet &, const Octet &normed) {
                     store_octet(row + column, normed);
                     if (single.normed && blockIdx.x == 0) {
                         store_octet(single.normed + column, normed);
                     }
                 });
        __syncthreads();
    } else {
        block.take_columns(task, row, static_cast<const Bf16 *>(single.input.rows.data));
    }
    block.run(task, row);
    __syncthreads();
    if (stores) {
        float2 sums[1] = {block.total(0)};
        if (term.is_due()) {
            term.sum(shot, finish_sums(finish, sums[0]));
        } else if (adds_pair) { /* as store_sums() would, but with the load long done */
            float2 sum = finish_sums(finish, sums[0]);
            *residual = make_float2(old.x + sum.x, old.y + sum.y);
        } else {
            store_sums(product, finish, {0}, sums);
        }
    }
    if (single.alongside) {
        wait_for_input();
    }
}

/* The grid is the first product's bands, then the second's. One that SUMS takes a shot. */
template <bool NORMS, bool SUMS>
__global__ void __maxnreg__(REGISTERS)
    dense_kernel(const __grid_constant__ Shot shot, const __grid_constant__ Dense dense)
{
    __shared__ RowProduct::Shared shared;
    int first_bands = dense.single.products[0].weights.bands;
    if (blockIdx.x < first_bands) {
        run_dense<0, NORMS, SUMS>(shot, dense, blockIdx.x, shared);
    } else {
        run_dense<1, NORMS, false>(shot, dense, blockIdx.x - first_bands, shared);
    }
}

/* What load_factors() would pick from, in any layout but LAYOUT_FP8. Here every instruction counts.
 */
__device__ const float *part_factors(const Product &product, int expert)
{
    return product.weights.factors + expert * MATRIX_MAX_PARTS;
}

/* The grid is (bands, choices). */
template <Layout LAYOUT, int HELD>
__global__ void __maxnreg__(REGISTERS)
    expand_kernel(const __grid_constant__ Routing routing, const __grid_constant__ Product product,
                  const __grid_constant__ Pieces pieces)
{
    __shared__ RowProduct::Shared shared;
    RowProduct block(pieces, shared);
    wait_for_input();
    /* The row is asked for before the weights, as it would otherwise arrive behind them. */
    float2 factors = {};
    block.stage_row(product.input, columns_of(product));
    if (warp_index() == 0) {
        Ranking<HELD> ranking;
        ranking.load(routing, 0);
        int expert = NO_EXPERT;
#pragma unroll 1
        for (int choice = 0; choice <= blockIdx.y; choice++) {
            expert = ranking.next();
        }
        block.fetch(band_at(product.weights, expert, blockIdx.x));
        factors = LAYOUT == LAYOUT_FP8
                      ? load_factors(product.weights, expert, blockIdx.x, quad_index())
                      : *reinterpret_cast<const float2 *>(part_factors(product, expert));
    }
    block.run_piece<LAYOUT>();
    if (warp_index() == 0 && quad_lane() == 0) {
        float2 total = block.total(0);
        *output_at<Bf16>(product, blockIdx.y, blockIdx.x * BAND_ROWS / 2 + quad_index()) =
            gate_plainly(finish_sums({factors}, total));
    }
}

/* What the first warp of a block of contract_kernel() adds up. Lane i holds choice i. */
template <Layout LAYOUT>
struct Mixture {
    float weight;
    float factor; /* unless each row has its own */
    float shared_gate;

    /* [choice / 4][lane]: those that the lane will need. */
    __device__ static float2 *row_factors()
    {
        __shared__ float2 factors[MOE_MAX_TOP_K / 4 * WARP];
        return factors;
    }

    __device__ void load_factors(const Product &product, int expert, int choices)
    {
        if constexpr (LAYOUT == LAYOUT_FP8) {
#pragma unroll
            for (int first = 0; first < MOE_MAX_TOP_K; first += 4) {
                int mine = __shfl_sync(ALL_LANES, expert, min(first + quad_lane(), choices - 1));
                row_factors()[first / 4 * WARP + lane_index()] =
                    ::load_factors(product.weights, mine, blockIdx.x, quad_index());
            }
        } else {
            factor = *part_factors(product, expert);
        }
    }

    __device__ float2 factors_of(int choice) const
    {
        if constexpr (LAYOUT == LAYOUT_FP8) {
            return row_factors()[choice / 4 * WARP + lane_index()];
        }
        float of_choice = __shfl_sync(ALL_LANES, factor, choice);
        return make_float2(of_choice, of_choice);
    }

    /* The lanes of a quad finish four choices at a time, and then all add them in order. */
    __device__ float2 add_to(float2 total, const RowProduct &block, uint32_t of_shared) const
    {
        int choices = block.pieces.count;
#pragma unroll 1
        for (int first = 0; first < choices; first += 4) {
            int mine = min(first + quad_lane(), choices - 1);
            float2 result = round_sums({factors_of(mine)}, block.total<3>(mine));
#pragma unroll
            for (int i = 0; i < 4; i++) {
                float of_choice = __shfl_sync(ALL_LANES, weight, first + i);
                float x = fmaf(of_choice, __shfl_sync(ALL_LANES, result.x, i, 4), total.x);
                float y = fmaf(of_choice, __shfl_sync(ALL_LANES, result.y, i, 4), total.y);
                total = first + i < choices ? make_float2(x, y) : total;
            }
        }
        return make_float2(fmaf(shared_gate, unpack_pair(of_shared).x, total.x),
                           fmaf(shared_gate, unpack_pair(of_shared).y, total.y));
    }
};

/* A piece is one choice's band. The logits are older than the kernel before. */
template <Layout LAYOUT, int HELD, bool SUMS>
__global__ void __maxnreg__(REGISTERS)
    contract_kernel(const __grid_constant__ Shot shot, const __grid_constant__ Routing routing,
                    const __grid_constant__ Product product, const __grid_constant__ Pieces pieces,
                    const Bf16 *shared_expert, int32_t *routed_experts)
{
    __shared__ RowProduct::Shared shared;
    RowProduct block(pieces, shared);
    __syncthreads();
    Mixture<LAYOUT> mixture = {};
    if (warp_index() == 0) {
        Choice choice = choose_experts<HELD>(routing, 0);
        int expert = max(choice.expert, 0);
        mixture.weight = choice.weight;
        mixture.load_factors(product, expert, pieces.count);
        block.fetch(band_at(product.weights, expert, blockIdx.x));
        mixture.shared_gate = shared_weight(routing, 0);
    }
    int piece = warp_index() % pieces.count;
    int first_split = warp_index() / pieces.count;
    int stride = blockDim.x / WARP / pieces.count;
    compute_now(piece);
    compute_now(first_split);
    compute_now(stride);
    int column = blockIdx.x * BAND_ROWS + 2 * quad_index();
    TermPair term(shot, column, SUMS && warp_index() == 0 && quad_lane() == 0);
    wait_for_input();

    term.pairs.claim(shot);
    auto *to = reinterpret_cast<float2 *>(output_at<float>(product, 0, column));
    float2 total = {};
    uint32_t of_shared = 0;
    if (warp_index() == 0) {
        total = !SUMS && product.output.add ? *to : total;
        of_shared = shared_expert ? *reinterpret_cast<const uint32_t *>(shared_expert + column) : 0;
    }
    Bf16 *row = block.row() + piece * columns_of(product);
    const Bf16 *input = product.input + piece * columns_of(product);
#pragma unroll 1
    for (int split = first_split; split < pieces.splits; split += stride) {
        block.take_columns({pieces, piece, split}, row, input);
        block.run<Layouts<LAYOUT>>({pieces, piece, split}, row);
    }
    __syncthreads();
    if (warp_index() > 0) {
        return;
    }
    total = mixture.add_to(total, block, of_shared);
    if (term.is_due()) {
        term.sum(shot, total);
    } else if (quad_lane() == 0) {
        *to = total;
    }
    if (blockIdx.x == 0 && threadIdx.x == 0) {
        atomicAdd(routed_experts, routing.top_k);
    }
}

/* With every layout in one kernel, these two would not fit their registers. */
template <typename Run>
void with_experts(const Routing &routing, const Pieces &pieces, Run run)
{
    AllLayouts::with(pieces.layout, [&](auto layout) {
        with_logits_held(routing, [&](auto held) { run(layout, held); });
    });
}

Pieces whole_bands(const CudaDevice *gpu, const Weights &weights, int count)
{
    return plan_pieces(gpu, weights, count, weights.band_tiles);
}

} // namespace

bool fits_single(const CudaDevice *gpu, const Matrix *matrix, int choices)
{
    return !matrix || pieces_fit(whole_bands(gpu, matrix_weights(matrix), choices),
                                 choices * matrix->shape.columns);
}

void multiply_single(CudaDevice *gpu, const Single &single)
{
    Dense dense = {single};
    int bands = 0;
    size_t weight_bytes = 0;
    for (int i = 0; i < 2 && single.products[i].weights.bands > 0; i++) {
        dense.pieces[i] = whole_bands(gpu, single.products[i].weights, 1);
        bands += single.products[i].weights.bands;
        weight_bytes = MAX(weight_bytes, static_cast<size_t>(pieces_bytes(dense.pieces[i])));
    }
    Grid grid = {dim3(bands), dense.pieces[0].splits * WARP,
                 weight_bytes + single.input.rows.width * sizeof(Bf16)};
    if (single.input.norm.weight) {
        launch(gpu, dense_kernel<true, false>, grid, Shot{}, dense);
    } else {
        ShotKernels(dense_kernel<false, false>, dense_kernel<false, true>)
            .launch_for_term(gpu, grid, single.products[0].output, dense);
    }
}

void expand_single(CudaDevice *gpu, const Routing &routing, const Product &gate_up)
{
    Pieces pieces = whole_bands(gpu, gate_up.weights, 1);
    /* A warp takes two splits, unless all blocks are resident with one each. */
    int resident = gpu->multiprocessors * (REGISTER_FILE / (REGISTERS * pieces.splits * WARP));
    int splits_a_warp = gate_up.weights.bands * routing.top_k <= resident ? 1 : 2;
    Grid grid = {dim3(gate_up.weights.bands, routing.top_k),
                 DIVIDE_UP(pieces.splits, splits_a_warp) * WARP,
                 pieces_bytes(pieces) + columns_of(gate_up) * sizeof(Bf16)};
    with_experts(routing, pieces, [&](auto layout, auto held) {
        launch(gpu, expand_kernel<layout.value, held.value>, grid, routing, gate_up, pieces);
    });
}

void contract_single(CudaDevice *gpu, const Routing &routing, const Product &down,
                     const Bf16 *shared)
{
    Pieces pieces = whole_bands(gpu, down.weights, routing.top_k);
    /* With more blocks than multiprocessors, two must fit on one. */
    int most_warps = down.weights.bands > gpu->multiprocessors ? 20 : 24;
    int warps_a_piece = MIN(pieces.splits, most_warps / routing.top_k);
    Grid grid = {dim3(down.weights.bands), warps_a_piece * routing.top_k * WARP,
                 pieces_bytes(pieces) + routing.top_k * columns_of(down) * sizeof(Bf16)};
    with_experts(routing, pieces, [&](auto layout, auto held) {
        ShotKernels(contract_kernel<layout.value, held.value, false>,
                    contract_kernel<layout.value, held.value, true>)
            .launch_for_term(gpu, grid, down.output, routing, down, pieces, shared,
                             gpu->pass.routed_experts);
    });
}
