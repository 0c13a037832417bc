/* The routed mixture of experts. For each type of row: the norm, the router's product, routing, the
 * two products of the experts, which keep a BF16 row for each pair, with the shared expert's beside
 * them, and the weighted sum. With a narrowing, each of those two products has a kernel before it
 * that rounds. */
#include "kernels/cuda/single.cuh"

namespace
{

constexpr int THREADS = 64;
constexpr int BATCH = 8; /* choices whose loads wait together */

/* A thread sums eight columns of one row, best expert first. */
__global__ void __launch_bounds__(THREADS, 1)
    combine_kernel(const __grid_constant__ Routing routing, const Bf16 *results, const Bf16 *shared,
                   Output output)
{
    int row = routing.rows.first + blockIdx.x;
    int column = 8 * (blockIdx.y * THREADS + threadIdx.x);
    size_t width = output.rows.width;
    bool present = row < *routing.rows.end && column < width;
    wait_for_input();
    if (!present) {
        return;
    }
    float *to = static_cast<float *>(output.rows.data) + row * width + column;
    Octet sum = output.add ? load_octet(to) : Octet{};
    Octet of_shared = shared ? load_octet(shared + row * width + column) : Octet{};
    float shared_gate = shared_weight(routing, row);
    for (int first = 0; first < routing.top_k; first += BATCH) {
        uint4 values[BATCH];
        float weights[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            bool chosen = first + i < routing.top_k;
            int pair = row * routing.top_k + first + i;
            values[i] = chosen ? *reinterpret_cast<const uint4 *>(results + pair * width + column)
                               : uint4{};
            weights[i] = chosen ? routing.weights[pair] : 0.0F;
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            add_scaled(sum, unpack_octet(values[i]), weights[i]);
        }
    }
    add_scaled(sum, of_shared, shared_gate);
    store_octet(to, sum);
}

/* With wgmma, all the rows that a layer's products read are in panels. */
void multiply_rows(CudaDevice *gpu, Product &product, RowRange range)
{
    product.rows = range;
    product.input_in_panels = uses_wgmma(gpu, range);
    product.output_in_panels = product.input_in_panels && product.weights.gated;
    multiply(gpu, product);
}

/* One of the shared expert's products, which fills the tail of the routed experts' like one. */
const Bf16 *multiply_shared(Scratch *scratch, const Matrix *matrix, const Bf16 *input,
                            RowRange range)
{
    if (!matrix) {
        return nullptr;
    }
    Product product =
        product_into(scratch, matrix, input, range.first + range.capacity, FORMAT_BF16);
    product.alongside = true;
    multiply_rows(scratch->gpu, product, range);
    return static_cast<const Bf16 *>(product.output.rows.data);
}

/* The input may have been narrowed. */
void multiply_routed(CudaDevice *gpu, Product &product, const Routing &routing)
{
    product.groups = routing.groups;
    if (product.bits == 0) {
        multiply_rows(gpu, product, routing.rows);
    } else {
        multiply(gpu, product);
    }
}

/* Everything after the routing. */
void run_experts(Scratch *scratch, const MoeOp *op, const Routing &routing, Product gate_up,
                 const Bf16 *normed)
{
    CudaDevice *gpu = scratch->gpu;
    RowRange range = routing.rows;
    gate_up.bias = op->gate_up_bias;
    gate_up.pairs_an_input = op->top_k;
    gate_up.groups_are_new = true;
    multiply_routed(gpu, gate_up, routing);
    const Bf16 *hidden = multiply_shared(scratch, op->shared_gate_up, normed, range);

    size_t pairs = static_cast<size_t>(range.first + range.capacity) * op->top_k;
    Product down = product_into(scratch, op->down, gate_up.output.rows.data, pairs, FORMAT_BF16);
    down.bias = op->down_bias;
    down.rows = range;
    down.pairs_an_input = 1;
    if (gate_up.bits != 0) {
        narrow_input(scratch, &down, op->narrowing,
                     {op->top_k, routing.chosen, op->down_input_scales});
    }
    multiply_routed(gpu, down, routing);
    const Bf16 *shared = multiply_shared(scratch, op->shared_down, hidden, range);

    dim3 blocks(range.capacity, DIVIDE_UP(op->output.rows.width, 8 * THREADS));
    launch(gpu, combine_kernel, {blocks, THREADS, 0}, routing,
           static_cast<const Bf16 *>(down.output.rows.data), shared, op->output);
}

/* Three launches. The shared expert's first product goes with the router's, and its second runs
 * beside the experts' first. This takes no more scratch than the general way, which is what
 * planning measures. */
void run_single(CudaDevice *gpu, const MoeOp *op, RowRange range)
{
    Scratch scratch = {gpu};
    Single first = {op->input, {product_into(&scratch, op->router, nullptr, 1, FORMAT_F32)}};
    if (op->input.norm.weight) {
        first.normed = scratch.take<Bf16>(op->input.rows.width);
    }
    if (op->shared_down) {
        first.products[1] = product_into(&scratch, op->shared_gate_up, nullptr, 1, FORMAT_BF16);
    }
    multiply_single(gpu, first);

    Routing routing = plan_routing(&scratch, op, range);
    routing.logits = first.products[0].output.rows;
    const void *normed = op->input.norm.weight ? first.normed : op->input.rows.data;
    Product gate_up = product_into(&scratch, op->gate_up, normed, op->top_k, FORMAT_BF16);
    expand_single(gpu, routing, gate_up);

    Single shared = {.input = {first.products[1].output.rows}, .alongside = true};
    if (op->shared_down) {
        shared.products[0] = product_into(&scratch, op->shared_down, nullptr, 1, FORMAT_BF16);
        multiply_single(gpu, shared);
    }
    Product down = {matrix_weights(op->down), static_cast<const Bf16 *>(gate_up.output.rows.data)};
    down.output = op->output;
    contract_single(gpu, routing, down,
                    static_cast<const Bf16 *>(shared.products[0].output.rows.data));
}

/* Those kernels count every instruction, and so know only a softmax and no biases. The models that
 * have more also have experts too large for them. */
bool suits_single(const CudaDevice *gpu, const MoeOp *op)
{
    bool is_plain = op->score == SCORE_SOFTMAX && !op->router_bias && !op->gate_up_bias &&
                    !op->down_bias && matrix_weights(op->gate_up).gates_plainly;
    return is_plain && fits_single(gpu, op->router) && fits_single(gpu, op->gate_up) &&
           fits_single(gpu, op->down, op->top_k) && fits_single(gpu, op->shared_gate_up) &&
           fits_single(gpu, op->shared_down);
}

void run_moe(CudaDevice *gpu, const MoeOp *op, RowRange range)
{
    if (range.capacity == 0) {
        return;
    }
    if (is_single(range) && suits_single(gpu, op) && !gpu->measuring) {
        run_single(gpu, op, range);
        return;
    }
    Scratch scratch = {gpu};
    size_t rows = range.first + range.capacity;
    size_t pairs = rows * op->top_k;
    const Bf16 *normed = prepare_input(&scratch, op->input, {range, false, uses_wgmma(gpu, range)});

    Product router = product_into(&scratch, op->router, normed, rows, FORMAT_F32);
    router.bias = op->router_bias;
    multiply_rows(gpu, router, range);

    Product gate_up = product_into(&scratch, op->gate_up, normed, pairs, FORMAT_BF16);
    bool narrows = range.prompt && op->narrowing.bits != 0;
    if (narrows) { /* beside the router, which leaves half of the GPU idle */
        gate_up.rows = range;
        gate_up.input_in_panels = uses_wgmma(gpu, range);
        narrow_input(&scratch, &gate_up, op->narrowing, {}, true);
    }
    Routing routing = plan_routing(&scratch, op, range);
    routing.logits = router.output.rows;
    route(gpu, routing);
    run_experts(&scratch, op, routing, gate_up, normed);
}

} // namespace

void cuda_moe(Device *device, const MoeOp *op)
{
    CudaDevice *gpu = cuda_device(device);
    run_moe(gpu, op, gpu->pass.generated);
    run_moe(gpu, op, gpu->pass.prompt);
}
