/* The cases of the MoE op. Rounding must not change a row's experts, so each input row is drawn
 * again until its last chosen expert is clear of the others. */
#include <math.h>
#include <stdlib.h>

#include "kernels/reference/reference.h"
#include "tools/check/trial.h"

enum {
    ROUTER = 0,
    GATE_UP = 1,
    DOWN = 2,
    SHARED_GATE_UP = 3,
    SHARED_DOWN = 4,
    NORM_WEIGHT = 0,
    DOWN_INPUT_SCALES = 1,
    ROUTER_BIAS = 2,
    GATE_UP_BIAS = 3,
    DOWN_BIAS = 4,
    CHOICE_BIAS = 5,
    EXPERTS_BY_TOKEN = 6,
    VOCABULARY = 50,
    MAX_DRAWS = 10000,
};

#define ROUTER_GAIN 1.5F
#define LOGIT_MARGIN 0.08F
#define STEEPEST_SCORE 0.32F /* of those that are not a softmax, against the logit */
#define WEIGHT_SCALE 2.5F
#define FAVOUR 3.0F
#define RESIDUAL_DEVIATION 0.1F /* about the size of what is added to it */

typedef enum {
    RENORMALIZED = 1 << 0,
    ADDED = 1 << 1,
    SAME_EXPERTS = 1 << 2, /* every row takes the last top_k */
    TIED = 1 << 3,         /* the router's second half repeats its first */
    TWICE = 1 << 4,        /* as two layers would */
    UNNORMED = 1 << 5,
    PREFILL_8 = 1 << 6,
    PREFILL_4 = 1 << 7,
    COMPRESSED = 1 << 8, /* the routed experts' scales */
    BIASED = 1 << 9,     /* with the activation of gpt-oss, and a low limit */
    /* These two scale the weights, and give a shared expert no gate. */
    SIGMOID = 1 << 10,
    ROOT_SOFTPLUS = 1 << 11,
    LISTED = 1 << 12,
} Feature;

static const char *const feature_names[] = {
    "renorm",    "add", "same", "ties",    "twice",         "no norm", "prefill 8",
    "prefill 4", "csf", "bias", "sigmoid", "root softplus", "listed",
};

typedef struct {
    CheckSize size;
    Format format;
    Format router_format;
    int experts;
    int top_k;
    int width;
    int hidden;
    unsigned features;
    int shared_hidden; /* 0 with no shared expert */
    Format shared_format;
} MoeCase;

