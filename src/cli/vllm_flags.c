/* The flags of `vllm serve` that set nothing here. One gets a notice if the answers and the
 * server's guards are what its user expects all the same, and is refused if they are not. A value
 * that is `met` passes in silence. When a feature is built, its rows move to flags.c. */
#include "cli/flags.h"

#define NOTICE(name, text) static const Excuse name = {.reason = (text)}
#define REFUSAL(name, text) static const Excuse name = {.refuses = true, .reason = (text)}

/* Not built yet. */
REFUSAL(OTHER_SPLIT, "nybble does not split a model in that way; leave the flag out, and see "
                     "--tensor-parallel-size and --data-parallel-size");
NOTICE(WIDE_CACHE, "the cache has no such format, so it has 16 bits and holds fewer tokens");
NOTICE(STORED_SCALES, "an FP8 cache has the checkpoint's scales, or 1");
NOTICE(NO_VIDEO, "no model takes video, and a request with one gets a 400");
REFUSAL(NO_OFFLOAD, "weights cannot overflow into host memory; leave the flag out, and try "
                    "--quantization nvfp4 or --embeddings-on-host");

/* Done in another way. */
REFUSAL(ONE_FRONT, "all engines run in this one process; leave the flag out, and give their number "
                   "as --data-parallel-size");
REFUSAL(OWN_LAUNCH, "for several hosts, start nybble serve with mpirun, and leave the flag out");
NOTICE(OWN_RANKS, "ranks are threads, or processes that mpirun starts, behind one HTTP front");
NOTICE(OWN_SPLIT, "each rank has a part of every expert, and of every page of a spread cache");
NOTICE(OWN_KERNELS, "nybble has its own kernels, and compiles and tunes nothing at start");
NOTICE(OWN_IMAGES, "images are read and encoded in one way, and one that a checkpoint covers is "
                   "not encoded again");
NOTICE(NO_LOCAL_MEDIA, "a request cannot name a file on the server; send it as a data URL");
NOTICE(OWN_LOADER, "nybble has one loader, for safetensors");
NOTICE(NO_PYTHON, "no code of a checkpoint is ever run");
NOTICE(OWN_TOKENIZER, "prompts are made with the model's tokenizer.json and chat template, or "
                      "with a built-in template if a DeepSeek-V4 checkpoint has none");
NOTICE(OWN_PAGES, "pages hold 64 tokens, and recurrent state is saved where prompts branch");
NOTICE(OWN_STATE, "recurrent state is kept in FP32");
NOTICE(OWN_TIERS, "RAM and disk tiers are built in: see --cache-ram and --cache-dir");
NOTICE(OWN_SCHEDULER, "nybble has one scheduler; --prefill-compute-share and "
                      "--max-parallel-prefills tune it");
NOTICE(FIXED_SHARE, "the share is a fixed number, 0.4 unless another is given");
NOTICE(ALWAYS_SENT, "tool calls and reasoning are always parsed, and usage always counts cached "
                    "tokens");
NOTICE(OWN_LOG, "the log has one line a request, and never holds a prompt");
NOTICE(OWN_SEEDS, "a request's own seed makes its answer repeatable");
NOTICE(OWN_GRAMMARS, "structured output has one back end and no settings; name a form of reasoning "
                     "with --reasoning-parser");
NOTICE(FIXED_LOGPROBS, "a request may ask for up to 20 alternatives, and gets a 400 beyond that");
NOTICE(EVERY_TOKEN, "a stream sends its tokens as they come");
NOTICE(NO_PREFIX, "paths have no prefix, so a proxy in front must strip its own");
NOTICE(NO_API_PAGES, "there are no pages that describe the API");

/* Left to other programs, or not wanted. */
REFUSAL(NO_TLS, "nybble speaks plain HTTP over TCP; leave the flag out, and put a reverse proxy "
                "in front");
