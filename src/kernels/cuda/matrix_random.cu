/* Invents a matrix's weights where they lie, for benchmarks. */
#include "kernels/cuda/packing.cuh"

namespace
{

constexpr int THREADS = 256;
constexpr uint8_t E4M3_ONE = 0x38;
constexpr uint8_t E8M0_ONE = 127;
constexpr float LARGEST_FP8 = 128.0F;

/* NVFP4 scales lie between 1 and 2, and those of the MX formats are 1 or 2. */
__device__ uint32_t random_scales(Layout layout, uint32_t bits)
{
    if (layout == LAYOUT_FP8) {
        return pack_fp8_scale(1.0F + bits * 0x1p-32F);
    }
    if (layout == LAYOUT_NVFP4) {
        return pack_scale(layout, E4M3_ONE) * 0x01010101U + (bits & 0x07070707U);
    }
    return pack_scale(layout, E8M0_ONE) * 0x01010101U + (bits & 0x01010101U);
}

/* Values are uniform, and every FP4 code is equally likely. Compressed scales are left as zeros. */
__device__ uint32_t random_word(const Weights &weights, int offset_in_band, Random random)
{
    Layout layout = weights.layout;
    if (layout == LAYOUT_BF16) {
        float low = random_signed(&random);
        return pack_pair(low, random_signed(&random));
    }
    uint32_t bits = random_next(&random);
    if (is_compressed(layout)) {
        bool is_header = offset_in_band % tiles_bytes(layout, RUN_TILES) < header_bytes(layout);
        return is_header || offset_in_band >= weights.band_bytes - BAND_ROWS ? 0 : bits;
    }
    if (offset_in_band % tile_bytes(layout) >= scale_offset(layout, 0)) {
        return random_scales(layout, bits);
    }
    if (holds_fp4(layout)) {
        return bits;
    }
    uint32_t values = 0;
    for (int i = 0; i < 4; i++) {
        values |= e4m3_from_float(LARGEST_FP8 * random_signed(&random)) << (8 * i);
    }
    return pack_e4m3(values);
}

/* The root mean square of what random_word() makes. */
float random_deviation(Layout layout)
{
    constexpr float OF_UNIFORM = 0.577F;
    constexpr float OF_CODES = 2.926F;
    if (layout == LAYOUT_BF16) {
        return OF_UNIFORM;
    }
    float of_scales = holds_nvfp4(layout) ? 1.466F : layout == LAYOUT_FP8 ? 1.528F : 1.581F;
    return (holds_fp4(layout) ? OF_CODES : LARGEST_FP8 * OF_UNIFORM) * of_scales / WIDENED_FACTOR;
}

__global__ void randomize_kernel(Weights weights, int experts, uint64_t seed, float factor)
{
    bool is_bf16 = weights.layout == LAYOUT_BF16;
    size_t words = static_cast<size_t>(experts) * weights.bands * weights.band_bytes / 4;
    size_t first = static_cast<size_t>(blockIdx.x) * THREADS + threadIdx.x;
    size_t stride = static_cast<size_t>(gridDim.x) * THREADS;
    for (size_t i = first; i < words; i += stride) {
        uint32_t word = random_word(weights, 4 * i % weights.band_bytes, {seed, 2 * i});
        if (is_bf16) { /* which has no global scale */
            word = multiply_pairs(word, pack_pair(factor, factor));
        }
        reinterpret_cast<uint32_t *>(weights.tiles)[i] = word;
    }
    for (size_t i = first; i < static_cast<size_t>(experts) * weights.factors_an_expert;
         i += stride) {
        weights.factors[i] = is_bf16 ? 1.0F : factor;
    }
    for (size_t i = first; holds_fp4(weights.layout) && i < static_cast<size_t>(experts);
         i += stride) {
        weights.largest_scales[i] = holds_nvfp4(weights.layout) ? 1.875F : 2.0F;
    }
}

/* The scales of random_scales(), with exceptions strewn among them. */
struct RandomScales {
    bool is_nvfp4;
    uint64_t seed;
    float exception_rate;

    __device__ bool has(int) const
    {
        return true;
    }

    __device__ uint8_t base(int) const
    {
        return is_nvfp4 ? E4M3_ONE : E8M0_ONE;
    }

    __device__ uint8_t scale(int row, int column) const
    {
        uint64_t bits = random_at(~seed, static_cast<uint64_t>(row) << 32 | column);
        bool is_exception = (bits >> 32) * 0x1p-32F < exception_rate;
        return is_exception ? base(row) - 1 : base(row) + bits % (is_nvfp4 ? 8 : 2);
    }
};

} // namespace

bool cuda_matrix_randomize(Device *device, Matrix *matrix, uint64_t seed, float deviation,
                           Error *error)
{
    CudaDevice *gpu = cuda_device(device);
    const MatrixShape &shape = matrix->shape;
    const Weights &weights = matrix_weights(matrix);
    randomize_kernel<<<8 * gpu->multiprocessors, THREADS, 0, gpu->stream>>>(
        weights, shape.experts, seed, deviation / random_deviation(weights.layout));
    if (is_compressed(weights.layout)) {
        float rate = static_cast<float>(shape.scale_exceptions) /
                     format_scale_bytes(shape.format, matrix_elements(&shape));
        RandomScales source = {holds_nvfp4(weights.layout), seed, rate};
        compress_kernel<<<shape.experts * weights.bands, COMPRESSING_WARPS * WARP, 0,
                          gpu->stream>>>(weights, source, 0);
    }
    return cuda_ok(cudaGetLastError(), "making random weights", error);
}
