/* What a layer is made of: a mixer and a feed-forward, each on a branch of the residual, and before
 * them perhaps an injector.
 *
 * Each is a small table of methods, and a block's own type begins with the struct that points at
 * its table. Blocks call the device's ops, and never ask which device it is. */
#pragma once

#include "kernels/device.h"
#include "model/model.h"

enum {
    STATE_ALIGNMENT = 256, /* of each share of a page or of a slot */
};

/* Hands out the shares of every page and every slot. A block also adds to the sizes what a
 * generated row reads of its state. */
typedef struct {
    const Device *device;
    ModelSizes *sizes;
} StateLayout;

/* These two return the share's offset. */
static inline size_t layout_take_page(StateLayout layout, size_t bytes)
{
    size_t offset = layout.sizes->page;
    layout.sizes->page += ROUND_UP(bytes, STATE_ALIGNMENT);
    return offset;
}

static inline size_t layout_take_slot(StateLayout layout, size_t bytes)
{
    size_t offset = layout.sizes->slot;
    layout.sizes->slot += ROUND_UP(bytes, STATE_ALIGNMENT);
    return offset;
}

/* What the blocks work on while a step runs. Pointers are to device memory. */
typedef struct {
    Device *device;
    /* With several streams, only what waits to join them: the embedding or a branch's output. */
    Rows residual;
    Rows streams; /* these three exist only with several streams */
    Rows stream_gates;
    Rows stream_mix;    /* a branch's input */
    Rows stream_mixing; /* only with hyper-connections */
    Rows term;          /* only on one of several ranks: its term of a branch's output */
    Rows logits;        /* a row for each sample */
    Rows own_logits;    /* a rank's, for its part of the vocabulary */
    PagedLog pool;      /* whole pages; the base is NULL while the device plans */
    SlotState slots;    /* whole slots; likewise */
    size_t token_log;   /* its offset in a page */
    Rows scratch;       /* a block's rows between its own ops; the next block overwrites them */
    size_t column_size; /* of the scratch: the bytes that one more element in each row takes */
} Pass;

/* Scratch rows in the activation format. `taken` is the width of those that the block took before,
 * and all together are within the scratch_width that it declared. */
static inline Rows pass_scratch(const Pass *pass, int taken, int width)
{
    assert(taken + width <= pass->scratch.width);
    return (Rows){
        .data = (char *)pass->scratch.data + (size_t)taken * pass->column_size,
        .width = width,
        .format = pass->scratch.format,
    };
}

/* Likewise in FP32. They take twice their width. */
static inline Rows pass_scratch_floats(const Pass *pass, int taken, int width)
{
    return (Rows){pass_scratch(pass, taken, 2 * width).data, width, FORMAT_F32};
}

/* The scratch columns that start `width` further on. */
static inline Columns pass_columns_after(const Pass *pass, Columns columns, int width)
{
    columns.data = (char *)columns.data + format_value_bytes(pass->scratch.format, width);
    return columns;
}

/* The share of every page that starts `offset` bytes into it. */
static inline PagedLog pass_log(const Pass *pass, size_t offset)
{
    return (PagedLog){
        .base = pass->pool.base ? pass->pool.base + offset : NULL,
        .page_stride = pass->pool.page_stride,
    };
}

/* Likewise of every slot. */
static inline SlotState pass_slot(const Pass *pass, size_t offset)
{
    return (SlotState){
        .base = pass->slots.base ? pass->slots.base + offset : NULL,
        .slot_stride = pass->slots.slot_stride,
    };
}

/* Where a mixer or a feed-forward reads, and where its result goes. */
typedef struct {
    Input input;
    Output output;
    bool is_context; /* for a drafter's attention: it only stores, and there is no output */
} Branch;

typedef struct Residual Residual;

typedef struct {
    /* The branch's output joins the residual as it is written, or else when the next one opens. */
    Branch (*open)(const Residual *residual, const Pass *pass);
} ResidualMethods;

struct Residual {
    const ResidualMethods *methods;
};

typedef struct Mixer Mixer;

typedef struct {
    void (*lay_out)(Mixer *mixer, StateLayout layout);
    void (*run)(const Mixer *mixer, const Pass *pass, Branch branch);
} MixerMethods;

/* Mixes a row with the earlier ones of its sequence. */
struct Mixer {
    const MixerMethods *methods;
    int scratch_width;
    bool has_no_output; /* this rank's share of it writes nothing to the branch */
};

typedef struct Ffn Ffn;

typedef struct {
    void (*run)(const Ffn *ffn, const Pass *pass, Branch branch);
} FfnMethods;

/* Works on each row alone. */
struct Ffn {
    const FfnMethods *methods;
    int scratch_width;
    bool has_no_output; /* as in a Mixer; it is then not run */
};

typedef struct Injector Injector;

typedef struct {
    void (*lay_out)(Injector *injector, StateLayout layout);
    void (*run)(const Injector *injector, const Pass *pass);
} InjectorMethods;

/* Adds to the residual what it looks up by the tokens. */
struct Injector {
    const InjectorMethods *methods;
    int scratch_width;
};

typedef struct {
    const char *scope;  /* "model.layers.0" */
    Injector *injector; /* or NULL */
    Residual *before_mixer;
    Mixer *mixer;
    Residual *before_ffn;
    Ffn *ffn;
} Layer;
