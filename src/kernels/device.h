/* A device: its memory, its matrices, its ops, and the running of steps.
 *
 * Its life: open, load the weights, plan(), allocate the page pool from the memory that is left,
 * prepare(), then submit() and wait() for each step. One thread uses it at a time, but for
 * transfers. */
#pragma once

#include "base/digest.h"
#include "base/error.h"
#include "base/log.h"
#include "kernels/group/launcher.h"
#include "kernels/ops.h"

typedef enum {
    DEVICE_AUTO, /* CUDA if it is built in, present and able; otherwise the CPU */
    DEVICE_CPU,
    DEVICE_CUDA,
    DEVICE_REFERENCE, /* plain scalar C in FP32: the truth that the others are checked against */
} DeviceKind;

typedef struct {
    DeviceKind kind;
    int threads;   /* for the CPU; 0 is every core that the process may use */
    int sharers;   /* for the CPU: it counts on one part in so many of the RAM; 0 is all of it */
    int card;      /* for CUDA: which of the visible GPUs, from 0 */
    bool float32;  /* FP32 activations and cache, and no integer path; the CPU only */
    bool portable; /* the kernels that run anywhere: plain C, or on a GPU mma.sync */
    /* More than 1 opens a group (kernels/group/group.h). Its ranks divide the threads and the RAM,
     * and `card` counts groups of so many GPUs. */
    int ranks;
    double timeout; /* the seconds after which a rank is hung; 0 is the default */
    /* If it has ranks, they are processes. A group fills in the rest for each rank's device. */
    Launch launch;
    bool shares_card;        /* a group's ranks all take one GPU, and `card` counts those */
    bool avoids_peer_memory; /* GPUs do not write to each other's memory with our own kernels */
    bool rank_alone;         /* for timing: only rank 0 runs, and gets its own bytes for others' */
    Log log;                 /* hears how GPUs reach each other */
} DeviceOptions;

/* The ops of one step. `run` calls the same ops with the same arguments each time, and nothing else
 * of the device's, so a device may record it once and replay it. */
typedef struct {
    void (*run)(Device *device, const void *context);
    const void *context;
} Program;

typedef struct {
    size_t total;
    size_t available;
} DeviceMemory;

/* Bytes on their way between a device and its host. */
typedef struct {
    void *to;
    const void *from;
    size_t bytes;
} Move;

typedef struct {
    void (*close)(Device *device);

    /* Gives back first what it borrowed for loading. No step may be in flight. */
    DeviceMemory (*memory)(Device *device);
    /* Zeroed, and aligned to 256 bytes. */
    void *(*allocate)(Device *device, size_t bytes, Error *error);
    void (*release)(Device *device, void *memory); /* takes NULL */
    /* These two are done when they return. No step may be in flight. */
    bool (*upload)(Device *device, void *to, const void *from, size_t bytes, Error *error);
    bool (*download)(Device *device, void *to, const void *from, size_t bytes, Error *error);

    /* Any thread may call these three, while steps run. transfer() is done when it returns, and no
     * step in flight may use its bytes. It is fastest with pinned host memory, and a move must not
     * cross the edge of what one call has pinned. Pinning starts at a page of the host's, and
     * serves every device of this kind. It may wait for the steps in flight on any of them and hold
     * up other calls, so none may lack its masks. */
    bool (*transfer)(Device *device, const Move *moves, int count, Error *error);
    bool (*pin)(Device *device, void *memory, size_t bytes);
    void (*unpin)(Device *device, void *memory);

    Matrix *(*matrix_create)(Device *device, const MatrixShape *shape, Error *error);
    void (*matrix_destroy)(Device *device, Matrix *matrix); /* takes NULL */
    /* The piece's memory is the caller's again on return. */
    bool (*matrix_write)(Device *device, Matrix *matrix, const MatrixPiece *piece, Error *error);
    /* Seeded weights with mean 0 and about this deviation. They differ from device to device. */
    bool (*matrix_randomize)(Device *device, Matrix *matrix, uint64_t seed, float deviation,
                             Error *error);

    /* Takes all the memory that the program needs for steps within `limits`, and refuses an op that
     * the device cannot run. The ops only measure: their paged logs need not exist yet. Planning
     * again replaces the earlier plan. */
    bool (*plan)(Device *device, Program program, StepCounts limits, Error *error);
    /* Makes the planned program ready to run, now that its paged logs exist. */
    bool (*prepare)(Device *device, Error *error);
    /* Starts a step, after those before it. The step's memory is the caller's again on return. */
    bool (*submit)(Device *device, const Step *step, Error *error);
    /* Says that the masks of the oldest step that has not been waited for are written. A mask
     * depends on the token before, so this may come after that step's submit(), and the step runs
     * up to its sampling meanwhile. With one step in flight at most, it must come before. */
    void (*post_masks)(Device *device);
    /* Waits for the oldest step in flight. The result is valid until the next submit(). */
    bool (*wait)(Device *device, StepResult *result, Error *error);
    /* After a failure: steps in flight stop waiting for other ranks and for masks, and end with
     * garbage. Any thread may call it, and it does not block. NULL where submit() does the work. */
    void (*give_up)(Device *device);

    /* NULL on a device whose ops take no Narrowing; see device_narrows(). */
    bool (*narrows)(Device *device, int bits, Error *error);

    /* Times a large read of the device's memory, in bytes a second. */
    bool (*measure_bandwidth)(Device *device, double *bandwidth, Error *error);
} DeviceMethods;

