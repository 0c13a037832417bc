/* Usage: count_gpu_memory FOLDER CACHE_BYTES MAX_NUM_SEQS RANKS TEAM
 * Starts a real runtime with dummy weights, all ranks on one GPU, and prints the bytes that it then
 * holds from CUDA. The card's own figure would count other programs too.
 *
 * The linker sends the back end's calls here. Without CUDA there are none. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "engine/runtime.h"

enum {
    MOST_BLOCKS = 1 << 14,
};

static struct {
    const void *start;
    size_t bytes;
} blocks[MOST_BLOCKS];
static int block_count;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int note_block(int status, void *const *start, size_t bytes)
{
    if (status == 0) {
        pthread_mutex_lock(&lock);
        assert(block_count < MOST_BLOCKS);
        blocks[block_count].start = *start;
        blocks[block_count].bytes = bytes;
        block_count++;
        pthread_mutex_unlock(&lock);
    }
    return status;
}

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
__attribute__((weak)) int __real_cudaMalloc(void **start, size_t bytes);
__attribute__((weak)) int __real_cudaMallocAsync(void **start, size_t bytes, void *stream);
__attribute__((weak)) int __real_cudaFree(void *start);
int __wrap_cudaMalloc(void **start, size_t bytes);
int __wrap_cudaMallocAsync(void **start, size_t bytes, void *stream);
int __wrap_cudaFree(void *start);

int __wrap_cudaMalloc(void **start, size_t bytes)
{
    return note_block(__real_cudaMalloc(start, bytes), start, bytes);
}

int __wrap_cudaMallocAsync(void **start, size_t bytes, void *stream)
{
    return note_block(__real_cudaMallocAsync(start, bytes, stream), start, bytes);
}

int __wrap_cudaFree(void *start)
{
    pthread_mutex_lock(&lock);
    for (int index = 0; index < block_count; index++) {
        if (blocks[index].start == start) {
            blocks[index].bytes = 0;
        }
    }
    pthread_mutex_unlock(&lock);
    return __real_cudaFree(start);
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

int main(int count, char **arguments)
{
    assert(count == 6);
    int ranks = (int)strtol(arguments[4], NULL, 10);
    RuntimeOptions options = {
        .model = arguments[1],
        .load_format = "dummy",
        .device = "cuda",
        .kv_cache_memory_bytes = strtoull(arguments[2], NULL, 10),
        .max_num_seqs = (int)strtol(arguments[3], NULL, 10),
        .tensor_parallel_size = ranks,
        .decode_context_parallel_size = (int)strtol(arguments[5], NULL, 10),
        .share_gpu = ranks > 1,
        .cache_ram = RUNTIME_NO_CACHE_RAM,
    };
    Error error = {0};
    Runtime *runtime = runtime_open(&options, &error);
    if (!runtime) {
        fprintf(stderr, "error %s\n", error.message);
        return 1;
    }
    size_t held = 0;
    for (int index = 0; index < block_count; index++) {
        held += blocks[index].bytes;
    }
    printf("%zu\n", held);
    runtime_close(runtime);
    return 0;
}
