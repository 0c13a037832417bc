/* Opening a GPU, and its memory. */
#include <stdio.h>
#include <stdlib.h>

#include "kernels/cuda/link.cuh"

bool cuda_ok(cudaError_t status, const char *doing, Error *error)
{
    if (status == cudaSuccess) {
        return true;
    }
    cudaGetLastError(); /* so that a later call is not blamed for it */
    return error_set(error, ERROR_SYSTEM, "the GPU failed while %s: %s", doing,
                     cudaGetErrorString(status));
}

void cuda_note_launch(CudaDevice *gpu, cudaError_t status)
{
    if (gpu->failure.kind == ERROR_NONE) {
        cuda_ok(status, "launching a kernel", &gpu->failure);
    }
}

/* A kernel's allowance is the same for all its launches, as graphs may hold earlier ones. Checking
 * it here lets --portable-kernels show on any GPU that the kernels fit the smallest. */
void cuda_allow_shared(CudaDevice *gpu, const void *kernel, size_t bytes)
{
    int allowed = MAX(bytes, MAX_DYNAMIC_BYTES);
    cudaFuncAttributes attributes = {};
    if (!gpu->has_wgmma) {
        cuda_note_launch(gpu, cudaFuncGetAttributes(&attributes, kernel));
        assert(attributes.sharedSizeBytes + allowed <= PORTABLE_SHARED_BYTES);
    }
    cuda_note_launch(
        gpu, cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, allowed));
}

