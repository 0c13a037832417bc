/* What the two passes over a checkpoint share: load_checkpoint.c and load_stream.c. Converting
 * uses the first as it is, and so makes every choice that loading would. */
#pragma once

#include "model/load.h"
#include "weights/checkpoint.h"

typedef struct {
    const Load *load;
    Checkpoint *checkpoint;
} Reader;

/* The first pass. It gives each weight its format, and loads vectors and biases. */
bool reader_find_all(const Reader *reader, Error *error);

bool reader_find_cache_scales(const Reader *reader, Error *error);

/* A part's rows from this one on, as far as they lie together in the checkpoint. */
bool reader_find_rows(const Reader *reader, const Weight *weight, PartIndex index, int row,
                      StoredMatrix *found, Error *error);

/* Whether its parts lie in a module with other rows. Otherwise each is found whole, if it has 16 or
 * 32 bits, FP4 or MXFP8. */
bool reader_shares_module(const Reader *reader, const Weight *weight);

bool reader_load_biases(const Reader *reader, Weight *weight, Error *error);

/* The global scale for those parts of one expert that are to be quantized. They share it, since
 * other programs that run them as one matrix take only one. */
bool reader_global_scale(const Reader *reader, const Weight *weight, int expert, float *scale,
                         Error *error);

bool reader_stream_all(const Reader *reader, Error *error);
