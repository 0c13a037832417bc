/* A drafter's ops for the back ends in host memory. They do little arithmetic, and use one thread.
 * host_passes.c derives the steps, and host_drafts.c has the others. */
#pragma once

#include "kernels/draft_ops.h"

/* For the table of DraftOps. */
void host_pass(Device *device, const PassOp *op);
void host_place(Device *device, const PlaceOp *op);
void host_mask(Device *device, const MaskOp *op);
void host_convolve(Device *device, const ConvolveOp *op);

typedef void RowReader(const Matrix *table, int row, float *values);
void host_select(Device *device, const SelectOp *op, RowReader *read_row);

/* ---- For those two files, and for host_device.c ---- */

typedef struct HostPasses HostPasses;

/* Takes NULL. */
void host_passes_free(HostPasses *passes);

/* As in StepResult. Takes NULL. */
const StepDrafts *host_passes_drafts(const HostPasses *passes);

static inline float *host_row(Rows rows, int row)
{
    return (float *)rows.data + (size_t)row * rows.width;
}

/* In place. */
void host_norm(float *values, int width, Norm norm);
