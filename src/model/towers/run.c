/* A tower's memory, and its forward pass. */
#include <stdlib.h>

#include "model/towers/tower.h"

/* ---- Memory ---- */

static int output_width(const Weight *weight)
{
    return matrix_output_width(&weight->shape);
}

typedef struct {
    Rows *rows;
    size_t bytes;
} Need;

enum {
    NEED_COUNT = sizeof(TowerMemory) / sizeof(Rows),
};

static Need need(Rows *rows, size_t count, int width, Format format)
{
    rows->width = width;
    rows->format = format;
    return (Need){rows, format_value_bytes(format, count * width)};
}

static void list_needs(const Tower *tower, const Device *device, StepCounts limits,
                       TowerMemory *memory, Need *needs)
{
    Format format = device->activation_format;
    int group = tower_token_patches(tower);
    size_t patches = (size_t)limits.image_tokens * group;
    int narrow = MAX(group * tower->width, tower->feature_width);
    int wide = group * MAX(output_width(tower->layers->up), tower->patch_embedding->shape.columns);
    wide = MAX(wide, MAX(output_width(tower->merger_up), tower->feature_width));
    *needs++ = need(&memory->residual, patches, tower->width, FORMAT_F32);
    *needs++ = need(&memory->qkv, patches, 3 * tower->width, format);
    *needs++ =
        need(&memory->features, step_most_features(limits), tower->feature_width, FORMAT_F32);
    *needs++ =
        need(&memory->spots, (size_t)limits.piece_tokens * group, TOWER_SPOT_WIDTH, FORMAT_F32);
    *needs++ = need(&memory->narrow, limits.piece_tokens, narrow, format);
    *needs = need(&memory->wide, limits.piece_tokens, wide, format);
}

size_t tower_memory_bytes(const Tower *tower, const Device *device, StepCounts limits)
{
    TowerMemory unused;
    Need needs[NEED_COUNT];
    list_needs(tower, device, limits, &unused, needs);
    size_t bytes = 0;
    for (int i = 0; i < NEED_COUNT; i++) {
        bytes += needs[i].bytes;
    }
    return bytes;
}

static void release_memory(Tower *tower, Device *device)
{
    TowerMemory *memory = &tower->memory;
    Rows *all[NEED_COUNT] = {&memory->residual, &memory->qkv,    &memory->features,
                             &memory->spots,    &memory->narrow, &memory->wide};
    for (int i = 0; i < NEED_COUNT; i++) {
        device->methods->release(device, all[i]->data);
        all[i]->data = NULL;
    }
}

void tower_size_rows(Tower *tower, Device *device, StepCounts limits)
{
    Need unused[NEED_COUNT];
    release_memory(tower, device);
    list_needs(tower, device, limits, &tower->memory, unused);
}

bool tower_reserve(Tower *tower, Device *device, StepCounts limits, Error *error)
{
    Need needs[NEED_COUNT];
    list_needs(tower, device, limits, &tower->memory, needs);
    for (int i = 0; i < NEED_COUNT; i++) {
        needs[i].rows->data = device->methods->allocate(device, needs[i].bytes, error);
        if (!needs[i].rows->data) {
            return false;
        }
    }
    return true;
}

void tower_free(Tower *tower, Device *device)
{
    if (tower) {
        release_memory(tower, device);
        parameters_free(&tower->blueprint.parameters, device);
        free(tower);
    }
}

/* ---- The forward pass ---- */

/* A piece while it runs. */
typedef struct {
    const Tower *tower;
    Device *device;
    const TowerOps *ops;
    TowerWork work;
    Rows residual; /* these two start at its first patch */
    Rows qkv;
} Piece;

static Rows rows_from(Rows rows, int first)
{
    if (first > 0) {
        rows.data = (char *)rows.data + format_value_bytes(rows.format, (size_t)first * rows.width);
    }
    return rows;
}

static Rows with_width(Rows rows, int width)
{
    return (Rows){rows.data, width, rows.format};
}

static void project(const Piece *piece, const Weight *weight, Rows input, Output output)
{
    LinearOp linear = weight_linear(weight, (Input){.rows = input}, output);
    piece->device->ops->linear(piece->device, &linear);
}

static Rows project_wide(const Piece *piece, const Weight *weight, Rows input)
{
    Rows wide = with_width(piece->tower->memory.wide, output_width(weight));
    project(piece, weight, input, (Output){.rows = wide});
    return wide;
}

static Rows normalize(const Piece *piece, TowerNorm norm, Rows input)
{
    NormOp op = {
        .input = input,
        .norm = {vector_norm(norm.weight), vector_values(norm.bias)},
        .output = with_width(piece->tower->memory.narrow, input.width),
    };
    piece->ops->norm(piece->device, &op);
    return op.output;
}

