#include "engine/settings.h"

#include <string.h>

#include "engine/scheduler.h"

enum {
    GPU_MAX_NUM_SEQS = 256,
    GPU_MAX_NUM_BATCHED_TOKENS = 8192,
    /* Streams and cancelling wait for the step to end, and a CPU's steps are slow. */
    CPU_MAX_NUM_SEQS = 64,
    CPU_MAX_NUM_BATCHED_TOKENS = 256,
    /* CUDA's own, taken before we can look: it cannot be told from what other programs hold. */
    GPU_CONTEXT_BYTES = 512 * 1024 * 1024,
    /* For the code of kernels that are first used later, and the rounding of the pool. */
    GPU_SPARE_BYTES = 64 * 1024 * 1024,
    /* Pages for checkpoints alone. Each costs the host about 200 bytes of bookkeeping. */
    MAX_EXTRA_PAGES = 1024 * 1024,
};

#define GPU_MEMORY_UTILIZATION 0.9
#define CPU_POOL_SHARE 0.5 /* of the RAM that is available; other programs live there too */
#define SLOTS_SHARE 0.2    /* of what the pool would get without them */
/* What checkpoints may add to the RAM that requests take: a share of the pool, up to a limit. */
#define CPU_IDLE_SHARE 0.25
#define CPU_MAX_IDLE_BYTES ((size_t)8 << 30)

typedef struct {
    const char *name;
    int value;
} Choice;

/* One option that takes a name. The first choice is the default. */
typedef struct {
    const char *field;
    const char *flag;
    const char *names; /* for people */
    Choice choices[8];
} Menu;

static const Menu DEVICES = {
    "device",
    "--device",
    "auto, cpu or cuda",
    {{"auto", DEVICE_AUTO},
     {"cpu", DEVICE_CPU},
     {"cuda", DEVICE_CUDA},
     {"reference", DEVICE_REFERENCE}},
};

/* The value says whether it means FP32. Any other name leaves the choice to the device. */
static const Menu DTYPES = {
    "dtype",
    "--dtype",
    "auto, bfloat16, float16 or float32",
    {{"auto", false},
     {"bfloat16", false},
     {"float16", false},
     {"half", false},
     {"float32", true},
     {"float", true}},
};

/* The value says whether it means FP8. Any other name leaves the choice to the device. */
static const Menu CACHE_DTYPES = {
    "kv_cache_dtype",
    "--kv-cache-dtype",
    "auto or fp8",
    {{"auto", false}, {"bfloat16", false}, {"float16", false}, {"fp8", true}, {"fp8_e4m3", true}},
};

static const Menu PREFILL_WIDTHS = {
    "prefill_activations",
    "--prefill-activations",
    "16, 8 or 4",
    {{"16", 0}, {"8", 8}, {"4", 4}},
};

/* The value says whether the weights are made up. */
static const Menu LOAD_FORMATS = {
    "load_format",
    "--load-format",
    "auto, safetensors or dummy",
    {{"auto", false}, {"safetensors", false}, {"dummy", true}},
};

/* The value says whether a write waits for an eviction. */
static const Menu CACHE_WRITES = {
    "cache_writes",
    "--cache-writes",
    "always or on-evict",
    {{"always", false}, {"on-evict", true}},
};

static bool choose(const Menu *menu, const char *name, int *value, Error *error)
{
    for (const Choice *choice = menu->choices; choice->name; choice++) {
        if (!name || strcmp(name, choice->name) == 0) {
            *value = choice->value;
            return true;
        }
    }
    return error_field(error, menu->field, "%s must be %s, not '%s'", menu->flag, menu->names,
                       name);
}

