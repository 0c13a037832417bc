/* Loads in two passes. The first finds every tensor and reads only the small ones, so that a folder
 * with a missing, misshapen or unexpected tensor is refused at once. The second, in
 * load_stream.c, sends the matrices to the device. */
#include <math.h>
#include <stdlib.h>

#include "base/memory.h"
#include "model/reader.h"
#include "weights/quantize.h"

static const char *const DRAFTER_TENSORS[] = {"mtp.*", "model.mtp.*", "model.language_model.mtp.*"};

/* A drafter may have copies of what it borrows from the model. DeepSeek's names for them are so
 * short that they must stand right under a layer, or at the top: its own heads have parts of the
 * same names. */
static const char *const BORROWED_TENSORS[] = {
    "*embed_tokens.*", "*lm_head.*",      "*.shared_head.head.*",
    "*emb.tok_emb.*",  "*.[0-9].embed.*", "*.[0-9].head.*",
    "embed.*",         "head.*",
};

enum {
    VISION_TOWER = 0, /* among the parts below; towers/read.c reads it */
};

/* Tensors that a checkpoint may hold, and that the language model does not need. */
static const struct {
    const char *patterns[3];
    const char *notice; /* or NULL */
} UNUSED_PARTS[] = {
    {{"model.visual.*", "visual.*"}, "the vision tower"},
    {{"audio_encoder.*", "speech_embeddings.*"}, "the audio tower"},
    /* RoPE's frequencies follow from the config, and the others are left over from training. */
    {{"*.rotary_emb.inv_freq", "*.ple_embedding.hashstats_*", "*.ple_embedding.token_lookup"},
     NULL},
};

static bool is_stored(const Reader *reader, const Weight *weight)
{
    return checkpoint_has_matrix(reader->checkpoint, weight_module(weight, (PartIndex){0}).text);
}

static bool are_same(const StoredRows *left, const StoredRows *right)
{
    size_t bytes = format_value_bytes(left->format, (size_t)left->rows * (size_t)left->columns);
    return left->format == right->format && memcmp(left->values, right->values, bytes) == 0;
}

/* A checkpoint may hold a tied matrix under either name, or under both. If those two differ, it was
 * trained or quantized untied, whatever its config says; transformers then keeps both too. */
static bool settle_tie(const Reader *reader, Weight *head, Error *error)
{
    Weight *embedding = head->tied_to;
    if (!embedding || !is_stored(reader, head)) {
        return true;
    }
    if (!is_stored(reader, embedding)) {
        embedding->spec.scope = head->spec.scope;
        embedding->spec.parts[0].name = head->spec.parts[0].name;
        return true;
    }
    StoredMatrix stored_head;
    StoredMatrix stored_embedding;
    if (!reader_find_rows(reader, head, (PartIndex){0}, 0, &stored_head, error) ||
        !reader_find_rows(reader, embedding, (PartIndex){0}, 0, &stored_embedding, error)) {
        return false;
    }
    if (!are_same(&stored_head.stored, &stored_embedding.stored)) {
        log_line(&reader->load->options->log, LOG_WARNING,
                 "tie_word_embeddings is true, but %s differs from %s: using both",
                 stored_head.name, stored_embedding.name);
        head->tied_to = NULL;
    }
    return true;
}

/* The tensors decide, but a config that says otherwise may belong to other weights. One warning is
 * enough, and one expert stands for all. */
static void cross_check(const Reader *reader, const Weight *weight, PartIndex index, Format stored,
                        bool *warned)
{
    const Load *load = reader->load;
    if (*warned || index.expert > 0 || !load_is_projection(weight, index.part) ||
        reader_shares_module(reader, weight)) {
        return;
    }
    char *module = checkpoint_stored_name(reader->checkpoint, weight_module(weight, index).text);
    Format said = recipe_format(load->recipe, module, FORMAT_BF16);
    bool goes_unsaid = load->recipe->method == RECIPE_MXFP4_EXPERTS && stored == FORMAT_FP8 &&
                       !format_is_quantized(said);
    if (said != stored && !goes_unsaid &&
        (format_is_quantized(said) || format_is_quantized(stored))) {
        log_line(&load->options->log, LOG_WARNING,
                 "%s is stored as %s, but the config says that it is %s: going by the tensors",
                 module, format_name(stored),
                 format_is_quantized(said) ? format_name(said) : "not quantized");
        *warned = true;
    }
    free(module);
}

