/* NCCL, as far as it moves bytes. The library is opened when first needed, and stays loaded, so
 * neither the build nor a start needs it. */
#pragma once

#include "base/error.h"
#include "kernels/peers.h"

typedef struct Nccl Nccl;

/* Names a group of ranks. One of them makes it, and passes it to the others. */
typedef struct {
    char bytes[128];
} NcclName;

Nccl *nccl_open(Error *error);

bool nccl_make_name(Nccl *nccl, NcclName *name, Error *error);

/* With the calling thread's current GPU. It returns when all ranks have called it. */
bool nccl_join(Nccl *nccl, NcclName name, const Peers *peers, Error *error);

/* Puts trades of device memory on a CUDA stream. The first between two ranks connects them, and
 * waits for that. All ranks must record a call in a graph, or none. */
bool nccl_trade(Nccl *nccl, const Trade trades[MAX_RANKS], void *stream, Error *error);

/* False if something that was under way has failed, such as a connection. */
bool nccl_is_sound(Nccl *nccl, Error *error);

/* Ends its kernels' waits for good. Any thread may call it, and it does not block. Other calls may
 * overlap with it only while a graph holds a trade, which keeps NCCL from freeing anything. */
void nccl_give_up(Nccl *nccl);

/* Takes NULL. Destroy the graphs that hold trades first, as NCCL waits for that. */
void nccl_close(Nccl *nccl);
