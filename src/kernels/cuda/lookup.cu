/* Rows from tables in host memory, inside a graph.
 *
 * A generated row's token is known on the device alone, so the device asks. Once the step's tokens
 * are logged, a kernel writes them to a pinned mailbox, and the layers go on. The courier, a thread
 * that watches the mailbox while steps are in flight, fills each op's rows in pinned memory. The
 * op's own kernel waits for them and fetches them. Steps run in order, so one mailbox is enough.
 * Each of a drafter's passes that has lookups asks anew, once those before it are answered. */
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>

#include "kernels/cuda/host_answer.cuh"

enum {
    MAX_LOOKUPS = LOOKUP_MAX_OPS + STAGE_COUNT, /* a pass may look up its embeddings */
    TICKETS_A_STEP = 16,
};

/* Pinned. `asked` and `answered` hold a ticket, and are written last. */
struct Mailbox {
    alignas(64) uint32_t asked;
    int32_t rows;
    alignas(64) uint32_t answered[MAX_LOOKUPS];
};

struct Courier {
    LookupOp ops[MAX_LOOKUPS];
    int op_stages[MAX_LOOKUPS];
    void *answers[MAX_LOOKUPS]; /* pinned */
    int op_count;
    unsigned stages; /* a bit for each that has lookups */
    Mailbox *mailbox;
    int32_t (*tokens)[LOOKUP_MAX_HISTORY]; /* pinned */
    ThreadPool *helpers;

    pthread_t thread;
    bool started;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    uint32_t expected; /* the last ticket of the steps that were submitted */
    bool stopping;
};

namespace
{

constexpr int THREADS = 256;
constexpr int MOST_FETCHING_BLOCKS = 64;
constexpr int MOST_HELPERS = 16; /* a cold row costs a page fault, and those overlap well */

/* Names one stage of one step. */
__host__ __device__ uint32_t ticket_for(uint32_t serial, int stage)
{
    static_assert(int(STAGE_COUNT) <= int(TICKETS_A_STEP));
    return serial * TICKETS_A_STEP + stage;
}

__global__ void ask_kernel(const Step *step, PagedLog log, const uint32_t *serial, int stage,
                           Mailbox *mailbox, int4 *tokens)
{
    static_assert(LOOKUP_MAX_HISTORY == 4);
    wait_for_input();
    for (int row = threadIdx.x; row < step->counts.rows; row += blockDim.x) {
        const int32_t *pages = step_row_pages(step, row);
        int position = step_rows(step)[row].position;
        auto before = [&](int back) {
            return back > position ? LOOKUP_NO_TOKEN
                                   : *token_log_entry(log, pages, position - back);
        };
        tokens[row] = make_int4(before(0), before(1), before(2), before(3));
    }
    if (threadIdx.x == 0) {
        mailbox->rows = step->counts.rows;
    }
    __threadfence_system();
    __syncthreads();
    if (threadIdx.x == 0) {
        *static_cast<volatile uint32_t *>(&mailbox->asked) = ticket_for(*serial, stage);
    }
}

__global__ void fetch_kernel(const Step *step, const uint32_t *serial, int stage,
                             const volatile uint32_t *answered, const uint4 *answer, Rows output)
{
    await_host(answered, ticket_for(*serial, stage));
    wait_for_input();
    size_t elements = static_cast<size_t>(step->counts.rows) * output.width;
    size_t count = format_value_bytes(output.format, elements) / sizeof(uint4);
#pragma unroll 4
    for (size_t i = blockIdx.x * THREADS + threadIdx.x; i < count; i += gridDim.x * THREADS) {
        static_cast<uint4 *>(output.data)[i] = __ldcv(&answer[i]);
    }
}

size_t row_bytes(const LookupOp &op)
{
    return format_value_bytes(op.output.format, op.output.width);
}

struct Errand {
    const Courier *courier;
    int op;
    int rows;
    int rows_a_task;
};

void fill_some(void *context, int task, int)
{
    const Errand &errand = *static_cast<const Errand *>(context);
    const LookupOp &op = errand.courier->ops[errand.op];
    int first = task * errand.rows_a_task;
    LookupRequest request = {errand.courier->tokens + first,
                             MIN(errand.rows_a_task, errand.rows - first), op.output};
    request.output.data =
        static_cast<char *>(errand.courier->answers[errand.op]) + first * row_bytes(op);
    op.fill(op.table, &request);
}

void answer(Courier *courier, uint32_t ticket)
{
    constexpr int TASKS_A_HELPER = 4;
    Errand errand = {courier, 0, courier->mailbox->rows};
    errand.rows_a_task =
        DIVIDE_UP(errand.rows, TASKS_A_HELPER * thread_pool_size(courier->helpers));
    for (; errand.op < courier->op_count; errand.op++) {
        if (courier->op_stages[errand.op] != static_cast<int>(ticket % TICKETS_A_STEP)) {
            continue;
        }
        thread_pool_run(courier->helpers, DIVIDE_UP(errand.rows, errand.rows_a_task), fill_some,
                        &errand);
        __atomic_store_n(&courier->mailbox->answered[errand.op], ticket, __ATOMIC_RELEASE);
    }
}

/* Sleeps while no step is in flight. False when it is time to stop. */
bool await_step(Courier *courier, uint32_t served)
{
    pthread_mutex_lock(&courier->lock);
    while (!courier->stopping && courier->expected == served) {
        pthread_cond_wait(&courier->wake, &courier->lock);
    }
    bool stopping = courier->stopping;
    pthread_mutex_unlock(&courier->lock);
    return !stopping;
}

void *courier_main(void *context)
{
    auto *courier = static_cast<Courier *>(context);
    pthread_setname_np(pthread_self(), "nybble-courier");
    for (uint32_t served = 0; await_step(courier, served);) {
        uint32_t asked = __atomic_load_n(&courier->mailbox->asked, __ATOMIC_ACQUIRE);
        if (asked == served) {
            sched_yield();
        } else {
            answer(courier, asked);
            served = asked;
        }
    }
    return nullptr;
}

void enlist(CudaDevice *gpu, const LookupOp *op)
{
    Courier *&courier = gpu->plan.courier;
    if (!courier) {
        courier = static_cast<Courier *>(memory_new(1, sizeof *courier));
        pthread_mutex_init(&courier->lock, nullptr);
        pthread_cond_init(&courier->wake, nullptr);
    }
    assert(courier->op_count < MAX_LOOKUPS && row_bytes(*op) % sizeof(uint4) == 0);
    courier->stages |= 1U << gpu->pass.stage;
    courier->op_stages[courier->op_count] = gpu->pass.stage;
    courier->ops[courier->op_count++] = *op;
}

} // namespace