bool runtime_device_options(const RuntimeOptions *options, DeviceOptions *device, Error *error)
{
    int kind = 0;
    int float32 = 0;
    if (!choose(&DEVICES, options->device, &kind, error) ||
        !choose(&DTYPES, options->dtype, &float32, error)) {
        return false;
    }
    if (options->threads < 0) {
        return error_field(error, "threads", "--threads must be positive, not %d",
                           options->threads);
    }
    *device = (DeviceOptions){
        .kind = kind,
        .threads = options->threads,
        .float32 = float32,
        .portable = options->portable_kernels,
        .ranks = options->tensor_parallel_size,
        .launch = options->launch,
        .timeout = options->distributed_timeout_seconds,
        .shares_card = options->share_gpu,
        .avoids_peer_memory = options->disable_custom_all_reduce,
        .rank_alone = options->rank_alone,
        .log = options->log,
    };
    device_set_environment(device);
    return true;
}

static bool check_numbers(const RuntimeOptions *options, Error *error)
{
    const struct {
        const char *field;
        const char *flag;
        double value;
        double low;
        double high;
    } ranges[] = {
        {"max_model_len", "--max-model-len", options->max_model_len, 1, RUNTIME_MAX_MODEL_LEN},
        {"data_parallel_size", "--data-parallel-size", options->data_parallel_size, 1,
         ENGINE_MAX_REPLICAS},
        {"tensor_parallel_size", "--tensor-parallel-size", options->tensor_parallel_size, 1,
         MAX_RANKS},
        {"max_num_seqs", "--max-num-seqs", options->max_num_seqs, 1, RUNTIME_MAX_SEQUENCES},
        {"max_num_batched_tokens", "--max-num-batched-tokens", options->max_num_batched_tokens,
         SCHEDULER_MIN_BATCHED_TOKENS, RUNTIME_MAX_BATCHED_TOKENS},
        {"gpu_memory_utilization", "--gpu-memory-utilization", options->gpu_memory_utilization, 0,
         1},
        {"prefill_compute_share", "--prefill-compute-share", options->prefill_compute_share, 0, 1},
        {"max_num_prefill_tokens_per_step", "--max-num-prefill-tokens-per-step",
         options->max_num_prefill_tokens_per_step, PAGE_TOKENS, RUNTIME_MAX_BATCHED_TOKENS},
        {"max_parallel_prefills", "--max-parallel-prefills", options->max_parallel_prefills, 1,
         RUNTIME_MAX_SEQUENCES},
    };
    for (size_t i = 0; i < COUNT_OF(ranges); i++) {
        double value = ranges[i].value;
        if (value != 0 && !(value >= ranges[i].low && value <= ranges[i].high)) {
            return error_field(error, ranges[i].field, "%s must be from %.0f to %.0f, not %.10g",
                               ranges[i].flag, ranges[i].low, ranges[i].high, value);
        }
    }
    return true;
}

static bool check_spread(const RuntimeOptions *options, Error *error)
{
    int ranks = MAX(options->tensor_parallel_size, 1);
    int spread = options->decode_context_parallel_size;
    return spread == 0 || (spread > 0 && ranks % spread == 0) ||
           error_field(error, "decode_context_parallel_size",
                       "--decode-context-parallel-size %d adds no ranks, and must divide "
                       "--tensor-parallel-size, which is %d",
                       spread, ranks);
}

/* Its own bytes make a harmless term of a sum, but no choice of rows. */
static bool check_rank_alone(const RuntimeOptions *options, Error *error)
{
    return !options->rank_alone ||
           (options->tensor_parallel_size > 1 && options->decode_context_parallel_size <= 1 &&
            !options->cache_dir) ||
           error_field(error, "rank_alone",
                       "--rank-alone needs a --tensor-parallel-size above 1, and goes with neither "
                       "--decode-context-parallel-size nor --cache-dir");
}

