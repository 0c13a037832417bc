/* From a model's name to a running engine in one call: download, tokenizer, chat template, device,
 * weights, memory plan. The server, the chat, the benchmark and nybble.h all start here. */
#pragma once

#include "engine/engine.h"
#include "engine/sight.h"
#include "model/model.h"
#include "text/chat/chat.h"

enum {
    RUNTIME_MAX_SEQUENCES = 4096,
    RUNTIME_MAX_BATCHED_TOKENS = 1024 * 1024,
    RUNTIME_MAX_MODEL_LEN = 4 * 1024 * 1024,
};

#define RUNTIME_NO_CACHE_RAM SIZE_MAX

/* Named after the flags, as errors are. Zero or NULL asks for the default; only `model` is needed.
 * The strings are not used after runtime_open(). */
typedef struct {
    const char *model; /* a folder, or a hub id */
    const char *revision;
    const char *quantization;          /* what quantization_parse() takes */
    const char *load_format;           /* auto, safetensors or dummy */
    const char *dtype;                 /* auto, float32, bfloat16 or float16 (also float, half) */
    const char *kv_cache_dtype;        /* auto or fp8, or one of their other names */
    const char *prefill_activations;   /* 16, 8 or 4 */
    const char *device;                /* auto, cpu or cuda; tests may ask for reference */
    const char *chat_template;         /* a file, or the template's own text */
    const char *const *module_formats; /* each is PATTERN=FORMAT */
    size_t module_format_count;
    const char *hf_overrides;         /* a JSON object, over config.json */
    const char *generation_config;    /* auto, vllm or a folder */
    const char *generation_overrides; /* a JSON object */
    const char *speculative_config;   /* a JSON object */
    ChatSettings chat;
    int data_parallel_size; /* replicas of the engine */
    int threads;
    int tensor_parallel_size;
    int decode_context_parallel_size;
    double distributed_timeout_seconds;
    Launch launch;     /* see launched.h; any rank but the first gets no engine */
    int max_model_len; /* the default is the model's, or what the pool holds if that is less */
    int max_num_seqs;
    int max_num_batched_tokens;
    double gpu_memory_utilization;
    size_t kv_cache_memory_bytes; /* the pool's size, in place of the share above */
    double prefill_compute_share;
    int max_num_prefill_tokens_per_step;
    int max_parallel_prefills;
    int max_image_pixels;       /* a larger image is shrunk; the default is the image processor's */
    size_t cache_ram;           /* RUNTIME_NO_CACHE_RAM for none */
    const char *cache_ram_flag; /* that gave it, for errors; NULL for --cache-ram */
    const char *cache_dir;
    size_t cache_disk;
    const char *cache_writes; /* always or on-evict */
    bool no_prefix_caching;
    bool no_speculation;
    bool language_model_only;
    bool embeddings_on_host;
    bool portable_kernels;
    bool share_gpu;
    bool disable_custom_all_reduce;
    bool rank_alone;
    bool skip_text; /* token ids only: read no tokenizer and no template */
    Log log;
    EngineObserver observer;
} RuntimeOptions;

typedef struct ReplicaLog ReplicaLog;

/* Read-only for its users, and safe to share between threads. The model, the device and what is
 * sized by its memory are the first replica's. */
typedef struct Runtime {
    Engine *engine;
    Tokenizer *tokenizer;        /* NULL if the folder has none: token ids only */
    ChatTemplate *chat_template; /* NULL if the tokenizer is */
    AnswerMemory *answers;       /* NULL also with no_prefix_caching */
    Model *model;
    Device *device; /* see engine_wait_idle() before calling its methods */
    char *folder;
    char *drafter_folder; /* NULL unless a drafter is apart from the model */
    Speculation speculation;
    Sight sight;
    int max_model_len;
    int max_num_seqs;
    int max_num_batched_tokens;
    int page_count; /* each holds PAGE_TOKENS positions, or a part of a snapshot */
    int ram_page_count;
    bool caches_prefixes;
    Disk *disk; /* NULL without a cache_dir */
    void *pool;
    void *slots; /* NULL for a model with attention alone */
    int replica_count;
    struct Runtime *others; /* the replicas after the first: they have only what is their own */
    ReplicaLog *logs;
} Runtime;

static inline const Runtime *runtime_replica(const Runtime *runtime, int index)
{
    return index == 0 ? runtime : &runtime->others[index - 1];
}

Runtime *runtime_open(const RuntimeOptions *options, Error *error);

/* Goes through a start as far as the pool, and so makes every choice that runtime_open() would.
 * `runtime` comes from memory_new(), with a folder and a hollow device; close it even if this
 * fails. If only the pool is refused, this succeeds with no pages, and `misfit` says why. */
bool runtime_rehearse(const RuntimeOptions *options, Runtime *runtime, Error *misfit, Error *error);

/* Ends every request first, as engine_close() does. Takes NULL. */
void runtime_close(Runtime *runtime);

/* What the options say of the device, for a program that needs one and no model. */
bool runtime_device_options(const RuntimeOptions *options, DeviceOptions *device, Error *error);
