/* A language model: a table of layers, written once over the ops of any device.
 *
 * Its life, woven into the device's:
 *
 *     model_open()        reads the configs; model_info() is valid from here on
 *     model_load()        puts the weights on the device; model_sizes() is valid from here on
 *     model_reserve()     allocates activations for the largest step
 *       device plan(model_program())
 *     model_reserve_tower() or model_drop_tower(), if it has one
 *       allocate the slots and a pool of whole pages
 *     model_bind_state()
 *       device prepare(), then steps
 *     model_close()       before the device closes
 *
 * The device may be a group. The model is then split over its ranks, and all sizes are those of the
 * ranks together. */
#pragma once

#include <stdatomic.h>

#include "base/buffer.h"
#include "base/digest.h"
#include "base/log.h"
#include "image/image.h"
#include "kernels/device.h"

enum {
    MODEL_MAX_END_TOKENS = 63,
};

typedef struct Model Model;

/* For what a request leaves unsaid. Neutral where generation_config.json does not say either. */
typedef struct {
    float temperature; /* 0 is greedy */
    float top_p;
    float min_p;
    float repetition_penalty;
    int top_k;      /* 0 keeps all */
    int max_tokens; /* 0 if the model suggests no limit */
} SamplingDefaults;

typedef struct {
    const char *family; /* the config's model_type, without a "_text" */
    int vocabulary;     /* how many logits there are; a tokenizer may have fewer tokens */
    int max_positions;
    Tokens end_tokens; /* from config.json and generation_config.json; all within the vocabulary */
    SamplingDefaults sampling;
    int routed_layers; /* those with experts; this and the next two are 0 in a dense model */
    int experts;       /* in each of them */
    int top_k;
} ModelInfo;

typedef enum {
    QUANTIZATION_NONE, /* the weights stay as they are stored */
    QUANTIZATION_NVFP4,
    QUANTIZATION_MXFP4,
    QUANTIZATION_MXFP8,
    QUANTIZATION_MODELOPT, /* as they are stored, which must be a ModelOpt checkpoint */
    QUANTIZATION_FP8,      /* as they are stored, which must be quantized */
} Quantization;

typedef enum {
    DRAFTER_NONE,
    DRAFTER_ANY, /* whichever is there */
    DRAFTER_MTP,
    DRAFTER_DFLASH,
    DRAFTER_DSPARK,
} DrafterMethod;

/* A drafter that cannot be loaded is left out, with a warning. */
typedef struct {
    DrafterMethod method;
    const char *folder; /* NULL for one that ships with the model */
    int drafts;         /* the most that a step makes; 0 is as many as the drafter was made for */
    bool is_asked_for;  /* so that it is news if there is none; and a dummy model gets one */
    bool copies_head;   /* it drafts with an NVFP4 copy of an output head of 16 or 32 bits */
} DrafterOptions;

#define DRAFTER_SUBFOLDER "dflash" /* where MiMo has its DFlash */

typedef struct {
    Quantization quantization;
    const char *const *module_formats; /* each is PATTERN=FORMAT; the last that matches holds */
    size_t module_format_count;

    int prefill_bits; /* 8 or 4 for the prompt rows of routed experts; 0 leaves them as they are */
    bool narrows_dense; /* for measuring: in a dense model, the feed-forwards stand in for those */

    bool dummy;                 /* seeded random weights, from config.json alone */
    bool with_tower;            /* load the vision tower, if there is one and it can be */
    bool fp8_cache;             /* for attention's keys and values */
    bool embeddings_on_host;    /* look tokens up in the checkpoint's files; changes no result */
    int cache_spread;           /* ranks that share out one attention cache; it divides a group's */
    int threads;                /* for quantizing; 0 is every core that the process may use */
    const atomic_bool *abandon; /* NULL, or set by another thread to make the load fail early */
    DrafterOptions drafter;
    Log log;
} LoadOptions;

/* Whether one of module_formats is well formed. */
bool model_check_module_format(const char *rule, Error *error);

