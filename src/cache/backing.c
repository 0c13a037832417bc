#include "cache/backing.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/memory.h"

size_t backing_block_bytes(size_t page_bytes)
{
    size_t host_page = (size_t)sysconf(_SC_PAGESIZE);
    return ROUND_UP(page_bytes, host_page);
}

Backing *backing_open(const BackingOptions *options, Error *error)
{
    size_t stride = backing_block_bytes(options->page_bytes);
    size_t bytes = options->ram_pages * stride;
    void *ram = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (ram == MAP_FAILED) {
        error_errno(error, "cannot map %zu bytes for --cache-ram", bytes);
        return NULL;
    }
    (void)madvise(ram, bytes, MADV_HUGEPAGE);
    Backing *backing = memory_new(1, sizeof *backing);
    *backing = (Backing){
        .ram = ram,
        .ram_bytes = bytes,
        .ram_stride = stride,
        .pinner = pinner_new(&(PinnerOptions){options->device, ram, bytes, stride, options->log}),
        .disk = options->disk,
    };
    for (int kind = 0; kind < ERRAND_KINDS; kind++) {
        pthread_mutex_init(&backing->turns[kind], NULL);
    }
    return backing;
}

void backing_close(Backing *backing, bool has_stuck_thread)
{
    if (!backing) {
        return;
    }
    pinner_free(backing->pinner);
    if (has_stuck_thread) {
        return;
    }
    munmap(backing->ram, backing->ram_bytes);
    for (int kind = 0; kind < ERRAND_KINDS; kind++) {
        pthread_mutex_destroy(&backing->turns[kind]);
    }
    free(backing);
}
