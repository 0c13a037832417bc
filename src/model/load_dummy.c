/* Random weights for benchmarks, sized so that a step costs what it would in a trained model.
 *
 * The cost of a step depends on how many distinct experts its rows choose. If all weights are alike
 * in size, deep layers forget the token, the rows of a batch grow similar, and all choose the same
 * few experts. So here the embedding has size 1 and all branches together add about half of that:
 * routing then follows the token, and is uniform.
 *
 * But if the next token depended on the last one alone, greedy streams would soon fall into one
 * short cycle. So attention is sharp, as trained attention is: it brings in single earlier rows
 * rather than their mean, which is enough to change the likeliest token.
 *
 * Convolutions are small, so that the SiLU after them is nearly linear. Otherwise its positive mean
 * would give all rows a common part, and so their favourite experts. */
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "base/random.h"
#include "model/load.h"
#include "model/load_dummy.h"

#define BRANCHES_SIZE 0.5F  /* of all branches' outputs together */
#define QUERY_KEY_SIZE 2.0F /* attention scores have its square as their deviation */
#define LOGIT_SIZE 2.0F
#define NGRAM_SIZE 0.5F
#define CONVOLUTION_SIZE 0.05F /* of each tap */
/* With these, a layer's heads remember from about one position to about a thousand. */
#define FASTEST_DECAY_RATE 16.0F
#define LEAST_DECAY_BIAS (-9.0F)
#define DECAY_BIAS_RANGE 4.0F
/* Of compressed scales, about as in published checkpoints. */
#define NVFP4_EXCEPTION_RATE 0.004
#define MXFP4_EXCEPTION_RATE 0.001

static float deviation_of(const Blueprint *blueprint, const Weight *weight)
{
    float size_keeping = 1 / sqrtf((float)weight->spec.columns);
    switch (weight->spec.role) {
    case WEIGHT_EMBEDDING:
    case WEIGHT_HEAD:
        return 1;
    case WEIGHT_MIXER_IN:
        return size_keeping * QUERY_KEY_SIZE;
    case WEIGHT_NGRAM:
        return size_keeping * NGRAM_SIZE;
    case WEIGHT_OUT:
        return size_keeping * BRANCHES_SIZE / sqrtf(2 * (float)blueprint->layer_count);
    default:
        return size_keeping;
    }
}

/* A token's experts are distinct. */
static int listed_expert(const Blueprint *blueprint, int channel)
{
    uint64_t first = random_mix((uint64_t)(channel / blueprint->top_k));
    int stride = blueprint->experts / blueprint->top_k;
    uint64_t step = 1 + random_mix(first) % stride;
    return (int)((first % blueprint->experts + channel % blueprint->top_k * step) %
                 blueprint->experts);
}

static float vector_element(const Blueprint *blueprint, const Vector *vector, int channel)
{
    /* A gated residual halves what its norms give. */
    float branch_norm = blueprint->streams > 0 && !blueprint->mixes_streams ? 2 : 1;
    float place = (float)channel / (float)vector->count;
    switch (vector->role) {
    case VECTOR_NORM:
        return branch_norm;
    case VECTOR_HEAD_NORM:
        return QUERY_KEY_SIZE;
    case VECTOR_FINAL_NORM:
        /* The signs alternate, or a tied head would always predict the token that came in. */
        return branch_norm * (channel % 2 ? -LOGIT_SIZE : LOGIT_SIZE) /
               sqrtf((float)blueprint->hidden);
    case VECTOR_CONVOLUTION:
        return random_mix((uint64_t)channel) % 2 ? -CONVOLUTION_SIZE : CONVOLUTION_SIZE;
    case VECTOR_DECAY_RATE:
        return -powf(FASTEST_DECAY_RATE, place);
    case VECTOR_DECAY_BIAS:
        return LEAST_DECAY_BIAS + DECAY_BIAS_RANGE * place;
    case VECTOR_BIAS:
        return 0;
    case VECTOR_EXPERTS:
        return (float)listed_expert(blueprint, channel);
    default:
        return 1;
    }
}

static bool fill_vector(const Load *load, Vector *vector, Error *error)
{
    float *values = memory_new(vector->count, sizeof *values);
    for (int channel = 0; channel < vector->count; channel++) {
        values[channel] = vector_element(load->blueprint, vector, channel);
    }
    bool ok = load_vector(load, vector, values, error);
    free(values);
    return ok;
}

static bool choose_format(const Load *load, Weight *weight, Format plain, Error *error)
{
    /* Configs do not always list routers among what they exclude, and ModelOpt leaves them be. */
    WeightRole role = weight->spec.role;
    bool has_recipe = role != WEIGHT_EMBEDDING && role != WEIGHT_ROUTER && role != WEIGHT_INNER;
    for (int position = 0; position < weight_part_count(weight); position++) {
        PartIndex index = weight_part_at(weight, position);
        Format stored = plain;
        if (has_recipe) {
            stored = recipe_format(load->recipe, weight_module(weight, index).text, plain);
        }
        if (!load_choose_format(load, weight, index, stored, error)) {
            return false;
        }
    }
    return true;
}

