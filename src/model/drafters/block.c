#include "model/drafters/block.h"

#include "model/blocks/blocks.h"
#include "model/forward.h"

enum {
    TAPPED,
    BLOCK_LOGITS,
    NORMED, /* a convolution's input, and later the state that a draft is drawn from */
    OFFSETS,
    CONVOLVED,
    UNCONVOLVED, /* a branch's output */
    CODES,
    CONFIDENCES,
}; /* the buffers */

static Rows buffer(const BlockDrafter *block, int name)
{
    return block->drafter.buffers[name].rows;
}

/* ---- The context ---- */

/* Of Qwen's streams it takes the mixture that the next block reads. */
static void tap(const Drafter *drafter, const Pass *pass, int layer, Input next)
{
    const BlockDrafter *block = (const BlockDrafter *)drafter;
    int hidden = pass->residual.width;
    Rows rows = block->taps_mean ? pass->streams : next.rows;
    for (int i = 0; i < block->tap_count; i++) {
        PlaceOp place = {
            .input = {.rows = rows},
            .piece = {0, hidden},
            .pieces = rows.width / hidden,
            .output = buffer(block, TAPPED),
            .first_column = i * hidden,
        };
        if (block->taps[i] == layer) {
            draft_ops(pass)->place(pass->device, &place);
        }
    }
}

static void store_context(const BlockDrafter *block, const Pass *pass)
{
    const Blueprint *blueprint = &block->drafter.blueprint;
    drafter_project(pass, block->context_projection, (Input){.rows = buffer(block, TAPPED)},
                    (Output){.rows = pass->residual});
    Input context = {pass->residual, vector_norm(block->context_norm)};
    for (int index = 0; index < blueprint->layer_count; index++) {
        forward_context(&blueprint->layers[index], pass, context);
    }
}

/* ---- The block ---- */

/* `side` is 0 before a branch, and 1 after it. */
static ConvolveOp describe_side(const BlockDrafter *block, const BlockConvolution *convolution,
                                int side)
{
    Rows offsets = buffer(block, OFFSETS);
    return (ConvolveOp){
        .input = buffer(block, side == 0 ? NORMED : UNCONVOLVED),
        .base = convolution->base->values + side * convolution->base->count / 2,
        .offsets = offsets,
        .first_offset = side * offsets.width / 2,
        .taps = block->convolution_taps,
        .group = block->convolution_group,
        .output = {.rows = buffer(block, CONVOLVED)},
    };
}

static void run_convolved(const BlockDrafter *block, const Pass *pass, int index, int half)
{
    const Layer *layer = &block->drafter.blueprint.layers[index];
    const BlockConvolution *convolution = &block->convolutions[2 * index + half];
    Branch branch = residual_open(half == 0 ? layer->before_mixer : layer->before_ffn, pass);
    ConvolveOp before = describe_side(block, convolution, 0);
    ConvolveOp after = describe_side(block, convolution, 1);
    after.output = branch.output;

    drafter_place(pass, branch.input, before.input, 0);
    drafter_project(pass, convolution->offsets, branch.input, (Output){.rows = before.offsets});
    draft_ops(pass)->convolve(pass->device, &before);
    Branch inner = {.input = {.rows = before.output.rows}, .output = {.rows = after.input}};
    (half == 0 ? forward_mix : forward_feed)(layer, pass, inner);
    draft_ops(pass)->convolve(pass->device, &after);
}

/* Returns the state that the heads read. */
static Input run_block(const BlockDrafter *block, const Pass *model_pass)
{
    const Blueprint *blueprint = &block->drafter.blueprint;
    Pass own_pass = *model_pass;
    own_pass.logits = buffer(block, BLOCK_LOGITS);
    const Pass *pass = &own_pass;

    PassOp open = {PASS_BLOCK, block->mask_token, .anchor_drafts = block->anchor_drafts};
    draft_ops(pass)->pass(pass->device, &open);
    forward_embed(blueprint, pass);
    if (block->mask_vector) {
        draft_ops(pass)->mask(pass->device, &(MaskOp){block->mask_vector->values, pass->residual});
    }
    for (int index = 0; index < blueprint->layer_count; index++) {
        if (block->convolutions) {
            run_convolved(block, pass, index, 0);
            run_convolved(block, pass, index, 1);
        } else {
            forward_layer(&blueprint->layers[index], pass);
        }
    }
    Input last = forward_head(blueprint, pass);
    return block->rated_state ? residual_open(block->rated_state, pass).input : last;
}

