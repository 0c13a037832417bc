/* A trial: the data of one case, in host memory and for no device in particular.
 *
 * It is a set of sequences. Their rows are numbered one sequence after another, and inputs and
 * results are kept under those numbers, whichever step a row comes to run in. */
#pragma once

#include "base/arena.h"
#include "base/buffer.h"
#include "base/random.h"
#include "tools/check/check.h"

enum {
    TRIAL_MAX_MATRICES = 5,
    TRIAL_MAX_VECTORS = 9,
    TRIAL_MAX_ROWS = 4,   /* inputs, and outputs */
    TRIAL_MAX_SHARES = 3, /* of a page, and of a slot */
    TRIAL_POISON = 0xFF,  /* bytes that make NaN in every format: reading them shows */
    TRIAL_NO_SAMPLE = -1,
    TRIAL_SCALE_BANDS = 8, /* of NVFP4 scale bytes, two octaves each */
    TRIAL_ALL_BANDS = -1,
};

#define TRIAL_EPSILON 1e-5F
#define TRIAL_INPUT_SCALE (3.0F / (6 * 448)) /* for rows of deviation 1, of which it clips some */

typedef struct {
    int prompt_rows;
    int generated_rows;    /* after the prompt */
    int later_prompt_rows; /* a second turn, or none */
    int later_generated_rows;
    int wave; /* sequences of one wave share their steps; waves count up from 0 */
    int first_row;
    int length;
} TrialSequence;

typedef struct {
    int32_t token;
    int sample;  /* index into the trial's samples, or TRIAL_NO_SAMPLE */
    int drafts;  /* to make after it, if it is generated and draws a token */
    int feature; /* these two as in a StepRow */
    Drift drift;
    bool generated;
    bool skipped; /* by the reference, to save time; its bits must still never change */
} TrialRow;

/* What an op reads or writes. */
typedef struct {
    const char *name; /* in a report, if there are several outputs */
    int width;
    int unused_columns; /* the last of an output, which may come to hold anything */
    bool float32;       /* otherwise in the device's activation format */
    bool by_sample;     /* a row for each sample, not for each row */
    float *values;      /* of an input, or of an output that is read first; otherwise NULL */
} TrialRows;

typedef struct {
    MatrixShape shape;
    StoredRows *parts; /* [experts][parts] */
} TrialMatrix;

typedef struct {
    float *values;
    int count;
} TrialVector;

typedef struct Trial Trial;

/* A trial's data on one device: the context of its programs. What the trial lacks is NULL. */
typedef struct {
    const Trial *trial;
    Rows inputs[TRIAL_MAX_ROWS];
    Rows outputs[TRIAL_MAX_ROWS];
    Matrix *matrices[TRIAL_MAX_MATRICES];
    float *vectors[TRIAL_MAX_VECTORS];
    PagedLog logs[TRIAL_MAX_SHARES];
    SlotState states[TRIAL_MAX_SHARES];
} Operands;

/* The bytes of each of the operands' logs and states. */
typedef struct {
    size_t page[TRIAL_MAX_SHARES];
    size_t slot[TRIAL_MAX_SHARES];
} StateSizes;

/* The most that an element may be off, as a share of the largest in its row. */
typedef struct {
    double float32;
    double rounded;   /* with 16-bit or 8-bit activations */
    float least_unit; /* stands for the largest, in a row that cancellation may leave small */
} Tolerance;

struct Trial {
    Buffer name;
    CheckSize size;
    int narrowing_bits;
    bool lacks_gpu_kernels;
    const void *recipe; /* the line of the op's table of cases */
    int variant;        /* such as the format, where a line stands for several cases */
    Arena arena;        /* owns all the arrays */
    Random random;

    TrialSequence *sequences;
    int sequence_count;
    TrialRow *rows;
    int row_count;
    StepSample *samples; /* `row` is not used, and `first_bias` counts in `biases` */
    int sample_count;
    StepBias *biases;

    TrialRows inputs[TRIAL_MAX_ROWS]; /* a width of 0 ends these lists */
    TrialRows outputs[TRIAL_MAX_ROWS];
    TrialMatrix matrices[TRIAL_MAX_MATRICES];
    TrialVector vectors[TRIAL_MAX_VECTORS];
    /* NULL if the op keeps no state. */
    StateSizes (*state_sizes)(const Trial *trial, const Device *device);