static const MoeCase cases[] = {
    {CHECK_SMALL, FORMAT_NVFP4, FORMAT_BF16, 8, 2, 64, 64, .features = RENORMALIZED | ADDED},
    {CHECK_SMALL, FORMAT_BF16, FORMAT_BF16, 6, 1, 64, 64, .features = TIED},
    {CHECK_MEDIUM, FORMAT_F32, FORMAT_F32, 8, 2, 128, 64, .features = ADDED},
    {CHECK_MEDIUM, FORMAT_F16, FORMAT_F16, 8, 2, 64, 192, .features = RENORMALIZED},
    {CHECK_MEDIUM, FORMAT_MXFP4, FORMAT_BF16, 8, 8, 64, 64, .features = ADDED | TWICE},
    {CHECK_MEDIUM, FORMAT_NVFP4, FORMAT_NVFP4, 8, 2, 576, 64, .features = RENORMALIZED},
    {CHECK_MEDIUM, FORMAT_NVFP4, FORMAT_BF16, 128, 8, 128, 64, .features = RENORMALIZED | ADDED},
    {CHECK_MEDIUM, FORMAT_BF16, FORMAT_BF16, 128, 2, 128, 64, .features = ADDED},
    {CHECK_MEDIUM, FORMAT_MXFP4, FORMAT_BF16, 128, 3, 64, 128, .features = RENORMALIZED | TIED},
    {CHECK_LARGE, FORMAT_NVFP4, FORMAT_BF16, 128, 8, 256, 64,
     .features = RENORMALIZED | SAME_EXPERTS},
    {CHECK_HUGE, FORMAT_NVFP4, FORMAT_BF16, MOE_MAX_EXPERTS / 2, 10, 64, 64,
     .features = RENORMALIZED},
    {CHECK_HUGE, FORMAT_BF16, FORMAT_BF16, 60, MOE_MAX_TOP_K, 128, 64, .features = 0},
    {CHECK_HUGE, FORMAT_NVFP4, FORMAT_BF16, 4, 2, 2048, 192, .features = RENORMALIZED | ADDED},
    {CHECK_HUGE, FORMAT_NVFP4, FORMAT_BF16, 8, 2, 256, 768, .features = ADDED},
    {CHECK_HUGE, FORMAT_MXFP4, FORMAT_BF16, 5, 3, 64, 1216, .features = RENORMALIZED},
    {CHECK_SMALL, FORMAT_NVFP4, FORMAT_BF16, 6, 4, 64, 64, UNNORMED, 128, FORMAT_BF16},
    {CHECK_MEDIUM, FORMAT_BF16, FORMAT_BF16, 20, 2, 128, 128, ADDED, 64, FORMAT_NVFP4},
    {CHECK_MEDIUM, FORMAT_NVFP4, FORMAT_BF16, 32, 3, 64, 64, RENORMALIZED | ADDED, 64,
     FORMAT_NVFP4},
    {CHECK_MEDIUM, FORMAT_MXFP4, FORMAT_F32, 8, 2, 64, 64, .features = RENORMALIZED | UNNORMED},
    {CHECK_HUGE, FORMAT_NVFP4, FORMAT_BF16, 512, 10, 64, 64, RENORMALIZED | UNNORMED, 64,
     FORMAT_BF16},
    {CHECK_HUGE, FORMAT_BF16, FORMAT_BF16, 60, MOE_MAX_TOP_K, 128, 64, ADDED, 192, FORMAT_BF16},
    {CHECK_HUGE, FORMAT_NVFP4, FORMAT_BF16, 3, 1, 2560, 128, UNNORMED, 128, FORMAT_BF16},
    {CHECK_SMALL, FORMAT_FP8, FORMAT_BF16, 6, 2, 64, 64, RENORMALIZED, 64, FORMAT_MXFP8},
    {CHECK_MEDIUM, FORMAT_MXFP8, FORMAT_FP8, 20, 3, 192, 128, .features = ADDED},
    {CHECK_MEDIUM, FORMAT_MXFP4, FORMAT_BF16, 6, 3, 192, 128, .features = ADDED | PREFILL_8},
    {CHECK_LARGE, FORMAT_NVFP4, FORMAT_BF16, 20, 3, 64, 192, UNNORMED | PREFILL_8, 64,
     FORMAT_NVFP4},
    {CHECK_MEDIUM, FORMAT_NVFP4, FORMAT_BF16, 6, 3, 128, 192, .features = UNNORMED | PREFILL_4},
    {CHECK_MEDIUM, FORMAT_NVFP4, FORMAT_BF16, 6, 2, 576, 256, .features = ADDED | COMPRESSED},
    {CHECK_MEDIUM, FORMAT_MXFP4, FORMAT_BF16, 20, 3, 320, 192, .features = COMPRESSED},
    {CHECK_HUGE, FORMAT_NVFP4, FORMAT_BF16, 3, 1, 4352, 192, .features = COMPRESSED},
    {CHECK_HUGE, FORMAT_NVFP4, FORMAT_BF16, 6, 2, 576, 256, .features = COMPRESSED | PREFILL_8},
    {CHECK_HUGE, FORMAT_MXFP4, FORMAT_BF16, 6, 2, 320, 192, .features = COMPRESSED | PREFILL_8},
    {CHECK_HUGE, FORMAT_NVFP4, FORMAT_BF16, 6, 3, 320, 192,
     .features = UNNORMED | COMPRESSED | PREFILL_4},
    {CHECK_SMALL, FORMAT_MXFP4, FORMAT_BF16, 8, 3, 64, 64, .features = RENORMALIZED | BIASED},
    {CHECK_MEDIUM, FORMAT_MXFP4, FORMAT_F32, 20, 4, 128, 64, .features = ADDED | SIGMOID},
    {CHECK_MEDIUM, FORMAT_NVFP4, FORMAT_BF16, 18, 2, 64, 128, RENORMALIZED | UNNORMED | SIGMOID, 64,
     FORMAT_BF16},
    {CHECK_MEDIUM, FORMAT_BF16, FORMAT_BF16, 32, 6, 64, 64, RENORMALIZED | UNNORMED | ROOT_SOFTPLUS,
     64, FORMAT_FP8},
    {CHECK_SMALL, FORMAT_MXFP4, FORMAT_BF16, 8, 3, 64, 64,
     .features = RENORMALIZED | UNNORMED | ROOT_SOFTPLUS | LISTED},
    {CHECK_HUGE, FORMAT_NVFP4, FORMAT_BF16, 288, 2, 64, 64, RENORMALIZED | UNNORMED | SIGMOID, 64,
     FORMAT_NVFP4},
    {CHECK_HUGE, FORMAT_MXFP4, FORMAT_BF16, 4, 2, 2880, 128, .features = ADDED | BIASED},
};

