/* The linear op: for each type of row, the norm if there is one, then the product. */
#include "kernels/cuda/single.cuh"

namespace
{

/* From here on, a pass that only puts the input in panels costs less than it saves. */
constexpr int TALL_BANDS = 256;

/* The op's groups are the product's slices, and each has a row of the output to itself. */
void cut_into_slices(Product &product, int slices, int parts)
{
    assert(parts == 1 || parts == slices);
    Weights &weights = product.weights;
    product.slices = slices;
    product.output.rows.width /= slices;
    weights.output_width /= slices;
    weights.bands /= slices;
    weights.factors_an_expert = weights.layout == LAYOUT_FP8 ? weights.output_width : parts > 1;
}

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
    if (op->groups > 0) {
        cut_into_slices(product, op->groups, op->matrix->shape.part_count);
    } else if (!op->samples_only && is_single(range) && fits_single(gpu, op->matrix)) {
        multiply_single(gpu, {op->input, {product}});
        return;
    }
    bool narrows = range.prompt && op->narrowing.bits != 0;
    product.input_in_panels = uses_wgmma(gpu, range) && !narrows &&
                              (op->input.norm.weight || product.weights.bands >= TALL_BANDS);
    int columns = op->groups * op->matrix->shape.columns;
    product.input = prepare_input(&scratch, op->input,
                                  {range, op->samples_only, product.input_in_panels, columns});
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
