/* What the files behind checkpoint.h share: checkpoint.c opens it and keeps the accounts, find.c,
 * find_matrix.c and find_experts.c recognise vectors and matrices among its tensors, and stream.c
 * reads matrices. row_table.c finds its tensors with these too. */
#pragma once

#include "base/buffer.h"
#include "weights/checkpoint.h"
#include "weights/mapping.h"
#include "weights/safetensors.h"

struct Checkpoint {
    char *folder;
    Mapping *shards;
    size_t shard_count;
    TensorList tensors;  /* sorted by name */
    bool *used;          /* one for each tensor */
    Spelling *spellings; /* the rules that hold */
    size_t spelling_count;
    size_t spelling_capacity;
    Buffer fingerprint;
    _Atomic uint64_t streamed_bytes;
    uint64_t unstreamed_bytes; /* of tensors that were skipped, or that stay in their files */
    uint8_t *staging;          /* for one quantized piece */
    size_t staging_capacity;
};

/* Sees whether "model.X" is stored as LANGUAGE_MODEL_PREFIX "X". */
void checkpoint_notice_nesting(Checkpoint *checkpoint);

/* All of a transposed matrix's kept columns, in memory. Free the values, which any block scales
 * follow, even if this fails. */
bool transposed_read(Checkpoint *checkpoint, const StoredMatrix *matrix, StoredMatrix *turned,
                     Error *error);

/* Counts the tensor as used. NULL if there is none. */
const Tensor *checkpoint_take(Checkpoint *checkpoint, const char *name, Error *error);

/* Likewise for MODULE.SUFFIX. */
const Tensor *checkpoint_take_member(Checkpoint *checkpoint, const char *module, const char *suffix,
                                     Error *error);

/* The tensors whose names are one name, a dot and more. They are neighbours in the sorted list, so
 * one search finds all of a module's. */
typedef struct {
    const Tensor *first;
    size_t count;
    size_t prefix_length;
} Members;

/* Does not count as using them. */
Members checkpoint_members(const Checkpoint *checkpoint, const char *name);

/* The file that holds this byte of a tensor. */
const Mapping *checkpoint_shard_of(const Checkpoint *checkpoint, const void *address);

bool tensor_check_shape(const Tensor *tensor, Shape expected, Error *error);

/* Refuses a tensor that is not BF16, F16 or F32. The caller checks its shape. */
bool tensor_view_floats(const Tensor *tensor, int rows, int columns, StoredRows *stored,
                        Error *error);

/* As checkpoint_read_scale(). */
bool tensor_read_scale(const Tensor *tensor, float *scale, Error *error);

bool tensor_is(const Tensor *tensor, const char *dtype);
bool tensor_holds_nibbles(const Tensor *tensor);
bool tensor_holds_e8m0(const Tensor *tensor);

/* With no format or scales yet. */
StoredMatrix stored_matrix_of(const Tensor *values, int rows, int columns);

/* Refuses a quantized matrix whose rows are not whole groups. */
bool stored_matrix_check_columns(const StoredMatrix *matrix, Error *error);

/* False unless the tensor is BF16, F16 or F32. */
bool float_format_of(const Tensor *tensor, Format *format);