static bool describe(Trial *trial, int index)
{
    if (index >= (int)COUNT_OF(cases)) {
        return false;
    }
    const MoeCase *recipe = &cases[index];
    trial->recipe = recipe;
    trial->size = recipe->size;
    buffer_printf(&trial->name, "moe %s top %d of %d, %d by %d", format_name(recipe->format),
                  recipe->top_k, recipe->experts, recipe->width, recipe->hidden);
    trial_name_features(trial, recipe->features, feature_names);
    if (recipe->shared_hidden > 0) {
        buffer_printf(&trial->name, ", shared %s", format_name(recipe->shared_format));
    }
    if (recipe->features & (PREFILL_8 | PREFILL_4)) {
        trial->narrowing_bits = recipe->features & PREFILL_8 ? 8 : 4;
    }
    return true;
}

static ScoreKind score_kind(const MoeCase *recipe)
{
    if (recipe->features & SIGMOID) {
        return SCORE_SIGMOID;
    }
    return recipe->features & ROOT_SOFTPLUS ? SCORE_ROOT_SOFTPLUS : SCORE_SOFTMAX;
}

static void run(Device *device, const void *context)
{
    const Operands *operands = context;
    const MoeCase *recipe = operands->trial->recipe;
    MoeOp op = {
        .input = {operands->inputs[0], trial_norm_of(operands, NORM_WEIGHT)},
        .router = operands->matrices[ROUTER],
        .router_bias = operands->vectors[ROUTER_BIAS],
        .score = score_kind(recipe),
        .choice_bias = operands->vectors[CHOICE_BIAS],
        .experts_by_token = operands->vectors[EXPERTS_BY_TOKEN],
        .tokens = operands->logs[0],
        .top_k = recipe->top_k,
        .weight_scale = score_kind(recipe) == SCORE_SOFTMAX ? 0.0F : WEIGHT_SCALE,
        .gate_up_bias = operands->vectors[GATE_UP_BIAS],
        .down_bias = operands->vectors[DOWN_BIAS],
        .renormalize = recipe->features & RENORMALIZED,
        .gate_up = operands->matrices[GATE_UP],
        .down = operands->matrices[DOWN],
        .shared_gate_up = operands->matrices[SHARED_GATE_UP],
        .shared_down = operands->matrices[SHARED_DOWN],
        .output = {operands->outputs[0], recipe->features & ADDED},
        .narrowing = {operands->trial->narrowing_bits, TRIAL_INPUT_SCALE},
        .down_input_scales = operands->vectors[DOWN_INPUT_SCALES],
    };
    if (recipe->features & LISTED) {
        device->ops->embed(device, &(EmbedOp){.tokens = op.tokens});
    }
    device->ops->moe(device, &op);
    if (recipe->features & TWICE) {
        device->ops->moe(device, &op);
    }
}

/* `matrices` takes the gated matrix, then the one down. */
static void make_experts(Trial *trial, TrialMatrix *matrices, Format format, int count, int hidden)
{
    const MoeCase *recipe = trial->recipe;
    int width = recipe->width;
    MatrixShape gate_up = {format, count, width, 2, {hidden, hidden}, .gated = true};
    MatrixShape down = {format, count, hidden, 1, {width}, .gated = false};
    if (recipe->features & BIASED) {
        gate_up.activation = (Activation){1.5F, 1.702F, 1.0F};
    }
    matrices[0] = trial_matrix(trial, gate_up, 1.0F, 0);
    matrices[1] = trial_matrix(trial, down, 1.0F, 3);
}

