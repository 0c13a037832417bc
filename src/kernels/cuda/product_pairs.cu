/* The product of routed experts with so few generated rows that they hardly share an expert, and
 * are therefore not sorted. A block takes one band of one pair (see row_product.cuh), so that even
 * one row keeps every multiprocessor's shared memory full of weights on their way. */
#include "kernels/cuda/row_product.cuh"

namespace
{

/* The grid is (bands, pairs). */
template <Layout LAYOUT>
__global__ void __maxnreg__(48) pair_kernel(const __grid_constant__ Product product,
                                            const __grid_constant__ Pieces pieces, int top_k)
{
    __shared__ RowProduct::Shared shared;
    int pair = blockIdx.y;
    if (pair >= *product.rows.end * top_k) {
        wait_for_input();
        return;
    }
    RowProduct block(pieces, shared);
    const Bf16 *input = input_row(product, pair);
    auto await_row = [&] {
        wait_for_input();
        block.stage_row(input, pieces.tiles * TILE_COLUMNS);
    };
    if (product.groups_are_new) {
        await_row();
    }
    Finish finish = {};
    if (warp_index() == 0) {
        int expert = group_expert(product, pair, 1);
        block.fetch(band_at(product.weights, expert, blockIdx.x));
        finish = load_finish(product, expert, blockIdx.x);
    }
    if (!product.groups_are_new) {
        await_row();
    }
    block.run_piece<LAYOUT>();
    if (warp_index() == 0 && quad_lane() == 0) {
        float2 sums[1] = {block.total(0)};
        store_sums(product, finish, {pair}, sums);
    }
}

} // namespace

bool pairs_fit(const CudaDevice *gpu, const Matrix *matrix)
{
    const Weights &weights = matrix_weights(matrix);
    return pieces_fit(plan_pieces(gpu, weights, 1, weights.band_tiles), matrix->shape.columns);
}

void multiply_pairs_apart(CudaDevice *gpu, const Product &product)
{
    const Weights &weights = product.weights;
    Pieces pieces = plan_pieces(gpu, weights, 1, weights.band_tiles);
    Grid grid = {dim3(weights.bands, product.groups.capacity), DIVIDE_UP(pieces.splits, 2) * WARP,
                 pieces_bytes(pieces) + weights.band_tiles * TILE_COLUMNS * sizeof(Bf16)};
    AllLayouts::with(weights.layout, [&](auto layout) {
        launch(gpu, pair_kernel<layout.value>, grid, product, pieces,
               product.groups.capacity / product.rows.capacity);
    });
}