namespace
{

constexpr double GIB = 1 << 30;

void close_device(Device *device)
{
    CudaDevice *gpu = cuda_device(device);
    cuda_release_staging(gpu);
    cuda_release_plan(gpu);
    link_close(gpu->link);
    cudaStreamDestroy(gpu->stream);
    free(gpu);
}

DeviceMemory memory(Device *device)
{
    CudaDevice *gpu = cuda_device(device);
    cuda_release_staging(gpu);
    DeviceMemory card = {};
    cudaMemGetInfo(&card.available, &card.total);
    return {card.total / gpu->sharers, card.available / gpu->sharers};
}

/* cudaMalloc() rounds each block up to 2 MiB, which over a model's matrices strands hundreds of
 * MiB. The driver's pool packs them. */
void *allocate(Device *device, size_t bytes, Error *error)
{
    constexpr size_t LARGEST_PACKED = size_t{2} << 30;
    CudaDevice *gpu = cuda_device(device);
    void *block = nullptr;
    cudaError_t status = gpu->has_pool && bytes <= LARGEST_PACKED
                             ? cudaMallocAsync(&block, MAX(bytes, 1), gpu->stream)
                             : cudaMalloc(&block, MAX(bytes, 1));
    if (status == cudaErrorMemoryAllocation) {
        cudaGetLastError();
        DeviceMemory left = memory(device);
        error_set(error, ERROR_SYSTEM,
                  "the GPU is out of memory: %.2f GiB more are needed, and %.2f of %.2f GiB are "
                  "free. Stop other programs on it, or use a smaller or quantized model",
                  bytes / GIB, left.available / GIB, left.total / GIB);
        return nullptr;
    }
    if (status == cudaSuccess) {
        status = cudaMemsetAsync(block, 0, bytes, gpu->stream);
    }
    if (!cuda_ok(status, "allocating memory", error)) {
        cudaFree(block);
        return nullptr;
    }
    return block;
}

void release(Device *device, void *block)
{
    cudaStreamSynchronize(cuda_device(device)->stream);
    cudaFree(block);
}

bool copy(Device *device, void *to, const void *from, size_t bytes, Error *error)
{
    cudaStream_t stream = cuda_device(device)->stream;
    return cuda_ok(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copying", error) &&
           cuda_ok(cudaStreamSynchronize(stream), "copying", error);
}

/* A step reaches the GPU by the same copy engines, so only a little is queued before it at a time.
 */
bool transfer(Device *, const Move *moves, int count, Error *error)
{
    constexpr size_t MOST_QUEUED_BYTES = 32 << 20;
    cudaError_t status = cudaSuccess;
    size_t queued = 0;
    for (int i = 0; status == cudaSuccess && i < count; i++) {
        const Move &move = moves[i];
        status =
            cudaMemcpyAsync(move.to, move.from, move.bytes, cudaMemcpyDefault, cudaStreamPerThread);
        queued += move.bytes;
        if (status == cudaSuccess && (queued >= MOST_QUEUED_BYTES || i + 1 == count)) {
            status = cudaStreamSynchronize(cudaStreamPerThread);
            queued = 0;
        }
    }
    return cuda_ok(status, "moving a checkpoint", error);
}

bool pin(Device *, void *block, size_t bytes)
{
    Error ignored = {};
    return cuda_ok(cudaHostRegister(block, bytes, cudaHostRegisterPortable), "pinning", &ignored);
}

void unpin(Device *, void *block)
{
    cudaHostUnregister(block);
}

constexpr int READ_THREADS = 256;
constexpr int READS_A_THREAD = 8;
constexpr size_t READ_BLOCK_BYTES = READ_THREADS * READS_A_THREAD * sizeof(uint4);

/* The buffer holds zeros. The compiler cannot know that, so the loads stay. */
__global__ void read_kernel(uint4 *buffer)
{
    uint4 *mine = buffer + blockIdx.x * (READ_BLOCK_BYTES / sizeof(uint4)) + threadIdx.x;
    uint32_t seen = 0;
#pragma unroll
    for (int i = 0; i < READS_A_THREAD; i++) {
        uint4 value = load_weights(mine + i * READ_THREADS);
        seen |= value.x | value.y | value.z | value.w;
    }
    if (seen != 0) {
        mine->x = 0;
    }
}

/* The best of several reads of a buffer far larger than L2. */
bool measure_bandwidth(Device *device, double *bandwidth, Error *error)
{
    constexpr size_t MOST_BYTES = 4ULL << 30;
    constexpr int REPEATS = 10;
    cudaStream_t stream = cuda_device(device)->stream;
    size_t available = memory(device).available;
    size_t blocks = MAX(1, MIN(MOST_BYTES, available / 2) / READ_BLOCK_BYTES);
    auto *buffer = static_cast<uint4 *>(allocate(device, blocks * READ_BLOCK_BYTES, error));
    if (!buffer) {
        return false;
    }
    cudaEvent_t start = nullptr;
    cudaEvent_t stop = nullptr;
    cudaEventCreate(&start);
    cudaEventCreate(&stop);
    float best = INFINITY;
    for (int i = 0; i < REPEATS; i++) {
        cudaEventRecord(start, stream);
        read_kernel<<<blocks, READ_THREADS, 0, stream>>>(buffer);
        cudaEventRecord(stop, stream);
        cudaEventSynchronize(stop);
        float milliseconds = INFINITY;
        cudaEventElapsedTime(&milliseconds, start, stop);
        best = fminf(best, milliseconds);
    }
    cudaEventDestroy(start);
    cudaEventDestroy(stop);
    cudaFree(buffer);
    *bandwidth = 1e3 * blocks * READ_BLOCK_BYTES / best;
    return cuda_ok(cudaGetLastError(), "measuring its bandwidth", error);
}

/* CUDA keeps the current card by thread, and any thread may call a method. Choosing fails only on a
 * broken card, which the method's own calls then report. */
template <auto METHOD, typename... Arguments>
auto on_card(Device *device, Arguments... arguments) -> decltype(METHOD(device, arguments...))
{
    cudaSetDevice(cuda_device(device)->card);
    return METHOD(device, arguments...);
}

const DeviceMethods METHODS = {
    .close = on_card<close_device>,
    .memory = on_card<memory>,
    .allocate = on_card<allocate>,
    .release = on_card<release>,
    .upload = on_card<copy>,
    .download = on_card<copy>,
    .transfer = on_card<transfer>,
    .pin = on_card<pin>,
    .unpin = on_card<unpin>,
    .matrix_create = on_card<cuda_matrix_create>,
    .matrix_destroy = on_card<cuda_matrix_destroy>,
    .matrix_write = on_card<cuda_matrix_write>,
    .matrix_randomize = on_card<cuda_matrix_randomize>,
    .plan = on_card<cuda_plan>,
    .prepare = on_card<cuda_prepare>,
    .submit = on_card<cuda_submit>,
    .post_masks = on_card<cuda_post_masks>,
    .wait = on_card<cuda_wait>,
    .give_up = cuda_give_up,
    .narrows = on_card<cuda_narrows>,
    .measure_bandwidth = on_card<measure_bandwidth>,
};

const Ops OPS = {
    .copy = cuda_copy,
    .embed = cuda_embed,
    .lookup = cuda_lookup,
    .linear = cuda_linear,
    .attention = cuda_attention,
    .delta = cuda_delta,
    .mix = cuda_mix,
    .hyper = cuda_hyper,
    .inject = cuda_inject,
    .moe = cuda_moe,
    .sample = cuda_sample,
    .exchange = cuda_exchange,
    .drafting = &CUDA_DRAFT_OPS,
    .tower = &CUDA_TOWER_OPS,
};

/* ERROR_NOT_FOUND means that the machine has no GPU for us, and may use its CPU. */
bool find_gpu(int card, cudaDeviceProp *properties, Error *error)
{
    int driver = 0;
    int count = 0;
    cudaDriverGetVersion(&driver);
    cudaError_t status = cudaGetDeviceCount(&count);
    if (driver == 0 || status == cudaErrorNoDevice || status == cudaErrorStubLibrary) {
        return error_set(error, ERROR_NOT_FOUND,
                         "no NVIDIA GPU with a driver was found: use --device cpu");
    }
    if (status != cudaSuccess) {
        return error_set(error, ERROR_SYSTEM,
                         "the NVIDIA driver cannot be used (%s). It offers CUDA %d, and this build "
                         "needs %d: repair or update it, or use --device cpu",
                         cudaGetErrorString(status), driver / 1000, CUDART_VERSION / 1000);
    }
    if (card >= count) {
        return error_set(error, ERROR_INVALID,
                         "at least %d GPUs are needed, but only %d %s visible: ask for fewer, or "
                         "list more in CUDA_VISIBLE_DEVICES",
                         card + 1, count, count == 1 ? "is" : "are");
    }
    if (!cuda_ok(cudaGetDeviceProperties(properties, card), "describing itself", error)) {
        return false;
    }
    if (properties->major < 8) {
        return error_set(error, ERROR_NOT_FOUND,
                         "the %s is sm_%d%d, and nybble needs sm_80 or later: use --device cpu",
                         properties->name, properties->major, properties->minor);
    }
    if (!cuda_ok(cudaSetDevice(card), "starting", error)) {
        return false;
    }
    cudaFuncAttributes attributes;
    status = cudaFuncGetAttributes(&attributes, read_kernel);
    if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
        return error_set(error, ERROR_SYSTEM,
                         "this build has no kernels for the %s (sm_%d%d): build on this machine, "
                         "or use --device cpu",
                         properties->name, properties->major, properties->minor);
    }
    return cuda_ok(status, "starting", error);
}

} // namespace