bool settings_read(const RuntimeOptions *options, Settings *settings, Error *error)
{
    if (!options->model || !*options->model) {
        return error_field(error, "model", "name a model: a folder, or a Hugging Face id");
    }
    *settings = (Settings){
        .load.module_formats = options->module_formats,
        .load.module_format_count = options->module_format_count,
        .load.cache_spread = options->decode_context_parallel_size,
        .load.threads = options->threads,
        .load.embeddings_on_host = options->embeddings_on_host,
        .load.with_tower = !options->language_model_only,
        .load.log = options->log,
        .fairness.prefill_share = options->prefill_compute_share,
        .fairness.max_prefill_rows = options->max_num_prefill_tokens_per_step,
        .fairness.lanes = options->max_parallel_prefills,
    };
    int dummy = 0;
    int on_evict = 0;
    int fp8_cache = 0;
    if (!check_numbers(options, error) || !check_spread(options, error) ||
        !check_rank_alone(options, error) || !settings_check_tiers(options, error) ||
        !settings_read_drafts(options, &settings->drafts, error) ||
        !choose(&CACHE_WRITES, options->cache_writes, &on_evict, error) ||
        !runtime_device_options(options, &settings->device, error) ||
        !choose(&CACHE_DTYPES, options->kv_cache_dtype, &fp8_cache, error) ||
        !choose(&PREFILL_WIDTHS, options->prefill_activations, &settings->load.prefill_bits,
                error) ||
        !choose(&LOAD_FORMATS, options->load_format, &dummy, error)) {
        return false;
    }
    settings->load.dummy = dummy;
    settings->load.fp8_cache = fp8_cache;
    settings->writes_on_evict = on_evict;
    return !options->quantization ||
           quantization_parse(options->quantization, &settings->load.quantization, error);
}

bool settings_model_len(const RuntimeOptions *options, const ModelInfo *model, int *max_model_len,
                        Error *error)
{
    if (options->max_model_len > model->max_positions) {
        return error_field(error, "max_model_len",
                           "--max-model-len %d is more than the %d positions that the model's "
                           "config.json allows; lower it, or scale the RoPE there or with "
                           "--hf-overrides",
                           options->max_model_len, model->max_positions);
    }
    *max_model_len = options->max_model_len ? options->max_model_len
                                            : MIN(model->max_positions, RUNTIME_MAX_MODEL_LEN);
    return true;
}

static size_t less(size_t bytes, size_t taken)
{
    return bytes > taken ? bytes - taken : 0;
}

/* The flags and the constants are for one device, and a group's memory is in equal parts. */
static PoolFacts facts_of_one_rank(const RuntimeOptions *options, PoolFacts facts)
{
    size_t *sizes[] = {&facts.before.total,  &facts.before.available, &facts.now.total,
                       &facts.now.available, &facts.page_bytes,       &facts.slot_bytes};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        *sizes[i] /= MAX(options->tensor_parallel_size, 1);
    }
    return facts;
}

static size_t free_bytes(const PoolFacts *facts)
{
    return less(facts->now.available, facts->device == DEVICE_CUDA ? GPU_SPARE_BYTES : 0);
}

/* On a GPU the share covers all that this runtime holds, and nothing that other programs do. */
static size_t default_pool_bytes(const RuntimeOptions *options, const PoolFacts *facts)
{
    if (facts->device != DEVICE_CUDA) {
        return (size_t)((double)free_bytes(facts) * CPU_POOL_SHARE);
    }
    double share = options->gpu_memory_utilization;
    size_t budget = (size_t)((double)facts->now.total * (share ? share : GPU_MEMORY_UTILIZATION));
    size_t held = less(facts->before.available, facts->now.available);
    return MIN(less(budget, held + GPU_CONTEXT_BYTES), free_bytes(facts));
}

int settings_max_num_seqs(const RuntimeOptions *options, const PoolFacts *facts)
{
    if (options->max_num_seqs) {
        return options->max_num_seqs;
    }
    PoolFacts of_one_rank = facts_of_one_rank(options, *facts);
    facts = &of_one_rank;
    size_t usual = facts->device == DEVICE_CUDA ? GPU_MAX_NUM_SEQS : CPU_MAX_NUM_SEQS;
    if (facts->slot_bytes == 0) {
        return (int)usual;
    }
    size_t bytes = (size_t)((double)default_pool_bytes(options, facts) * SLOTS_SHARE);
    bytes = MIN(bytes, less(free_bytes(facts), options->kv_cache_memory_bytes) / 2);
    return (int)MAX(MIN(bytes / facts->slot_bytes, usual), 1);
}