static void make_matrices(Trial *trial, const MoeCase *recipe)
{
    MatrixShape router = {recipe->router_format, 1, recipe->width, 1, {recipe->experts},
                          .gated = false};
    bool has_gate = recipe->shared_hidden > 0 && score_kind(recipe) == SCORE_SOFTMAX;
    if (has_gate) {
        router.part_rows[0] = ROUND_UP(recipe->experts, MATRIX_ROW_UNIT);
        router.part_rows[router.part_count++] = MATRIX_ROW_UNIT;
    }
    trial->matrices[ROUTER] = trial_matrix(trial, router, ROUTER_GAIN, 4);
    make_experts(trial, &trial->matrices[GATE_UP], recipe->format, recipe->experts, recipe->hidden);
    if (recipe->features & COMPRESSED) {
        trial_give_bases(trial, &trial->matrices[GATE_UP]);
        trial_give_bases(trial, &trial->matrices[DOWN]);
    }
    if (has_gate) {
        trial->matrices[ROUTER].parts[0].rows = recipe->experts;
        trial->matrices[ROUTER].parts[1].rows = 1;
    }
    if (recipe->shared_hidden > 0) {
        make_experts(trial, &trial->matrices[SHARED_GATE_UP], recipe->shared_format, 1,
                     recipe->shared_hidden);
    }
    if (recipe->features & TIED) {
        assert(!format_is_quantized(router.format));
        char *values = (char *)trial->matrices[ROUTER].parts->values;
        size_t half =
            format_value_bytes(router.format, (size_t)recipe->experts / 2 * recipe->width);
        memcpy(values + half, values, half);
    }
}

/* A token may list an expert twice. */
static void list_experts(Trial *trial, const MoeCase *recipe)
{
    TrialVector table = trial_vector(trial, VOCABULARY * recipe->top_k, 0.0F, 0.0F);
    for (int i = 0; i < table.count; i++) {
        table.values[i] = (float)random_below(&trial->random, recipe->experts);
    }
    for (int row = 0; row < trial->row_count; row++) {
        trial->rows[row].token = (int32_t)random_below(&trial->random, VOCABULARY);
    }
    trial->vectors[EXPERTS_BY_TOKEN] = table;
    trial->state_sizes = trial_token_log_sizes;
}

static void make_vectors(Trial *trial, const MoeCase *recipe)
{
    TrialVector *vectors = trial->vectors;
    if (recipe->features & BIASED) {
        vectors[ROUTER_BIAS] = trial_vector(trial, recipe->experts, 0.0F, 1.0F);
        vectors[GATE_UP_BIAS] =
            trial_vector(trial, recipe->experts * 2 * recipe->hidden, 0.0F, 1.0F);
        vectors[DOWN_BIAS] = trial_vector(trial, recipe->experts * recipe->width, 0.0F, 1.0F);
    }
    if (recipe->features & LISTED) {
        list_experts(trial, recipe);
    } else if (score_kind(recipe) != SCORE_SOFTMAX) {
        vectors[CHOICE_BIAS] = trial_vector(trial, recipe->experts, 0.0F, 0.3F);
    }
}

/* The router with the norm's weight folded in: [experts][width]. */
static float *unpack_router(Trial *trial, const MoeCase *recipe)
{
    const float *norm = trial->vectors[NORM_WEIGHT].values;
    float *router =
        arena_new(&trial->arena, (size_t)recipe->experts * recipe->width, sizeof *router);
    for (int expert = 0; expert < recipe->experts; expert++) {
        for (int i = 0; i < recipe->width; i++) {
            router[expert * recipe->width + i] =
                stored_element(trial->matrices[ROUTER].parts, expert, i) * (norm ? norm[i] : 1.0F);
        }
    }
    return router;
}

static float dot(const float *left, const float *right, int count)
{
    float sum = 0.0F;
    for (int i = 0; i < count; i++) {
        sum += left[i] * right[i];
    }
    return sum;
}

static int descending(const void *left, const void *right)
{
    return (*(const float *)left < *(const float *)right) -
           (*(const float *)left > *(const float *)right);
}