/* A device can keep the scales compressed only if all of a weight's are. */
static void note_compression(MatrixShape *shape, int position, const CsfScales *csf)
{
    shape->has_bases = csf->codec && (position == 0 || shape->has_bases);
    shape->scale_exceptions += csf->codec ? csf_exception_count(csf) : 0;
}

static bool find_weight(const Reader *reader, Weight *weight, bool *warned, Error *error)
{
    for (int position = 0; position < weight_part_count(weight); position++) {
        PartIndex index = weight_part_at(weight, position);
        StoredMatrix found;
        if (!reader_find_rows(reader, weight, index, 0, &found, error)) {
            return false;
        }
        note_compression(&weight->shape, position, &found.compressed);
        cross_check(reader, weight, index, found.stored.format, warned);
        if (!load_choose_format(reader->load, weight, index, found.stored.format, error)) {
            return false;
        }
    }
    return load_goes_on(reader->load, error) &&
           (!weight->spec.biased || reader_load_biases(reader, weight, error));
}

/* Turns a vector's values as they are stored into those that the ops take. */
static bool convert_vector(const Vector *vector, float *values, Error *error)
{
    for (int index = 0; index < vector->count; index++) {
        if (vector->zero_centered) {
            values[index] += 1;
        } else if (vector->role == VECTOR_DECAY_RATE) {
            values[index] = -expf(values[index]);
        }
        if (!isfinite(values[index])) {
            return error_set(error, ERROR_INVALID, "tensor %s has a value that is far too large",
                             vector->name);
        }
    }
    return true;
}

static bool read_convolution(Checkpoint *checkpoint, const Vector *vector, float *values,
                             Error *error)
{
    int channels = vector->count / vector->taps;
    if (!vector->pieces || checkpoint_has(checkpoint, vector->name)) {
        return checkpoint_read_convolution(checkpoint, vector->name, channels, vector->taps, values,
                                           error);
    }
    int pieces = 1;
    while (vector->pieces[pieces]) {
        pieces++;
    }
    int width = channels / pieces;
    float *piece = memory_new((size_t)width * vector->taps, sizeof *piece);
    bool ok = true;
    for (int i = 0; ok && i < pieces; i++) {
        ok = checkpoint_read_convolution(checkpoint, vector->pieces[i], width, vector->taps, piece,
                                         error);
        for (int tap = 0; tap < vector->taps; tap++) {
            memcpy(values + tap * channels + i * width, piece + tap * width, width * sizeof *piece);
        }
    }
    free(piece);
    return ok;
}

static bool read_values(const Reader *reader, const Vector *vector, float *values, Error *error)
{
    Checkpoint *checkpoint = reader->checkpoint;
    if (vector->role == VECTOR_CONVOLUTION) {
        return read_convolution(checkpoint, vector, values, error);
    }
    if (vector->lines == 0) {
        return checkpoint_read_vector(checkpoint, vector->name, vector->count, values, error);
    }
    int width = vector->count / vector->lines;
    if (vector->planes > 0) {
        return checkpoint_read_planes(checkpoint, vector->name, vector->planes,
                                      vector->lines / vector->planes, width, values, error);
    }
    return vector->role == VECTOR_EXPERTS
               ? checkpoint_read_indices(checkpoint, vector->name, vector->lines, width,
                                         reader->load->blueprint->experts, values, error)
               : checkpoint_read_lines(checkpoint, vector->name, vector->lines, width, values,
                                       error);
}

static bool read_vector(const Reader *reader, Vector *vector, Error *error)
{
    float *values = memory_new(vector->count, sizeof *values);
    bool ok = read_values(reader, vector, values, error) && load_goes_on(reader->load, error) &&
              convert_vector(vector, values, error) &&
              load_vector(reader->load, vector, values, error);
    free(values);
    return ok;
}

static void note_skipping(const Reader *reader, const char *what, size_t tensors)
{
    if (tensors > 0 && what) {
        log_line(&reader->load->options->log, LOG_INFO, "skipping %s (%zu tensors)", what, tensors);
    }
}