bool courier_start(CudaDevice *gpu, Error *error)
{
    Courier *courier = gpu->plan.courier;
    if (!courier) {
        return true;
    }
    size_t rows = gpu->plan.limits.rows;
    bool pinned = cuda_pin(&courier->mailbox, sizeof(Mailbox), error) &&
                  cuda_pin(&courier->tokens, rows * sizeof *courier->tokens, error);
    for (int i = 0; pinned && i < courier->op_count; i++) {
        int stage = courier->op_stages[i];
        size_t most = stage < STAGE_BLOCK ? rows : stage_most_rows(gpu->plan, stage);
        pinned = cuda_pin(&courier->answers[i], most * row_bytes(courier->ops[i]), error);
    }
    if (!pinned) {
        return false;
    }
    int cores = thread_pool_usable_cores();
    courier->helpers = thread_pool_create(MIN(MOST_HELPERS, cores), error);
    if (!courier->helpers) {
        return false;
    }
    courier->started = pthread_create(&courier->thread, nullptr, courier_main, courier) == 0;
    return courier->started ||
           error_set(error, ERROR_SYSTEM, "cannot start a thread for the tables in host memory");
}

void courier_expect(Courier *courier, uint32_t serial, unsigned stages)
{
    if (courier && (stages & courier->stages) != 0) {
        int last_stage = 31 - __builtin_clz(stages & courier->stages);
        pthread_mutex_lock(&courier->lock);
        courier->expected = ticket_for(serial, last_stage);
        pthread_cond_signal(&courier->wake);
        pthread_mutex_unlock(&courier->lock);
    }
}

void courier_ask(CudaDevice *gpu, PagedLog tokens)
{
    Courier *courier = gpu->plan.courier;
    if (courier && ((courier->stages >> gpu->pass.stage) & 1)) {
        int threads = MIN(1024, ROUND_UP(gpu->pass.all.capacity, WARP));
        launch(gpu, ask_kernel, {1, threads, 0}, gpu->pass.step, tokens, gpu->pass.serial,
               gpu->pass.stage, courier->mailbox, reinterpret_cast<int4 *>(courier->tokens));
    }
}

void courier_stop(Courier *courier)
{
    if (!courier) {
        return;
    }
    if (courier->started) {
        pthread_mutex_lock(&courier->lock);
        courier->stopping = true;
        pthread_cond_signal(&courier->wake);
        pthread_mutex_unlock(&courier->lock);
        pthread_join(courier->thread, nullptr);
    }
    thread_pool_destroy(courier->helpers);
    for (void *answer : courier->answers) {
        cudaFreeHost(answer);
    }
    cudaFreeHost(courier->tokens);
    cudaFreeHost(courier->mailbox);
    pthread_cond_destroy(&courier->wake);
    pthread_mutex_destroy(&courier->lock);
    free(courier);
}

void cuda_lookup(Device *device, const LookupOp *op)
{
    CudaDevice *gpu = cuda_device(device);
    Pass &pass = gpu->pass;
    int index = pass.lookups_done++;
    if (gpu->measuring) {
        enlist(gpu, op);
    } else if (pass.all.capacity > 0) {
        Courier *courier = gpu->plan.courier;
        size_t blocks = DIVIDE_UP(pass.all.capacity * row_bytes(*op), THREADS * sizeof(uint4));
        launch(gpu, fetch_kernel, {dim3(MIN(blocks, MOST_FETCHING_BLOCKS)), THREADS, 0}, pass.step,
               pass.serial, pass.stage, &courier->mailbox->answered[index],
               static_cast<const uint4 *>(courier->answers[index]), op->output);
    }
}