int settings_max_num_batched_tokens(const RuntimeOptions *options, const PoolFacts *facts)
{
    if (options->max_num_batched_tokens) {
        return options->max_num_batched_tokens;
    }
    /* Enough that a prompt moves on while every other sequence decodes. */
    int needed = facts->max_num_seqs + PAGE_TOKENS;
    return MAX(needed, facts->device == DEVICE_CUDA ? GPU_MAX_NUM_BATCHED_TOKENS
                                                    : CPU_MAX_NUM_BATCHED_TOKENS);
}

/* How many of the pool's pages checkpoints may fill, beyond those that requests need. */
static size_t extra_pages(const RuntimeOptions *options, const PoolFacts *facts, size_t pool_bytes)
{
    if (options->no_prefix_caching) {
        return 0;
    }
    size_t bytes = pool_bytes;
    if (facts->device != DEVICE_CUDA && !options->kv_cache_memory_bytes) {
        bytes = MIN((size_t)((double)bytes * CPU_IDLE_SHARE),
                    CPU_MAX_IDLE_BYTES / MAX(options->tensor_parallel_size, 1));
    }
    return MAX(MIN(bytes / facts->page_bytes, MAX_EXTRA_PAGES), 1);
}

static const char *way_to_more_pages(const RuntimeOptions *options, const PoolFacts *facts)
{
    if (options->kv_cache_memory_bytes || facts->device != DEVICE_CUDA) {
        return "raise --kv-cache-memory-bytes";
    }
    return "raise --gpu-memory-utilization, or lower --max-num-batched-tokens or --max-num-seqs";
}

bool settings_pool_size(const RuntimeOptions *options, const PoolFacts *facts, PoolSize *size,
                        Error *error)
{
    PoolFacts of_one_rank = facts_of_one_rank(options, *facts);
    facts = &of_one_rank;
    size_t given = options->kv_cache_memory_bytes;
    size_t bytes = given ? given : default_pool_bytes(options, facts);
    size_t sequence_pages = DIVIDE_UP(facts->max_model_len, PAGE_TOKENS);
    size_t extra = extra_pages(options, facts, bytes);
    size_t pages = MIN(bytes / facts->page_bytes, facts->max_num_seqs * sequence_pages + extra);
    const char *advice = way_to_more_pages(options, facts);
    if (pages * facts->page_bytes > free_bytes(facts)) {
        return error_field(error, "kv_cache_memory_bytes",
                           "--kv-cache-memory-bytes asks for %.2f GiB, but only %.2f GiB are free "
                           "beside the model; lower it",
                           gibibytes(given), gibibytes(free_bytes(facts)));
    }
    if (pages == 0) {
        return error_field(error, given ? "kv_cache_memory_bytes" : "model",
                           "the cache gets %zu bytes, but one page of it needs %zu; %s", bytes,
                           facts->page_bytes, advice);
    }
    *size = (PoolSize){
        .page_count = (int)pages,
        .max_idle_pages = (int)extra,
        .max_model_len = facts->max_model_len,
    };
    if (pages >= sequence_pages) {
        return true;
    }
    size->max_model_len = size->page_count * PAGE_TOKENS;
    if (options->max_model_len) {
        return error_field(
            error, "max_model_len",
            "--max-model-len %d needs a cache of %zu bytes, but the cache holds only "
            "%d tokens; lower it to that, or %s",
            facts->max_model_len, sequence_pages * facts->page_bytes, size->max_model_len, advice);
    }
    log_line(&options->log, LOG_WARNING,
             "the context is cut from the model's %d tokens to the %d that the cache holds; for "
             "more, %s",
             facts->max_model_len, size->max_model_len, advice);
    return true;
}