static Rows widen(const Piece *piece, const Weight *up, Rows input, bool uses_tanh)
{
    Rows wide = project_wide(piece, up, input);
    if (!up->spec.gated) {
        piece->ops->gelu(piece->device, &(GeluOp){wide, uses_tanh});
    }
    return wide;
}

static void embed_patches(const Piece *piece)
{
    const Tower *tower = piece->tower;
    const ImageSettings *settings = &tower->info.settings;
    UnpackOp unpack = {
        .pixels = piece->work.pixels,
        .area = tower->patch_size * tower->patch_size,
        .frames = tower->frames,
        .output = with_width(tower->memory.wide, tower->patch_embedding->shape.columns),
    };
    memcpy(unpack.mean, settings->mean, sizeof unpack.mean);
    memcpy(unpack.deviation, settings->deviation, sizeof unpack.deviation);
    piece->ops->unpack(piece->device, &unpack);
    project(piece, tower->patch_embedding, unpack.output, (Output){.rows = piece->residual});
    if (tower->positions) {
        PositionOp position = {
            .spots = tower->memory.spots,
            .rows = piece->work.piece.rows,
            .columns = piece->work.piece.columns,
            .table = tower->positions->values,
            .side = tower->position_side,
            .output = piece->residual,
        };
        piece->ops->position(piece->device, &position);
    }
}

static void open_layer(const Piece *piece, const TowerLayer *layer)
{
    const Tower *tower = piece->tower;
    Rows normed = normalize(piece, layer->before_attention, piece->residual);
    project(piece, layer->qkv, normed, (Output){.rows = piece->qkv});
    RotateOp rotate = {
        .qkv = piece->qkv,
        .heads = tower->heads,
        .query_norm = vector_norm(layer->query_norm),
        .key_norm = vector_norm(layer->key_norm),
        .spots = tower->memory.spots,
        .frequencies = tower->frequencies->values,
    };
    piece->ops->rotate(piece->device, &rotate);
}

static void close_layer(const Piece *piece, const TowerLayer *layer)
{
    const Tower *tower = piece->tower;
    Output onto_residual = {piece->residual, .add = true};
    SurveyOp survey = {
        .qkv = piece->qkv,
        .image = tower->memory.qkv,
        .patches = piece->work.piece.rows * piece->work.piece.columns,
        .heads = tower->heads,
        .output = with_width(tower->memory.narrow, tower->width),
    };
    piece->ops->survey(piece->device, &survey);
    project(piece, layer->attention_out, survey.output, onto_residual);

    Rows normed = normalize(piece, layer->before_mlp, piece->residual);
    project(piece, layer->down, widen(piece, layer->up, normed, tower->uses_tanh), onto_residual);
}

/* A token's patches are neighbours, so their rows side by side are the token's row. */
static void merge(const Piece *piece)
{
    const Tower *tower = piece->tower;
    Output features = {.rows = rows_from(tower->memory.features, piece->work.piece.first_feature)};
    Rows normed = normalize(piece, tower->final_norm, piece->residual);
    piece->ops->leave(piece->device);
    piece->ops->enter(piece->device, 1);
    Rows tokens = with_width(normed, tower_token_patches(tower) * tower->width);
    if (tower->downsample) {
        project(piece, tower->projection, project_wide(piece, tower->downsample, tokens), features);
        tokens = normalize(piece, tower->projection_norm, features.rows);
        piece->ops->gelu(piece->device, &(GeluOp){.rows = tokens});
    }
    project(piece, tower->merger_down, widen(piece, tower->merger_up, tokens, false), features);
}

static void run_stage(const Piece *piece, int stage)
{
    const Tower *tower = piece->tower;
    if (stage == 0) {
        embed_patches(piece);
    }
    if (stage == tower->info.stages - 1) {
        merge(piece);
    } else {
        (stage % 2 == 0 ? open_layer : close_layer)(piece, &tower->layers[stage / 2]);
    }
}

void tower_run(const Tower *tower, Device *device)
{
    const TowerOps *ops = device->ops->tower;
    TowerWork work = ops->work(device);
    if (work.piece.stages == 0) {
        return;
    }
    int first_patch = work.piece.first_token * tower_token_patches(tower);
    Piece piece = {
        .tower = tower,
        .device = device,
        .ops = ops,
        .work = work,
        .residual = rows_from(tower->memory.residual, first_patch),
        .qkv = rows_from(tower->memory.qkv, first_patch),
    };
    ops->enter(device, tower_token_patches(tower));
    ops->locate(device, &(LocateOp){first_patch, work.piece.columns, tower->merge_size,
                                    tower->memory.spots});
    int end = MIN(work.piece.first_stage + work.piece.stages, tower->info.stages);
    for (int stage = work.piece.first_stage; stage < end; stage++) {
        run_stage(&piece, stage);
    }
    ops->leave(device);
}

void tower_splice(const Tower *tower, const Pass *pass)
{
    SpliceOp splice = {tower->memory.features, pass->residual};
    pass->device->ops->tower->splice(pass->device, &splice);
}