Device *cuda_open(const DeviceOptions *options, Error *error)
{
    cudaDeviceProp properties = {};
    cudaStream_t stream = nullptr;
    if (!find_gpu(options->card, &properties, error) ||
        !cuda_ok(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "starting", error)) {
        return nullptr;
    }
    auto *gpu = static_cast<CudaDevice *>(memory_new(1, sizeof(CudaDevice)));
    gpu->base.methods = &METHODS;
    gpu->base.ops = &OPS;
    gpu->base.kind = DEVICE_CUDA;
    gpu->card = options->card;
    gpu->has_wgmma = properties.major == 9 && !options->portable;
    gpu->has_bulk_copy = properties.major >= 9 && !options->portable;
    snprintf(gpu->base.name, sizeof gpu->base.name, "%.100s (%s)", properties.name,
             gpu->has_wgmma ? "wgmma" : "mma.sync");
    gpu->base.activation_format = FORMAT_BF16;
    gpu->base.cache_format = FORMAT_BF16;
    gpu->base.steps_in_flight = STEPS_IN_FLIGHT;
    gpu->base.writes_in_parallel = true;
    gpu->staging.lock = PTHREAD_MUTEX_INITIALIZER;
    gpu->stream = stream;
    gpu->multiprocessors = properties.multiProcessorCount;
    gpu->has_pool = properties.memoryPoolsSupported;
    gpu->sharers = options->shares_card ? MAX(options->launch.neighbours, 1) : 1;
    /* Kernels that start early behind one that waits for another rank would take all its room. */
    gpu->overlaps_launches = properties.major >= 9 && gpu->sharers == 1;
    bool is_rank = options->launch.neighbours > 0;
    gpu->link = is_rank ? link_open(options, error) : nullptr;
    if (is_rank && !gpu->link) {
        close_device(&gpu->base);
        return nullptr;
    }
    return &gpu->base;
}
