/* The tensors of a Hugging Face folder: one safetensors file, or the shards that an index lists;
 * or those of the CSF container that the folder belongs to.
 *
 * The files are mapped, so finding a matrix reads none of it; checkpoint_stream() does, a piece at
 * a time. Whatever is found, read or skipped counts as used, so that a loader can end by refusing
 * the tensors that it did not expect. One thread uses a checkpoint at a time.
 *
 * A model that was saved with a vision tower has "model.language_model.X" for "model.X". Ask for
 * the short name: it finds either. */
#pragma once

#include "base/error.h"
#include "weights/csf.h"
#include "weights/fp8.h"

#define MODEL_PREFIX "model."
#define LANGUAGE_MODEL_PREFIX "model.language_model."

typedef struct Checkpoint Checkpoint;
typedef struct ThreadPool ThreadPool;

Checkpoint *checkpoint_open(const char *folder, Error *error);

/* Takes NULL. */
void checkpoint_close(Checkpoint *checkpoint);

/* A text that changes whenever the weights do, and takes no reading: for each file its hash, if it
 * is in the hub's cache, or else its size, inode and modification time. */
const char *checkpoint_fingerprint(const Checkpoint *checkpoint);

/* Where the weights are: the folder that was opened, or its container. */
const char *checkpoint_folder(const Checkpoint *checkpoint);

/* All of them, sorted by the names that they are stored under. */
const TensorList *checkpoint_tensors(const Checkpoint *checkpoint);

/* Makers name tensors in their own ways. `ours` is some of a name with a dot at each of its ends,
 * such as ".self_attn.", and `theirs` may stand in its place. */
typedef struct {
    const char *ours;
    const char *theirs;
} Spelling;

/* Takes NULL, or a list that ends at a zeroed one and outlives the checkpoint. A rule holds if some
 * tensor is spelt their way and none ours, so first skip those of other parts, such as a tower. The
 * rules that hold are applied in order. */
void checkpoint_allow_spellings(Checkpoint *checkpoint, const Spelling *rules);

/* A short name as this checkpoint spells it, for the caller to free. */
char *checkpoint_stored_name(const Checkpoint *checkpoint, const char *name);

/* These do not count as using a tensor. The last two take what their checkpoint_find_*() does. */
bool checkpoint_has(const Checkpoint *checkpoint, const char *name);
bool checkpoint_has_matrix(const Checkpoint *checkpoint, const char *module);
bool checkpoint_has_experts(const Checkpoint *checkpoint, const char *name);

/* Reads the BF16, F16 or F32 tensor `name`, whose shape is [count] and whose values are finite. */
bool checkpoint_read_vector(Checkpoint *checkpoint, const char *name, int count, float *values,
                            Error *error);

/* Likewise with the shape [lines][count]. */
bool checkpoint_read_lines(Checkpoint *checkpoint, const char *name, int lines, int count,
                           float *values, Error *error);

/* Likewise with the shape [planes][lines][count]. */
bool checkpoint_read_planes(Checkpoint *checkpoint, const char *name, int planes, int lines,
                            int count, float *values, Error *error);

/* Likewise for I64 or I32 numbers from 0 to below `limit`. */
bool checkpoint_read_indices(Checkpoint *checkpoint, const char *name, int lines, int count,
                             int limit, float *values, Error *error);

/* Likewise for a depthwise convolution, [channels][1][taps]. The values are [taps][channels]. */
bool checkpoint_read_convolution(Checkpoint *checkpoint, const char *name, int channels, int taps,
                                 float *values, Error *error);

/* Reads MODULE.SUFFIX, which is one finite number that is not negative. */
bool checkpoint_read_scale(Checkpoint *checkpoint, const char *module, const char *suffix,
                           float *scale, Error *error);

/* Reads the I64 tensor `name`, whose shape is [count]. */
bool checkpoint_read_integers(Checkpoint *checkpoint, const char *name, int count, int64_t *values,
                              Error *error);

/* Views the BF16, F16 or F32 tensor `name` as `rows` by `columns`, where its shape is [rows] and
 * then any sizes with that product. It does not look at the values. */
bool checkpoint_view_flat(Checkpoint *checkpoint, const char *name, int rows, int columns,
                          StoredRows *stored, Error *error);

/* Row i of a transposed matrix is column first_column + i * step of its source. */
typedef struct {
    StoredRows source;
    int first_column;
    int step; /* 0 if the matrix is not transposed */
} Transposition;

/* A matrix of the checkpoint, or some of its rows. Valid until the checkpoint closes. */
typedef struct {
    const char *name;    /* of the tensor with its values */
    StoredRows stored;   /* with no scales if they are compressed, or in a grid */
    int row_gap;         /* how many rows of other matrices lie between two of its own */
    Extent kept_columns; /* the only ones to stream and measure; with a count of 0, all */
    const Tensor *values;
    const Tensor *scales; /* NULL unless it has plain block scales */
    CsfScales compressed; /* checkpoint_stream() expands them, and gives their bases */
    ScaleGrid grid;       /* checkpoint_stream() spreads it */
    /* A byte of nibbles, and a group, lie in one column; or in FP8 an expert has one scale. Such a
     * matrix is of use only transposed, and is sliced only where a group starts. */
    bool groups_run_down;
    Transposition
        transposition; /* with one, `stored` has no values, and all else is the source's */
} StoredMatrix;