/* ---- One draft ---- */

static void select_candidates(const BlockDrafter *block, const Pass *pass)
{
    Rows state = pass_scratch(pass, 0, pass->residual.width);
    SelectOp select = {
        .logits = pass->logits,
        .codes = buffer(block, CODES),
        .gates = pass_scratch_floats(pass, state.width, buffer(block, CODES).width),
        .successors = block->successors->matrix,
        .candidates = block->candidates,
    };
    drafter_place(pass, (Input){.rows = buffer(block, NORMED)}, state, 0);
    drafter_project(pass, block->gates, (Input){.rows = state}, (Output){.rows = select.gates});
    draft_ops(pass)->select(pass->device, &select);
}

static void add_markov_bias(const BlockDrafter *block, const Pass *pass)
{
    Rows codes = pass_scratch(pass, 0, buffer(block, CODES).width);
    drafter_place(pass, (Input){.rows = buffer(block, CODES)}, codes, 0);
    drafter_project(pass, block->code_logits, (Input){.rows = codes},
                    (Output){pass->logits, .add = true});
}

static void rate(const BlockDrafter *block, const Pass *pass)
{
    int hidden = pass->residual.width;
    Rows both = pass_scratch(pass, 0, block->confidence->shape.columns);
    drafter_place(pass, (Input){.rows = buffer(block, NORMED)}, both, 0);
    if (both.width > hidden) {
        drafter_place(pass, (Input){.rows = buffer(block, CODES)}, both, hidden);
    }
    drafter_project(pass, block->confidence, (Input){.rows = both},
                    (Output){.rows = buffer(block, CONFIDENCES)});
}

/* Logging the token before each draft also lets the penalties see it. */
static void draw(const BlockDrafter *block, const Pass *pass)
{
    EmbedOp look_up = {
        .table = block->codes ? block->codes->matrix : NULL,
        .tokens = pass_log(pass, pass->token_log),
        .output = buffer(block, CODES),
    };
    pass->device->ops->embed(pass->device, &look_up);
    if (block->successors) {
        select_candidates(block, pass);
    }
    if (block->code_logits) {
        add_markov_bias(block, pass);
    }
    if (block->confidence) {
        rate(block, pass);
    }
    forward_sample(pass);
}

static void run(const Drafter *drafter, const Pass *pass, Input last)
{
    (void)last;
    const BlockDrafter *block = (const BlockDrafter *)drafter;
    store_context(block, pass);
    PassOp next = {
        .kind = PASS_ONE,
        .state = {run_block(block, pass), buffer(block, NORMED)},
        .logits = {{.rows = buffer(block, BLOCK_LOGITS)}, pass->logits},
        .confidences = buffer(block, CONFIDENCES),
    };
    for (int draft = 0; draft < drafter->drafts; draft++) {
        draft_ops(pass)->pass(pass->device, &next);
        draw(block, pass);
    }
    next.kind = PASS_END;
    draft_ops(pass)->pass(pass->device, &next);
}

static const DrafterMethods METHODS = {.tap = tap, .run = run};

/* ---- Declaring ---- */

static void read_taps(BlockDrafter *block, const Config *config, const char *key, int layers)
{
    size_t count = config_count(config, key);
    if (count == 0 || count > BLOCK_MAX_TAPS) {
        config_refuse(config, "%s must list from 1 to %d of the model's layers", key,
                      BLOCK_MAX_TAPS);
    }
    block->tap_count = (int)MIN(MAX(count, 1), BLOCK_MAX_TAPS);
    for (int i = 0; i < block->tap_count && !config_failed(config); i++) {
        block->taps[i] = config_int_at(config, key, i);
        if (block->taps[i] < 0 || block->taps[i] >= layers) {
            config_refuse(config,
                          "%s has %d, but the model has %d layers: use this model's drafter", key,
                          block->taps[i], layers);
        }
    }
}