/* A back end's own device type begins with this. */
struct Device {
    const DeviceMethods *methods;
    const Ops *ops;
    DeviceKind kind;
    char name[128];           /* for people: "NVIDIA H200", "CPU (AVX2, 2 threads)" */
    const char *kernel_path;  /* which of the back end's kernels run; NULL if the name says it */
    Format activation_format; /* FORMAT_F32 or FORMAT_BF16 */
    Format cache_format;      /* FORMAT_F32 or a 16-bit format */
    int steps_in_flight;      /* the most; 1 where submit() itself does the work */
    bool writes_in_parallel;  /* several threads may call matrix_write() at once */
    uint32_t *masks;          /* [limits.masks][mask_words] in host memory, once planned */
    int mask_words;           /* the sample op sets it */
    /* Set after opening a device in host memory, to learn what a model would take. It then grants
     * any size and only counts it. Its matrices must stay unwritten, so it runs no step. */
    bool hollow;
    int ranks;    /* in a group; otherwise 0 */
    Peers *peers; /* of one of a group's ranks; otherwise NULL */
};

static inline int device_ranks(const Device *device)
{
    return MAX(device->ranks, 1);
}

/* Of an attention op's keys and values. Index keys always have the device's own. */
static inline Format attention_cache_format(const Device *device, CacheScales scales)
{
    return scales.key > 0 ? FORMAT_E4M3 : device->cache_format;
}

/* Whether a model may have a Narrowing of so many bits, and if not, why. Ask before plan(). */
static inline bool device_narrows(Device *device, int bits, Error *error)
{
    return device->methods->narrows
               ? device->methods->narrows(device, bits, error)
               : error_set(error, ERROR_INVALID, "%s has no kernels for it", device->name);
}

/* Counted from 1, as in a StepSample. */
static inline uint32_t *device_mask(const Device *device, int number)
{
    return device->masks + (size_t)(number - 1) * device->mask_words;
}

/* Sets what the driver and NCCL read from the environment, for ranks that share a GPU. It comes
 * before any GPU is opened, and before other threads start. */
void device_set_environment(const DeviceOptions *options);

Device *device_open(const DeviceOptions *options, Error *error);

/* Takes NULL. Release the device's memory and matrices first. */
void device_close(Device *device);

/* The ARITHMETIC_VERSION since which this kind of device has given the same bits. */
int device_arithmetic(const Device *device);

/* Stands for all that a device's bits depend on. The number of threads is no part of that. */
Digest device_identity(const Device *device);

/* The back ends, for device_open() to choose from. */
Device *reference_open(Error *error);
Device *cpu_open(const DeviceOptions *options, Error *error);
Device *cuda_open(const DeviceOptions *options, Error *error);