static void skip_drafter(const Reader *reader)
{
    const Blueprint *blueprint = reader->load->blueprint;
    size_t skipped = 0;
    for (size_t i = 0; i < COUNT_OF(DRAFTER_TENSORS); i++) {
        skipped += checkpoint_skip(reader->checkpoint, DRAFTER_TENSORS[i]);
    }
    for (int i = 0; i < blueprint->drafter_layers; i++) {
        char *pattern = string_format("model.layers.%d.*", blueprint->layer_count + i);
        char *stored = checkpoint_stored_name(reader->checkpoint, pattern);
        skipped += checkpoint_skip(reader->checkpoint, stored);
        free(stored);
        free(pattern);
    }
    const ShippedDrafter *kind = blueprint->drafters;
    if (skipped == 0 || !kind || !reader->load->shipped) {
        note_skipping(reader, "the multi-token prediction layer", skipped);
        return;
    }
    while (kind->telltale && !checkpoint_has(reader->checkpoint, kind->telltale)) {
        kind++;
    }
    *reader->load->shipped = kind;
}

static void skip_all_but_drafter(const Reader *reader)
{
    if (reader->load->copies_from_model) {
        checkpoint_allow_spellings(reader->checkpoint, reader->load->blueprint->spellings);
    }
    char *stored = checkpoint_stored_name(reader->checkpoint, reader->load->drafter_tensors);
    checkpoint_skip_all_but(reader->checkpoint, stored);
    free(stored);
    for (size_t i = 0; i < COUNT_OF(BORROWED_TENSORS); i++) {
        checkpoint_skip(reader->checkpoint, BORROWED_TENSORS[i]);
    }
}

static void skip_unused_parts(const Reader *reader)
{
    for (size_t part = 0; part < COUNT_OF(UNUSED_PARTS); part++) {
        const char *const *patterns = UNUSED_PARTS[part].patterns;
        size_t skipped = 0;
        for (size_t i = 0; i < COUNT_OF(UNUSED_PARTS[part].patterns) && patterns[i]; i++) {
            skipped += checkpoint_skip(reader->checkpoint, patterns[i]);
        }
        if (part != VISION_TOWER || !reader->load->tower_follows) {
            note_skipping(reader, UNUSED_PARTS[part].notice, skipped);
        }
    }
    (reader->load->drafter_tensors ? skip_all_but_drafter : skip_drafter)(reader);
}

bool reader_find_all(const Reader *reader, Error *error)
{
    Blueprint *blueprint = reader->load->blueprint;
    skip_unused_parts(reader);
    checkpoint_allow_spellings(reader->checkpoint, blueprint->spellings);
    if (!reader->load->drafter_tensors && !settle_tie(reader, blueprint->head, error)) {
        return false;
    }
    load_place_embeddings(reader->load);
    bool warned = false;
    /* Embeddings on the host are held to the same shapes and formats as on the device. */
    for (Weight *weight = blueprint->parameters.weights; weight; weight = weight->next) {
        if (!weight->tied_to && !find_weight(reader, weight, &warned, error)) {
            return false;
        }
    }
    for (Vector *vector = blueprint->parameters.vectors; vector; vector = vector->next) {
        if (vector->role != VECTOR_COMPUTED && !read_vector(reader, vector, error)) {
            return false;
        }
    }
    for (HostTable *table = blueprint->parameters.tables; table; table = table->next) {
        if (!load_map_table(reader->load, table, reader->checkpoint, error)) {
            return false;
        }
    }
    return reader_find_cache_scales(reader, error) &&
           load_choose_narrowing(reader->load, reader->checkpoint, error) &&
           checkpoint_check_all_used(reader->checkpoint, error);
}

bool load_checkpoint(const Load *load, Error *error)
{
    Reader reader = {.load = load, .checkpoint = checkpoint_open(load->folder, error)};
    bool ok = reader.checkpoint && reader_find_all(&reader, error) &&
              (load->device->hollow || reader_stream_all(&reader, error));
    if (ok) {
        buffer_append_text(load->sources, checkpoint_fingerprint(reader.checkpoint));
        buffer_printf(load->sources, "quantizer %d\n", QUANTIZE_VERSION);
    }
    checkpoint_close(reader.checkpoint);
    return ok;
}