static uint64_t stored_bytes(const MatrixShape *shape)
{
    size_t elements = matrix_elements(shape);
    return format_value_bytes(shape->format, elements) +
           format_scale_bytes(shape->format, elements);
}

void load_dummy_compress(MatrixShape *shape)
{
    double rate = shape->format == FORMAT_NVFP4 ? NVFP4_EXCEPTION_RATE : MXFP4_EXCEPTION_RATE;
    size_t scales = format_scale_bytes(shape->format, matrix_elements(shape));
    shape->has_bases = true;
    shape->scale_exceptions = (size_t)(rate * (double)scales);
}

/* Ranks must agree on a matrix that each holds whole, such as a router, and on no other. */
static uint64_t seed_for_rank(const Load *load, const Weight *weight, uint64_t seed)
{
    bool is_cut = weight->spec.parts[0].cut.count > 0 || weight->spec.column_cut.count > 0;
    return is_cut ? seed + ((uint64_t)load->blueprint->split.rank << 32) : seed;
}

static bool fill_weight(const Load *load, Weight *weight, uint64_t seed, Error *error)
{
    Device *device = load->device;
    if (weight_needs_bias(weight)) {
        /* Zeros: a bias is the same for every row, and would draw them to the same experts. */
        size_t bytes = (size_t)weight_bias_count(weight) * sizeof *weight->bias;
        weight->bias = device->methods->allocate(device, bytes, error);
        if (!weight->bias) {
            return false;
        }
    }
    if (load->recipe->says_csf && weight->spec.experts > 0 && format_is_fp4(weight->shape.format)) {
        load_dummy_compress(&weight->shape);
    }
    float deviation = deviation_of(load->blueprint, weight);
    return load_create_matrix(load, weight, error) &&
           (device->hollow ||
            device->methods->matrix_randomize(device, weight->matrix, seed, deviation, error));
}

/* What a lookup costs depends on the table's size, so an n-gram table in the folder is mapped. */
static bool fill_table(const Load *load, HostTable *table, Checkpoint *checkpoint, Error *error)
{
    buffer_printf(load->sources, "%s\n", table->module);
    if (checkpoint && table->constants && row_table_is_stored(checkpoint, table->module)) {
        buffer_append_text(load->sources, checkpoint_fingerprint(checkpoint));
        return load_map_table(load, table, checkpoint, error);
    }
    log_line(&load->options->log, LOG_INFO, "%s has no table here: its rows come from a hash",
             table->module);
    host_table_invent(table, load_table_output(load, table), (uint64_t)table->heads);
    return true;
}

static bool fill_tables(const Load *load, Error *error)
{
    HostTable *tables = load->blueprint->parameters.tables;
    Error absent;
    Checkpoint *checkpoint = tables ? checkpoint_open(load->folder, &absent) : NULL;
    if (tables && !checkpoint && absent.kind != ERROR_NOT_FOUND) {
        log_line(&load->options->log, LOG_WARNING, "%s", absent.message);
    }
    bool ok = true;
    for (HostTable *table = tables; ok && table; table = table->next) {
        ok = fill_table(load, table, checkpoint, error);
    }
    checkpoint_close(checkpoint);
    return ok;
}

bool load_dummy(const Load *load, Format plain, Error *error)
{
    Parameters *parameters = &load->blueprint->parameters;
    buffer_append_text(load->sources, "dummy\n");
    load_place_embeddings(load);
    if (!fill_tables(load, error)) {
        return false;
    }
    for (Vector *vector = parameters->vectors; vector; vector = vector->next) {
        if (vector->role != VECTOR_COMPUTED && !fill_vector(load, vector, error)) {
            return false;
        }
    }

    uint64_t total = 0;
    for (Weight *weight = parameters->weights; weight; weight = weight->next) {
        if (!weight_needs_format(weight)) {
            continue;
        }
        if (!choose_format(load, weight, plain, error)) {
            return false;
        }
        total += stored_bytes(&weight->shape);
    }
    if (!load_choose_narrowing(load, NULL, error)) {
        return false;
    }

    uint64_t done = 0;
    uint64_t seed = 0;
    for (Weight *weight = parameters->weights; weight; weight = weight->next) {
        seed += weight_needs_format(weight);
        if (!weight_needs_matrix(weight)) {
            continue;
        }
        if (!fill_weight(load, weight, seed_for_rank(load, weight, seed), error)) {
            return false;
        }
        done += stored_bytes(&weight->shape);
        log_progress(&load->options->log, LOAD_JOB, done, total);
    }
    return true;
}