/* What an expert is chosen by. An error in the logit moves it no further than the logit. */
static float standing(const Trial *trial, int expert, float logit)
{
    const float *router_bias = trial->vectors[ROUTER_BIAS].values;
    const float *choice_bias = trial->vectors[CHOICE_BIAS].values;
    logit += router_bias ? router_bias[expert] : 0.0F;
    if (!choice_bias) {
        return logit;
    }
    double score = score_kind(trial->recipe) == SCORE_SIGMOID ? reference_sigmoid(logit)
                                                              : sqrt(reference_softplus(logit));
    return ((float)score + choice_bias[expert]) / STEEPEST_SCORE;
}

static bool routes_clearly(const Trial *trial, const float *router, const float *input)
{
    const MoeCase *recipe = trial->recipe;
    int width = recipe->width;
    float logits[MOE_MAX_EXPERTS];
    float size =
        recipe->features & UNNORMED ? 1.0F : sqrtf(dot(input, input, width) / (float)width);
    float least_favoured = INFINITY;
    for (int expert = 0; expert < recipe->experts; expert++) {
        logits[expert] = standing(trial, expert, dot(router + expert * width, input, width) / size);
        if (expert >= recipe->experts - recipe->top_k) {
            least_favoured = fminf(least_favoured, logits[expert]);
        }
    }
    qsort(logits, recipe->experts, sizeof *logits, descending);
    const float *last = &logits[recipe->top_k - 1];
    if ((recipe->features & SAME_EXPERTS) && *last != least_favoured) {
        return false;
    }
    /* With ties, top_k is odd and so splits a pair, which must be clear on both sides. */
    if (recipe->features & TIED) {
        return last[1] - last[2] > LOGIT_MARGIN &&
               (recipe->top_k == 1 || last[-1] - last[0] > LOGIT_MARGIN);
    }
    return recipe->top_k == recipe->experts || last[0] - last[1] > LOGIT_MARGIN;
}

static void draw_row(Trial *trial, const float *router, int row)
{
    const MoeCase *recipe = trial->recipe;
    int width = recipe->width;
    float *input = trial_row(&trial->inputs[0], row);
    int favoured = recipe->features & SAME_EXPERTS ? recipe->top_k : 0;
    int draws = 0;
    do {
        draws++;
        assert(draws < MAX_DRAWS);
        trial_fill_row(trial, &trial->inputs[0], row, 1.0F);
        for (int expert = recipe->experts - favoured; expert < recipe->experts; expert++) {
            for (int i = 0; i < width; i++) {
                input[i] += FAVOUR * router[expert * width + i];
            }
        }
    } while (!routes_clearly(trial, router, input));
    /* The norm undoes this. */
    for (int i = 0; !(recipe->features & UNNORMED) && i < width; i++) {
        input[i] *= (float)(1 + row % 7);
    }
}

static void build(Trial *trial)
{
    const MoeCase *recipe = trial->recipe;
    trial_set_mixed_steps(trial);
    make_matrices(trial, recipe);
    make_vectors(trial, recipe);
    bool normed = !(recipe->features & UNNORMED);
    if (normed) {
        trial->vectors[NORM_WEIGHT] = trial_norm(trial, recipe->width);
    }

    trial->inputs[0] = (TrialRows){.width = recipe->width, .float32 = normed};
    trial->outputs[0] = (TrialRows){.width = recipe->width, .float32 = true};
    trial_fill_rows(trial, &trial->inputs[0], 1.0F);
    const float *router = unpack_router(trial, recipe);
    for (int row = 0; row < trial->row_count; row++) {
        draw_row(trial, router, row);
    }
    if (recipe->features & ADDED) {
        trial_fill_rows(trial, &trial->outputs[0], RESIDUAL_DEVIATION);
    }
    trial->run = run;
    trial->tolerance = (Tolerance){.float32 = 2e-5, .rounded = 6e-2};
    if (trial->narrowing_bits) {
        /* Two right sums may lie on both sides of a rounding's edge, and are then a whole step
         * apart. The linear cases hold the arithmetic more tightly. */
        double step = trial->narrowing_bits == 8 ? 6e-2 : 15e-2;
        trial->tolerance = (Tolerance){.float32 = step / 3, .rounded = step};
    }
    if (trial->narrowing_bits == 4) {
        trial->vectors[DOWN_INPUT_SCALES] =
            trial_vector(trial, recipe->experts, 2 * TRIAL_INPUT_SCALE, TRIAL_INPUT_SCALE);
    }
}

const Suite moe_suite = {describe, build};
