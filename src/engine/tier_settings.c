/* What the options come to for RAM and the disk (see settings.h). */
#include "cache/backing.h"
#include "engine/settings.h"

enum {
    MAX_RAM_PAGES = 1024 * 1024, /* each costs about 200 bytes of bookkeeping */
    /* Beside a CPU the pool is RAM already, and the tier is only the way to the disk, or to
     * another replica. */
    CPU_LONGEST_CHECKPOINTS = 4, /* for each replica */
};

/* Of the RAM that is available. */
#define GPU_RAM_SHARE 0.5
#define CPU_RAM_SHARE 0.25
#define GPU_MOST_RAM_BYTES ((size_t)64 << 30)

static const char *ram_flag(const RuntimeOptions *options)
{
    return options->cache_ram_flag ? options->cache_ram_flag : "--cache-ram";
}

bool settings_check_tiers(const RuntimeOptions *options, Error *error)
{
    if (!options->cache_dir && (options->cache_disk || options->cache_writes)) {
        return error_field(error, "cache_dir", "%s needs --cache-dir",
                           options->cache_disk ? "--cache-disk" : "--cache-writes");
    }
    if (options->cache_dir && options->cache_ram == RUNTIME_NO_CACHE_RAM) {
        return error_field(error, "cache_ram",
                           "checkpoints reach --cache-dir by way of RAM, so %s cannot be 0",
                           ram_flag(options));
    }
    bool wants_ram = options->cache_ram && options->cache_ram != RUNTIME_NO_CACHE_RAM;
    if (options->no_prefix_caching && (wants_ram || options->cache_dir)) {
        return error_field(error, "no_prefix_caching",
                           "%s has nothing to hold with --no-enable-prefix-caching",
                           wants_ram ? ram_flag(options) : "--cache-dir");
    }
    return true;
}

static size_t default_ram_bytes(const RuntimeOptions *options, const PoolFacts *facts,
                                size_t longest_bytes)
{
    double available = (double)facts->host.available;
    if (facts->device == DEVICE_CUDA) {
        return MIN((size_t)(available * GPU_RAM_SHARE), GPU_MOST_RAM_BYTES);
    }
    int replicas = settings_replicas(options);
    bool is_needed = options->cache_dir || replicas > 1;
    size_t wanted = is_needed ? longest_bytes * CPU_LONGEST_CHECKPOINTS * replicas : 0;
    return MIN(wanted, (size_t)(available * CPU_RAM_SHARE));
}

bool settings_ram_pages(const RuntimeOptions *options, const PoolFacts *facts, int *pages,
                        Error *error)
{
    *pages = 0;
    size_t given = options->cache_ram;
    if (options->no_prefix_caching || given == RUNTIME_NO_CACHE_RAM) {
        return true;
    }
    if (given > facts->host.total) {
        return error_field(error, "cache_ram",
                           "%s asks for %.2f GiB, but there are only %.2f GiB of RAM",
                           ram_flag(options), gibibytes(given), gibibytes(facts->host.total));
    }
    size_t block = backing_block_bytes(facts->page_bytes);
    size_t parts = DIVIDE_UP(facts->slot_bytes, facts->page_bytes);
    size_t longest = DIVIDE_UP(facts->max_model_len, PAGE_TOKENS) + parts;
    size_t bytes = given ? given : default_ram_bytes(options, facts, longest * block);
    size_t blocks = MIN(bytes / block, MAX_RAM_PAGES);
    if (blocks <= parts) {
        return (!given && !options->cache_dir) ||
               error_field(error, "cache_ram",
                           "the shortest checkpoint needs %zu bytes, but %s is %zu; raise it",
                           (parts + 1) * block, ram_flag(options), bytes);
    }
    if (blocks < longest) {
        log_line(&options->log, LOG_WARNING,
                 "conversations of more than %zu tokens will not outlive the pool; for longer "
                 "ones, raise %s",
                 (blocks - parts) * PAGE_TOKENS, ram_flag(options));
    }
    *pages = (int)blocks;
    return true;
}