    void (*run)(Device *device, const void *operands);
    /* If rows are skipped and leave state: a cheap program with which the reference makes it. */
    void (*run_skipped)(Device *device, const void *operands);
    /* For an op whose results depend on where runs end. Unless it is 0, every grouping cuts prompts
     * into pages and answers into runs of so many rows, and keeps all of a run or none. */
    int fixed_run;
    bool overwrites_input;
    bool has_outcomes;
    Tolerance tolerance;
};

/* The cases of one op. */
typedef struct {
    /* Sets the name, size, recipe and variant; false past the last case. */
    bool (*describe)(Trial *trial, int index);
    void (*build)(Trial *trial);
} Suite;

extern const Suite linear_suite;
extern const Suite attention_suite;
extern const Suite sparse_suite;
extern const Suite latent_suite;
extern const Suite delta_suite;
extern const Suite mix_suite;
extern const Suite hyper_suite;
extern const Suite inject_suite;
extern const Suite lookup_suite;
extern const Suite draft_suite;
extern const Suite pass_suite;
extern const Suite tower_suite;
extern const Suite moe_suite;
extern const Suite sample_suite;

/* Adds `names[i]` to the name, for each bit i that is set. */
void trial_name_features(Trial *trial, unsigned features, const char *const *names);

/* Copies the sequences, and makes their rows. */
void trial_set_sequences(Trial *trial, const TrialSequence *sequences, int count);

/* For an op that keeps no state: steps of each size at which a kernel may change its tiling. */
void trial_set_mixed_steps(Trial *trial);

/* As if there were images among the prompt rows. */
void trial_give_drifts(Trial *trial);

static inline RopePlace trial_place(const Trial *trial, const TrialSequence *sequence, int position)
{
    return (RopePlace){position, trial->rows[sequence->first_row + position].drift};
}

/* Leaves the reference one row in `stride`. A stride of 0 leaves it all. */
void trial_skip_rows(Trial *trial, int stride);

/* How many rows there are of an input or an output. */
int trial_count(const Trial *trial, const TrialRows *rows);

static inline float *trial_row(const TrialRows *rows, int row)
{
    return rows->values + (size_t)row * (size_t)rows->width;
}

/* Of rows in the activation format, from this column on. */
Columns trial_columns(Rows rows, int first);

/* One row, into the format of `rows`. */
void trial_encode_row(void *to, const float *values, Rows rows);

/* To a value that BF16 holds exactly. */
static inline float trial_round(float value)
{
    return bf16_to_float(bf16_from_float(value));
}

/* For a trial whose only state is the token log. */
StateSizes trial_token_log_sizes(const Trial *trial, const Device *device);

/* Bell-shaped, with mean 0 and deviation 1. */
float trial_normal(Trial *trial);

/* Fills a row with values of about this deviation, which varies along it. BF16 holds them exactly
 * unless the rows are FP32, so every device reads the same numbers. */
void trial_fill_row(Trial *trial, const TrialRows *rows, int row, float deviation);

/* Like that for BF16, but of one deviation and anywhere. */
void trial_fill(Trial *trial, float *values, int count, float deviation);

/* Makes `rows->values`, all NaN, so that reading a column which is never filled shows. */
void trial_poison_rows(Trial *trial, TrialRows *rows);

/* Makes `rows->values`, and fills every row. */
void trial_fill_rows(Trial *trial, TrialRows *rows, float deviation);

/* The same for rows that get a norm: their sizes differ widely, down to where epsilon counts. */
void trial_fill_unnormed_rows(Trial *trial, TrialRows *rows);

/* Uniform within `spread` of `middle`. */
TrialVector trial_vector(Trial *trial, int count, float middle, float spread);

/* The weights of a norm. */
TrialVector trial_norm(Trial *trial, int count);
Norm trial_norm_of(const Operands *operands, int vector);

/* Of RoPE over so many channels. */
TrialVector trial_frequencies(Trial *trial, int width);

/* They take a fair part of a softmax over a few dozen scores. */
TrialVector trial_sinks(Trial *trial, int heads);

/* Inputs of deviation 1 give outputs of about deviation `gain`. Each part of each expert takes its
 * NVFP4 scales from the next band, starting at `band`, and a global scale to make up for it. */
TrialMatrix trial_matrix(Trial *trial, MatrixShape shape, float gain, int band);

/* In BF16. */
TrialMatrix trial_identity_matrix(Trial *trial, int size);

/* Makes an FP4 matrix one whose scales were compressed, with some exceptions. */
void trial_give_bases(Trial *trial, TrialMatrix *matrix);
