/* How a GPU reaches the other ranks of its model.
 *
 * A rank has a box for what each other rank sends it. Senders write to it and its owner reads it,
 * so no read ever crosses from one card to another. The boxes lie in the owner's memory, which the
 * others write to directly or through NCCL, or else in pinned host memory.
 *
 * Every wait on the device has a deadline, and ends early once the rank has given up. The step then
 * runs to its end on garbage, and the host reports the failure. */
#pragma once

#include "kernels/cuda/host_answer.cuh"

extern "C" {
#include "kernels/cuda/nccl.h"
}

enum {
    MAX_SHOT_PAIRS = 48 << 10, /* of values, that a rank sends in one shot to all others together */
    ROUND_BYTES = 16 << 20,    /* of one round of an all-to-all, from all ranks together */
};

/* Two halves for all-to-alls follow it. Halves take turns, here and there: a sender can be one
 * round ahead of the owner, but not two, as it needs the owner's part of the round between. */
struct Box {
    alignas(256) uint32_t rounds; /* that have arrived */
    alignas(256) ulonglong2 shots[2][MAX_SHOT_PAIRS];
};

/* In the rank's own device memory. */
struct Tallies {
    uint32_t rounds[MAX_RANKS]; /* done with each rank; NCCL counts none */
    uint32_t shots[MAX_SHOT_PAIRS];
    uint32_t has_given_up; /* a copy that is cheaper to read */
};

/* Pinned. */
struct Signals {
    uint32_t has_given_up;
    uint32_t missed; /* 1 + the rank that a kernel has waited for until its deadline */
    uint32_t pulse;  /* changes with each round */
};

/* What kernels know of a link. */
struct Wires {
    int rank;
    int ranks;
    Box *to[MAX_RANKS];
    Box *from[MAX_RANKS];
    size_t half_bytes;
    Tallies *tallies;
    volatile Signals *signals;
    uint64_t patience; /* in nanoseconds */
};

/* A small sum (see shot.cuh). A zeroed one is none. */
struct Shot {
    Wires wires;
    RowRange rows;
    const float *term; /* NULL stands for zeros */
    Output output;
};

struct Link {
    DeviceOptions options;
    bool is_needed; /* planning has met an exchange */
    bool is_connected;
    Wires wires;
    char *boxes; /* those that this rank reads */
    bool boxes_are_on_host;
    Nccl *nccl; /* NULL on the other paths */
    uint32_t pulse_seen;
    const ExchangeOp *made; /* NULL, or the next op, whose sum a product has made */
    Shot owed;              /* while the device owes a sum */
};

inline size_t box_half_bytes(int ranks)
{
    return ROUND_BYTES / ranks / alignof(Box) * alignof(Box);
}

__host__ __device__ inline char *box_half(const Wires &wires, Box *box, uint32_t round)
{
    return reinterpret_cast<char *>(box + 1) + round % 2 * wires.half_bytes;
}

/* One thread's wait for other ranks. */
struct Waiter {
    uint32_t tries = 0;
    uint64_t began = 0;
    uint64_t asked_host = 0;

    /* Call it after each try in vain. */
    __device__ bool goes_on(const Wires &wires, int awaited)
    {
        constexpr uint32_t TRIES_A_LOOK = 64;
        constexpr uint64_t ASKING_NANOSECONDS = 5000000;
        if (++tries % TRIES_A_LOOK != 0) {
            return true;
        }
        volatile uint32_t *has_given_up = &wires.tallies->has_given_up;
        uint64_t now = nanoseconds();
        if (began == 0) {
            began = asked_host = now;
        }
        if (now - asked_host > ASKING_NANOSECONDS) {
            asked_host = now;
            if (wires.signals->has_given_up) {
                *has_given_up = true;
            } else if (now - began > wires.patience) {
                wires.signals->missed = 1 + awaited;
                wires.signals->has_given_up = true;
                *has_given_up = true;
            }
        }
        return !*has_given_up;
    }
};

/* ---- all_to_all.cu ---- */

/* Some bytes of each row of the step, in this rank's own memory. All are multiples of 4, and
 * multiples of 16 move faster. */
struct Parcel {
    void *data; /* of row 0. To send, NULL stands for zeros */
    size_t stride;
    size_t bytes; /* may be 0 */
};

struct AllToAll {
    Extent team; /* of ranks, with this one among them */
    RowRange rows;
    size_t most_bytes; /* of a row of any member's parcel; the same on all members */
    /* By member, this one included. What one sends has the bytes that the other receives, and no
     * received parcel overlaps a sent one. */
    Parcel sent[MAX_RANKS];
    Parcel received[MAX_RANKS];
    /* Second parcels, which go in the same rounds, and count towards `most_bytes`. */
    Parcel also_sent[MAX_RANKS];
    Parcel also_received[MAX_RANKS];
};

/* Gives each member of a team its parcel from each. All members call it at the same place in their
 * programs, also while measuring; other ranks need not. It takes no scratch, and is three launches
 * for each ROUND_BYTES / ranks of a parcel. Only the step's true rows are read and written, though
 * in a graph NCCL moves the bytes of the range's whole capacity. */
void all_to_all(CudaDevice *gpu, const AllToAll &trade);

/* ---- link.cu ---- */

/* Goes before and after the launch of a kernel that waits for a team. False, with the device's
 * failure set, if a rank has failed. */
bool link_meet(CudaDevice *gpu, Extent team);

/* For a host thread that polls for the end of a step. False ends its wait. */
bool link_watch(CudaDevice *gpu, Error *error);

/* After that wait: false if the step's results are garbage. */
bool link_end_watch(CudaDevice *gpu, Error *error);

void cuda_give_up(Device *device);

/* ---- link_paths.cu ---- */

Link *link_open(const DeviceOptions *options, Error *error);

/* All ranks call it together. It takes the first path that passes a probe, and keeps it. */
bool link_connect(CudaDevice *gpu, Error *error);

/* Takes NULL. Release the plan first. */
void link_close(Link *link);

/* ---- link_probe.cu ---- */

/* Whether test data from every rank arrives intact, and in time. */
bool link_probe(CudaDevice *gpu, Error *error);