REFUSAL(NO_PLUGINS, "nybble runs no Python; leave the flag out if you can do without the plug-in");
REFUSAL(NO_LORA, "there are no LoRA adapters; merge the adapter into the checkpoint");
REFUSAL(ONLY_GENERATES, "nybble only generates text; keep vLLM for pooling models");
REFUSAL(RAW_LOGPROBS, "log-probabilities are always the model's own; leave the flag out");
REFUSAL(SAME_FOLDER, "the tokenizer and the config come from the model's folder; put them there");
REFUSAL(HUB_FOLDER, "set HF_HUB_CACHE to that folder instead");
REFUSAL(OLD_ROPE, "write --hf-overrides.rope_scaling in its place, with the same value");
REFUSAL(HUB_TOKEN, "set HF_TOKEN instead, which also keeps it out of ps");

// clang-format off
const Flag VLLM_FLAGS[] = {
    {"--pipeline-parallel-size", "N", .alias = "-pp", .met = "1", .excuse = &OTHER_SPLIT},
    {"--prefill-context-parallel-size", "N", .alias = "-pcp", .met = "1", .excuse = &OTHER_SPLIT},
    {"--nnodes", "N", .alias = "-n", .met = "1", .excuse = &OWN_LAUNCH},
    {"--data-parallel-size-local", "N", .met = "1", .excuse = &ONE_FRONT},
    {"--data-parallel-rank", "N", .met = "0", .excuse = &ONE_FRONT},
    {"--headless", .met = "false", .excuse = &OWN_LAUNCH},

    {"--enable-expert-parallel", .alias = "-ep", .met = "false", .excuse = &OWN_SPLIT},
    {"--distributed-executor-backend", "NAME", .excuse = &OWN_RANKS},
    {"--cp-kv-cache-interleave-size", "N", .excuse = &OWN_SPLIT},
    {"--dcp-kv-cache-interleave-size", "N", .excuse = &OWN_SPLIT},
    {"--dcp-comm-backend", "NAME", .excuse = &OWN_SPLIT},
    {"--all2all-backend", "NAME", .excuse = &OWN_SPLIT},
    {"--data-parallel-address", "HOST", .excuse = &OWN_RANKS},
    {"--data-parallel-rpc-port", "N", .excuse = &OWN_RANKS},
    {"--node-rank", "N", .excuse = &OWN_RANKS},
    {"--master-addr", "HOST", .excuse = &OWN_RANKS},
    {"--master-port", "N", .excuse = &OWN_RANKS},
    {"--api-server-count", "N", .alias = "-asc", .met = "1", .excuse = &OWN_RANKS},

    {"--calculate-kv-scales", .met = "false", .excuse = &STORED_SCALES},

    {"--mm-encoder-tp-mode", "MODE", .excuse = &OWN_IMAGES},
    {"--mm-encoder-attn-backend", "NAME", .excuse = &OWN_IMAGES},
    {"--mm-processor-cache-gb", "GIB", .met = "0|0.0", .excuse = &OWN_IMAGES},
    {"--mm-processor-cache-type", "TYPE", .excuse = &OWN_IMAGES},
    {"--media-io-kwargs", "JSON", .excuse = &OWN_IMAGES},
    {"--allowed-local-media-path", "DIR", .excuse = &NO_LOCAL_MEDIA},
    {"--skip-mm-profiling", .excuse = &OWN_IMAGES},
    {"--disable-mm-preprocessor-cache", .met = "true", .is_never_shortened = true,
     .excuse = &OWN_IMAGES},
    {"--mm-shm-cache-max-object-size-mb", "MIB", .excuse = &OWN_IMAGES},
    {"--interleave-mm-strings", .met = "true", .excuse = &OWN_IMAGES},
    {"--disable-chunked-mm-input", .excuse = &OWN_IMAGES},
    {"--video-pruning-rate", "X", .excuse = &NO_VIDEO},

    {"--cpu-offload-gb", "GIB", .met = "0|0.0", .excuse = &NO_OFFLOAD},

    {"--attention-backend", "NAME", .excuse = &OWN_KERNELS},
    {"--attention-config", "JSON", .alias = "-ac", .excuse = &OWN_KERNELS},
    {"--moe-backend", "NAME", .excuse = &OWN_KERNELS},
    {"--linear-backend", "NAME", .excuse = &OWN_KERNELS},
    {"--gdn-decode-kernel", "NAME", .excuse = &OWN_KERNELS},
    {"--gdn-prefill-backend", "NAME", .excuse = &OWN_KERNELS},
    {"--kda-prefill-backend", "NAME", .excuse = &OWN_KERNELS},
    {"--mamba-backend", "NAME", .excuse = &OWN_KERNELS},
    {"--guided-decoding-backend", "NAME", .met = "auto", .excuse = &OWN_KERNELS},
    {"--disable-cascade-attn", .excuse = &OWN_KERNELS},
    {"--kernel-config", "JSON", .excuse = &OWN_KERNELS},
    {"--additional-config", "JSON", .excuse = &OWN_KERNELS},
    {"--engram-config", "JSON", .excuse = &OWN_KERNELS},
    {"--compilation-config", "JSON", .alias = "-cc", .excuse = &OWN_KERNELS},
    {"--optimization-level", "N", .alias = "-O", .excuse = &OWN_KERNELS},
    {"--performance-mode", "MODE", .excuse = &OWN_KERNELS},
    {"--max-cudagraph-capture-size", "N", .excuse = &OWN_KERNELS},
    {"--cudagraph-capture-sizes", "N...", .excuse = &OWN_KERNELS},
    {"--enforce-eager", .met = "false", .excuse = &OWN_KERNELS},
    {"--enable-flashinfer-autotune", .met = "false", .excuse = &OWN_KERNELS},
    {"--jit-monitor-mode", "MODE", .excuse = &OWN_KERNELS},

    {"--safetensors-load-strategy", "NAME", .excuse = &OWN_LOADER},
    {"--model-loader-extra-config", "JSON", .is_secret = true, .excuse = &OWN_LOADER},

    {"--trust-remote-code", .met = "false", .excuse = &NO_PYTHON},
    {"--code-revision", "NAME", .excuse = &NO_PYTHON},

    {"--tokenizer-mode", "MODE", .met = "auto|hf", .excuse = &OWN_TOKENIZER},
    {"--chat-template-content-format", "FORMAT", .met = "auto|string", .excuse = &OWN_TOKENIZER},

    {"--block-size", "N", .met = "64", .excuse = &OWN_PAGES},
    {"--swa-block-size", "N", .excuse = &OWN_PAGES},
    {"--mamba-block-size", "N", .excuse = &OWN_PAGES},
    {"--mamba-cache-mode", "MODE", .excuse = &OWN_PAGES},
    {"--disable-hybrid-kv-cache-manager", .met = "false", .excuse = &OWN_PAGES},
    {"--prefix-match-unit", "N", .excuse = &OWN_PAGES},
    {"--prefix-cache-retention-interval", "N", .excuse = &OWN_PAGES},
    {"--recurrent-checkpoint-policy", "NAME", .met = "auto|request_boundaries",
     .excuse = &OWN_PAGES},

    {"--mamba-cache-dtype", "TYPE", .met = "auto|float32", .excuse = &OWN_STATE},
    {"--mamba-ssm-cache-dtype", "TYPE", .met = "auto|float32", .excuse = &OWN_STATE},

    {"--kv-transfer-config", "JSON", .is_secret = true, .excuse = &OWN_TIERS},
    {"--kv-offloading-backend", "NAME", .met = "native", .excuse = &OWN_TIERS},
    {"--enable-cumem-allocator", .met = "false", .excuse = &OWN_TIERS},
    {"--swap-space", "GIB", .met = "0", .excuse = &OWN_TIERS},

    {"--enable-chunked-prefill", .met = "true", .excuse = &OWN_SCHEDULER},
    {"--async-scheduling", .met = "true", .excuse = &OWN_SCHEDULER},
    {"--scheduler-reserve-full-isl", .met = "true", .excuse = &OWN_SCHEDULER},
    {"--scheduling-policy", "NAME", .met = "priority", .excuse = &OWN_SCHEDULER},
    {"--prefill-schedule-interval", "N", .met = "1", .excuse = &OWN_SCHEDULER},
    {"--prefill-policy", "NAME", .excuse = &OWN_SCHEDULER},
    {"--decode-refill-target", "N", .excuse = &OWN_SCHEDULER},
    {"--max-num-scheduled-tokens", "N", .excuse = &OWN_SCHEDULER},
    {"--max-num-partial-prefills", "N", .is_never_shortened = true, .excuse = &OWN_SCHEDULER},
    {"--max-long-partial-prefills", "N", .is_never_shortened = true, .excuse = &OWN_SCHEDULER},
    {"--long-prefill-token-threshold", "N", .excuse = &OWN_SCHEDULER},

    {"--prefill-compute-half-life", "SECONDS", .excuse = &FIXED_SHARE},

    {"--enable-auto-tool-choice", .met = "true", .excuse = &ALWAYS_SENT},
    {"--enable-reasoning", .met = "true", .excuse = &ALWAYS_SENT},
    {"--enable-prompt-tokens-details", .met = "true", .excuse = &ALWAYS_SENT},

    {"--enable-log-requests", .met = "false", .excuse = &OWN_LOG},
    {"--disable-log-requests", .met = "true", .excuse = &OWN_LOG},
    {"--disable-log-stats", .excuse = &OWN_LOG},
    {"--disable-uvicorn-access-log", .excuse = &OWN_LOG},
    {"--uvicorn-log-level", "LEVEL", .excuse = &OWN_LOG},
    {"--max-log-len", "N", .excuse = &OWN_LOG},

    {"--seed", "N", .excuse = &OWN_SEEDS},

    {"--structured-outputs-config", "JSON", .excuse = &OWN_GRAMMARS},
    {"--max-logprobs", "N", .met = "20", .is_never_shortened = true, .excuse = &FIXED_LOGPROBS},
    {"--stream-interval", "N", .met = "1", .excuse = &EVERY_TOKEN},
    {"--root-path", "PATH", .excuse = &NO_PREFIX},
    {"--disable-fastapi-docs", .met = "true", .excuse = &NO_API_PAGES},

    {"--ssl-keyfile", "FILE", .excuse = &NO_TLS},
    {"--ssl-certfile", "FILE", .excuse = &NO_TLS},
    {"--ssl-ca-certs", "FILE", .excuse = &NO_TLS},
    {"--uds", "FILE", .excuse = &NO_TLS},

    {"--middleware", "NAME", .excuse = &NO_PLUGINS},
    {"--logits-processors", "NAME...", .excuse = &NO_PLUGINS},
    {"--tool-parser-plugin", "FILE", .excuse = &NO_PLUGINS},
    {"--reasoning-parser-plugin", "FILE", .excuse = &NO_PLUGINS},

    {"--enable-lora", .met = "false", .excuse = &NO_LORA},
    {"--lora-modules", "NAME=DIR...", .excuse = &NO_LORA},

    {"--runner", "NAME", .met = "auto|generate", .excuse = &ONLY_GENERATES},
    {"--task", "NAME", .met = "auto|generate", .excuse = &ONLY_GENERATES},

    {"--logprobs-mode", "MODE", .met = "raw_logprobs", .excuse = &RAW_LOGPROBS},

    {"--tokenizer", "MODEL", .excuse = &SAME_FOLDER},
    {"--hf-config-path", "MODEL", .excuse = &SAME_FOLDER},
    {"--config-format", "FORMAT", .met = "auto|hf", .excuse = &SAME_FOLDER},
    {"--rope-scaling", "JSON", .excuse = &OLD_ROPE},

    {"--download-dir", "DIR", .excuse = &HUB_FOLDER},
    {"--hf-token", "TOKEN", .is_secret = true, .excuse = &HUB_TOKEN},
    {0},
};

const VllmValues VLLM_VALUES[] = {
    /* A checkpoint's tensors say which of these it is. */
    {"--quantization", "modelopt_mixed|modelopt_mxfp8|compressed-tensors|nvfp4_csf|mxfp4_csf|None",
     NULL},
    {"--load-format", "nvfp4_csf|mxfp4_csf", NULL},

    {"--load-format", "fastsafetensors|instanttensor|runai_streamer", &OWN_LOADER},
    {"--kv-cache-dtype", "fp8_e5m2|fp8_ds_mla|nvfp4|nvfp4_ds_mla", &WIDE_CACHE},
    {"--prefill-compute-share", "auto", &FIXED_SHARE},
    {0},
};
// clang-format on
