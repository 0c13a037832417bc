/* A tower's ops for the back ends in host memory: all but attention, which each has its own of. */
#pragma once

#include "kernels/tower_ops.h"

TowerWork host_tower_work(Device *device);
void host_tower_enter(Device *device, int rows_a_token);
void host_tower_leave(Device *device);
void host_locate(Device *device, const LocateOp *op);
void host_unpack(Device *device, const UnpackOp *op);
void host_position(Device *device, const PositionOp *op);
void host_tower_norm(Device *device, const NormOp *op);
void host_gelu(Device *device, const GeluOp *op);
void host_rotate(Device *device, const RotateOp *op);
void host_splice(Device *device, const SpliceOp *op);

/* The initializer of a back end's TowerOps. */
#define HOST_TOWER_OPS(own_survey)                                                                 \
    {                                                                                              \
        .work = host_tower_work, .enter = host_tower_enter, .leave = host_tower_leave,             \
        .locate = host_locate, .unpack = host_unpack, .position = host_position,                   \
        .norm = host_tower_norm, .gelu = host_gelu, .rotate = host_rotate, .survey = (own_survey), \
        .splice = host_splice,                                                                     \
    }