static inline bool stored_matrix_is_transposed(const StoredMatrix *matrix)
{
    return matrix->transposition.step > 0;
}

/* Finds the weight of a linear module or an embedding, such as "model.layers.0.mlp.up_proj". Its
 * tensors decide the format: any that a matrix may have. Others are refused by name. One of 16 or
 * 32 bits may also be a tensor of that very name. */
bool checkpoint_find_matrix(Checkpoint *checkpoint, const char *module, int rows, int columns,
                            StoredMatrix *matrix, Error *error);

/* Likewise for one of chunks * rows rows, whose FP8 blocks may start afresh in each chunk. */
bool checkpoint_find_chunks(Checkpoint *checkpoint, const char *module, int chunks, int rows,
                            int columns, StoredMatrix *matrix, Error *error);

/* Likewise for one that in FP8 may end within a tile of columns. If it does, it cannot be streamed,
 * but only widened. */
bool checkpoint_find_ragged(Checkpoint *checkpoint, const char *module, int rows, int columns,
                            StoredMatrix *matrix, Error *error);

/* Finds the BF16, F16 or F32 tensor `name` of the shape [experts][rows][columns], such as
 * "model.layers.0.mlp.experts.gate_up_proj", as one matrix of experts * rows rows. It may
 * instead be block FP8; or MXFP4 as in gpt-oss, where the rows of gate and up take turns. If
 * the caller is to transpose each expert, it may also be in ModelOpt's NVFP4 or FP8. */
bool checkpoint_find_experts(Checkpoint *checkpoint, const char *name, int experts, int rows,
                             int columns, bool is_turned, StoredMatrix *matrix, Error *error);

/* Streaming a slice with compressed scales walks the exceptions of the whole, so make few. */
StoredMatrix stored_matrix_slice(const StoredMatrix *matrix, int first_row, int rows);

/* The columns start and end where a group of scales does. */
StoredMatrix stored_matrix_narrow(const StoredMatrix *matrix, Extent columns);

/* That of a quantized matrix is in F32, unless its groups run down. */
StoredMatrix stored_matrix_transpose(const StoredMatrix *matrix);

/* Of `count` matrices whose rows take turns, the one at `index`. */
StoredMatrix stored_matrix_unweave(const StoredMatrix *matrix, int index, int count);

enum {
    STREAM_ROW_UNIT = 128, /* all pieces but the last hold a multiple of this many rows */
};

/* Where checkpoint_stream() sends a matrix. */
typedef struct {
    /* The matrix's own; or, for one of 16 or 32 bits, FP4 or MXFP8. */
    Format format;
    float global_scale; /* for quantizing: from quantize_global_scale() */
    ThreadPool *pool;   /* for quantizing; NULL does it on this thread */
    /* Gets the pieces in order. A piece's memory is valid only during the call. */
    bool (*write)(void *context, int first_row, const StoredRows *piece, Error *error);
    void *context;
} RowSink;

/* Reads a matrix in pieces of a few megabytes, and lets go of each one's pages afterwards. It
 * refuses weights that are not finite, and scales that are negative or NaN. Unless it quantizes,
 * several threads may call it at once. */
bool checkpoint_stream(Checkpoint *checkpoint, const StoredMatrix *matrix, const RowSink *sink,
                       Error *error);

/* Dequantizes a whole matrix to BF16 or F32, with the same checks. */
bool checkpoint_widen(Checkpoint *checkpoint, const StoredMatrix *matrix, Format format,
                      void *values, Error *error);

/* Hands over a tensor's bytes as they are, likewise in pieces. */
typedef bool ByteSink(void *context, const void *bytes, size_t size, Error *error);
bool checkpoint_stream_bytes(const Checkpoint *checkpoint, const Tensor *tensor, ByteSink *write,
                             void *context, Error *error);

/* Raises `*largest` to the largest magnitude in a matrix of 16 or 32 bits, which must be finite. */
bool checkpoint_measure(Checkpoint *checkpoint, const StoredMatrix *matrix, float *largest,
                        Error *error);

/* Counts the tensors that match a shell pattern, such as "mtp.*", as used. Returns how many of them
 * were unused until now. */
size_t checkpoint_skip(Checkpoint *checkpoint, const char *pattern);

/* Counts all others as used. */
void checkpoint_skip_all_but(Checkpoint *checkpoint, const char *pattern);

/* Fails, naming one, if any tensor is still unused. The scales of activations and of the KV cache
 * that quantized checkpoints carry (input_scale, k_scale and so on) need no use. */
bool checkpoint_check_all_used(const Checkpoint *checkpoint, Error *error);

/* For showing progress: the size of all tensors but skipped ones and tables, and how much has been
 * streamed. */
uint64_t checkpoint_total_bytes(const Checkpoint *checkpoint);
uint64_t checkpoint_streamed_bytes(const Checkpoint *checkpoint);
