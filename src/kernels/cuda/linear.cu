/* The linear op: for each type of row, the norm if there is one, then the product. */
#include "kernels/cuda/single.cuh"

namespace
{

/* From here on, a pass that only puts the input in panels costs less than it saves. */
constexpr int TALL_BANDS = 256;

void run_linear(CudaDevice *gpu, const LinearOp *op, RowRange range)
{
    if (range.capacity == 0) {
        return;
    }
    Scratch scratch = {gpu};
    Product product = {};
    product.weights = matrix_weights(op->matrix);
    product.bias = op->bias;
    product.output = op->output;
    product.rows = range;
    if (!op->samples_only && is_single(range) && fits_single(gpu, op->matrix)) {
        multiply_single(gpu, {op->input, {product}});
        return;
    }
    bool narrows = range.prompt && op->narrowing.bits != 0;
    product.input_in_panels = uses_wgmma(gpu, range) && !narrows &&
                              (op->input.norm.weight || product.weights.bands >= TALL_BANDS);
    product.input =
        prepare_input(&scratch, op->input, {range, op->samples_only, product.input_in_panels});
    if (narrows) {
        narrow_input(&scratch, &product, op->narrowing, {});
    }
    multiply(gpu, product);
}

} // namespace

void cuda_linear(Device *device, const LinearOp *op)
{
    CudaDevice *gpu = cuda_device(device);
    if (op->samples_only) {
        run_linear(gpu, op, gpu->pass.samples);
    } else {
        run_linear(gpu, op, gpu->pass.generated);
        run_linear(gpu, op, gpu->pass.prompt);
    }
}