/* All in bytes on the device. */
typedef struct {
    size_t page;        /* PAGE_TOKENS positions of every layer's logs; a multiple of 256 */
    size_t slot;        /* a sequence's rings and recurrent matrices; a multiple of 256, or 0 */
    size_t weights;     /* all of them */
    size_t on_host;     /* lookup tables that are not on the device, and not among those */
    size_t always_read; /* the weights that every step reads: no routed expert, no lookup table */
    size_t expert;      /* one routed expert of one layer; 0 in a dense model */
    /* The rest is what a generated row reads of its sequence's state, over all layers. */
    size_t cache_token;   /* for each position: dense attention's rows, and index keys */
    size_t sparse_token;  /* for each position that sparse attention chooses */
    int sparse_positions; /* how many it chooses, of a context that is longer */
    size_t window_token;  /* for each position in a window */
    int window_positions;
    size_t recurrent; /* the matrices, which a step also writes back */
} ModelSizes;

/* The bytes of state that one generated row must read, with this many positions in its context. */
static inline double model_state_read(const ModelSizes *sizes, double context)
{
    return (double)sizes->recurrent + context * (double)sizes->cache_token +
           MIN(context, sizes->sparse_positions) * (double)sizes->sparse_token +
           MIN(context, sizes->window_positions) * (double)sizes->window_token;
}

/* Takes the values of --quantization. The error is on the field "quantization". */
bool quantization_parse(const char *name, Quantization *quantization, Error *error);

/* Reads and checks config.json and generation_config.json in a local folder, and no weights. */
Model *model_open(const char *folder, Error *error);

/* The same, with the JSON of --hf-overrides, or NULL. */
Model *model_open_with(const char *folder, const char *overrides, Error *error);

/* Takes NULL. */
void model_close(Model *model);

const ModelInfo *model_info(const Model *model);

/* Once. After a failure the model can only be closed. */
bool model_load(Model *model, Device *device, const LoadOptions *options, Error *error);

ModelSizes model_sizes(const Model *model);

/* After loading: the most drafts that a step may ask for. 0 without a drafter. */
int model_drafts(const Model *model);

/* Whether it has a drafter that runs several layers for all of a step's drafts, or for a single
 * one. */
bool model_drafts_in_blocks(const Model *model);

/* Whether it has a drafter that came from a folder of its own. */
bool model_drafter_is_apart(const Model *model);

typedef struct {
    ImageSettings settings;
    int32_t start_token;
    int32_t image_token;
    int32_t end_token;
    int stages;      /* as in StepPiece */
    size_t weights;  /* in bytes on each rank; they count among the model's */
    Digest identity; /* of what features depend on besides the model's own identity */
} TowerInfo;

/* After loading. NULL without a vision tower. */
const TowerInfo *model_tower(const Model *model);

/* NULL, or why a tower that was asked for is left out. */
const char *model_why_no_tower(const Model *model);

/* The bytes that model_reserve_tower() takes. */
size_t model_tower_memory(const Model *model, StepCounts limits);

bool model_reserve_tower(Model *model, StepCounts limits, Error *error);

/* Frees it, and leaves the device's plan valid for steps of text. */
bool model_drop_tower(Model *model, const char *reason, Error *error);

/* A module's matrix or bias, or a vector, with the size that a checkpoint would store it in. */
typedef struct {
    const char *name; /* valid during the call */
    Format format;
    size_t elements;
} ModelTensor;

typedef void ModelVisitor(void *context, const ModelTensor *tensor);

/* After loading. It leaves out a tied head, and n-gram tables. */
void model_visit_tensors(const Model *model, ModelVisitor *visit, void *context);

/* After loading. A SHA-256 of all that the model's results depend on, the device aside: each weight
 * file's hub hash (for a local file: its size, inode and modification time), the config, the
 * quantization, whether the weights are dummies, and how they are split. */
Digest model_identity(const Model *model);

/* Replaces an earlier reservation; the device must then plan again. */
bool model_reserve(Model *model, StepCounts limits, Error *error);

/* Copies, embedding, layers, output head, sampling and drafts. Valid while the model is open. */
Program model_program(const Model *model);

/* Page i starts at pool + i * model_sizes().page, and slot i at slots + i * model_sizes().slot.
 * `slots` may be NULL if that size is 0. Both stay the caller's. */
void model_bind_state(Model *model, void *pool, void *slots);

/* Copies the logits of the last step's first `samples` samples to the host, as [samples]
 * [vocabulary]. If the step made drafts, they are those that the last ones were drawn from. No step
 * may be in flight. */
bool model_read_logits(const Model *model, int samples, float *logits, Error *error);
