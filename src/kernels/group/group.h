/* Several devices, the ranks of one model, that look like one to the engine and the cache.
 *
 * Every rank runs every step, on a thread of its own. The group has no ops and no matrices: a model
 * loads its share onto each rank, and the program is run with each rank's own device.
 *
 * The group's memory is its ranks' in equal parts, and so is all that is allocated from it or
 * moved. With 2 ranks, a move of a page of 2 MiB is one of 1 MiB from each rank, and in host memory
 * these lie in rank order. Sizes and offsets are multiples of the number of ranks. The addresses
 * that allocate() gives only name the memory, and are good for transfer() and group_part(). */
#pragma once

#include "kernels/device.h"
#include "kernels/group/crew.h"

#define GROUP_DEFAULT_TIMEOUT 60.0

/* Called on the rank's thread, with the options for that rank alone. */
typedef Device *RankOpener(const DeviceOptions *options, size_t setting, Error *error);

/* `setting` is passed on to the opener. */
Device *group_open(const DeviceOptions *options, RankOpener *open, size_t setting, Error *error);

/* The ranks that this process runs. */
Extent group_local_ranks(const Device *group);

Device *group_rank(const Device *group, int rank);

/* Runs a job on each of those ranks. A failure is the end of the group. */
bool group_run(Device *group, Job job, Error *error);

/* False if a rank is still at a job that failed. What that job uses must then never be freed. */
bool group_settle(Device *group);

/* For a job: gives every rank all ranks' values, as all[rank]. */
bool group_gather(const Device *rank, const void *own, void *all, size_t bytes, Error *error);

/* For a job: fails unless all ranks give the same bytes. `what` ends the error's message. */
bool group_agree(const Device *rank, const void *own, size_t bytes, const char *what, Error *error);

/* Under a launcher every process goes through the same calls, as far as prepare(). Then all but the
 * first call this, which runs their part of the first's steps and moves until that closes. */
bool group_follow(Device *group, Error *error);

/* A rank's part of what the group has allocated. Takes NULL. */
void *group_part(Device *group, const void *memory, int rank);
