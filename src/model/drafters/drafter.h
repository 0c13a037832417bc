/* A drafter: a few more layers that guess a model's next tokens, in the model's own step. It
 * borrows the embedding, the output head and the activations, and its state lies in the same pages
 * and slots. kernels/draft_ops.h says how its passes come about. */
#pragma once

#include "kernels/draft_ops.h"
#include "model/family.h"

enum {
    DRAFTER_MAX_BUFFERS = 8,
};

/* Rows of the drafter's own. It sets all but their memory; a width of 0 takes none. */
typedef struct {
    Rows rows;          /* in FP32, unless the next is set */
    bool is_activation; /* in that format */
    bool is_for_step;   /* one for each of the model's rows; otherwise for each generated row */
} DraftBuffer;

typedef struct {
    /* NULL, or is shown each layer's output, by way of the input that follows it. */
    void (*tap)(const Drafter *drafter, const Pass *pass, int layer, Input next);
    /* After the model's sampling. `last` is what its output head has read. */
    void (*run)(const Drafter *drafter, const Pass *pass, Input last);
} DrafterMethods;

/* A drafter's own type begins with this, and comes from drafter_new(). */
struct Drafter {
    const DrafterMethods *methods;
    const char *name;
    Blueprint blueprint;
    Parameters head_copy; /* empty, or the head that its blueprint has in place of the model's */
    const char *tensors;  /* a pattern for its own among those of its checkpoint */
    int drafts;           /* the most that it makes; until it is loaded, what it was made for */
    int scratch_width;    /* beside what its layers take */
    bool shifts_tokens;   /* it then needs a log of its own */
    size_t token_log;
    DraftBuffer buffers[DRAFTER_MAX_BUFFERS];
};

/* Its blueprint has the model's sizes, embedding and head, and layers with nothing but their
 * scopes: SCOPE.FIRST and so on. */
void *drafter_new(size_t size, const Blueprint *model, const char *scope, Extent layers);

/* Takes NULL. `device` is NULL if loading never began. */
void drafter_free(Drafter *drafter, Device *device);

static inline const DraftOps *draft_ops(const Pass *pass)
{
    return pass->device->ops->drafting;
}

void drafter_project(const Pass *pass, const Weight *weight, Input input, Output output);

/* Puts whole rows, with their norm, into some columns of others. */
void drafter_place(const Pass *pass, Input input, Rows output, int first_column);

/* ---- mtp.c ---- */

/* The modules that join a token's embedding and the state before it. */
typedef struct {
    const char *scope; /* NULL for the layer's own */
    const char *embedding_norm;
    const char *state_norm;
    const char *projection; /* of both side by side; or with the next, of each stream alone */
    const char *embedding_projection; /* NULL unless the state is all of the model's streams */
    bool norms_streams_as_one;
} MtpNames;

/* The family then gives its one layer the blocks, and the blueprint its residuals. */
Drafter *mtp_new(const Blueprint *model, const char *layer_scope, int layer, const MtpNames *names);

/* ---- dflash.c ---- */

/* One of those that have a folder of their own: DFlash, DFlash2 or DSpark, as its config says. It
 * changes the JSON. */
Drafter *dflash_describe(Json *config, const Blueprint *model, const char *folder, Error *error);