BlockDrafter *block_new(const Blueprint *model, const BlockSpec *spec)
{
    BlockDrafter *block =
        drafter_new(sizeof *block, model, spec->layer_scope, (Extent){0, spec->layers});
    Drafter *drafter = &block->drafter;
    Blueprint *blueprint = &drafter->blueprint;
    blueprint->norm_epsilon = spec->norm_epsilon;
    blueprint->zero_centered_norms = false;
    blueprint->split.team = 1;
    read_taps(block, spec->taps_config, spec->taps_key, model->layer_count);
    block->taps_mean = model->mixes_streams;

    int hidden = model->hidden;
    int tapped = block->tap_count * hidden;
    block->context_projection =
        inner_declare(blueprint, spec->context_scope, spec->projection, hidden, tapped);
    block->context_norm =
        norm_declare(blueprint, VECTOR_NORM, spec->context_scope, spec->norm, hidden);

    drafter->methods = &METHODS;
    drafter->name = "dflash";
    drafter->buffers[TAPPED] = (DraftBuffer){{.width = tapped}, true, .is_for_step = true};
    drafter->buffers[BLOCK_LOGITS].rows.width = model->vocabulary;
    drafter->buffers[NORMED].rows.width = hidden;
    return block;
}

void block_declare_convolutions(BlockDrafter *block, int taps, int group)
{
    static const char *const MODULES[] = {"attention_conv", "mlp_conv"};
    Blueprint *blueprint = &block->drafter.blueprint;
    Parameters *parameters = &blueprint->parameters;
    int hidden = blueprint->hidden;
    int offsets = 2 * taps * hidden / group;
    block->convolution_taps = taps;
    block->convolution_group = group;
    block->convolutions = arena_new(&parameters->arena, 2 * (size_t)blueprint->layer_count,
                                    sizeof *block->convolutions);
    for (int i = 0; i < 2 * blueprint->layer_count; i++) {
        const char *scope =
            parameters_name(parameters, blueprint->layers[i / 2].scope, MODULES[i % 2]);
        Vector *base = parameters_add_vector(parameters, VECTOR_SCALE, scope, "base_kernel",
                                             2 * taps * hidden);
        base->planes = 2;
        base->lines = 2 * taps;
        block->convolutions[i] = (BlockConvolution){
            base, inner_declare(blueprint, scope, "kernel_projection", offsets, hidden)};
    }
    DraftBuffer *buffers = block->drafter.buffers;
    buffers[OFFSETS].rows.width = offsets;
    buffers[CONVOLVED] = (DraftBuffer){.rows.width = hidden, .is_activation = true};
    buffers[UNCONVOLVED].rows.width = hidden;
}

/* Every rank has all of it. */
static const Weight *declare_codes(BlockDrafter *block, const char *scope, const char *name,
                                   int rank)
{
    Blueprint *blueprint = &block->drafter.blueprint;
    WeightSpec table = {
        .role = WEIGHT_EMBEDDING,
        .scope = scope,
        .parts = {{.name = name, .rows = blueprint->vocabulary}},
        .columns = rank,
    };
    block->drafter.buffers[CODES].rows.width = rank;
    block->drafter.scratch_width = blueprint->hidden + 2 * rank;
    return parameters_add_weight(&blueprint->parameters, &table);
}

void block_declare_selector(BlockDrafter *block, int rank, int candidates)
{
    const char *scope = "candidate_selector";
    Blueprint *blueprint = &block->drafter.blueprint;
    block->codes = declare_codes(block, scope, "predecessor_codebook", rank);
    block->successors = declare_codes(block, scope, "successor_codebook", rank);
    block->gates = inner_declare(blueprint, scope, "hidden_projection", rank, blueprint->hidden);
    block->candidates = candidates;
}

void block_declare_markov(BlockDrafter *block, const char *scope, int rank)
{
    Blueprint *blueprint = &block->drafter.blueprint;
    block->codes = declare_codes(block, scope, "markov_head.markov_w1", rank);
    block->code_logits =
        inner_declare(blueprint, scope, "markov_head.markov_w2", blueprint->vocabulary, rank);
    block->drafter.name = "dspark";
}

void block_declare_confidence(BlockDrafter *block, const char *scope, bool reads_code, bool biased)
{
    Blueprint *blueprint = &block->drafter.blueprint;
    int columns = blueprint->hidden + (reads_code ? block->codes->shape.columns : 0);
    Weight *confidence = inner_declare(blueprint, scope, "confidence_head.proj", 1, columns);
    confidence->spec.biased = biased;
    block->confidence = confidence;
    block->drafter.buffers[CONFIDENCES].rows.width = 1;
}
