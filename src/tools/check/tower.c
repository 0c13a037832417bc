/* The cases of a vision tower's ops, which here work on the step's own rows. */
#include "kernels/tower_ops.h"
#include "tools/check/trial.h"

typedef enum {
    UNPACK,
    POSITION,
    NORM,
    GELU,
    ROTATE,
    SURVEY,
    SPLICE,
} Kind;

static const struct {
    const char *name;
    const char *count;
    const char *variant;
} kinds[] = {
    {"unpack", "pixels a side", NULL},
    {"position", "entries a side", NULL},
    {"norm", NULL, "bias"},
    {"gelu", NULL, "tanh"},
    {"rotate", "heads", "norms"},
    {"survey", "heads", NULL},
    {"splice", "features", NULL},
};

enum {
    FRAMES = 2,
    IMAGE_ROWS = 14,
    IMAGE_COLUMNS = 122,
    FLOAT_IMAGE = 0, /* the vectors of a survey, of which a device takes one */
    ROUNDED_IMAGE = 1,
    FREQUENCIES = 2,
};

/* Of queries and keys alike. A few patches then decide a row, so that losing one shows. */
#define HEAD_DEVIATION 1.5F

typedef struct {
    CheckSize size;
    Kind kind;
    int width; /* of a row, or of a head */
    int count;
    bool is_variant;
    int patches;
} TowerCase;

static const TowerCase cases[] = {
    {CHECK_SMALL, UNPACK, 1536, .count = 16},
    {CHECK_SMALL, UNPACK, 1216, .count = 14},
    {CHECK_SMALL, POSITION, 1152, .count = 7},
    {CHECK_SMALL, NORM, 1152, .is_variant = true},
    {CHECK_SMALL, NORM, 64, .is_variant = false},
    {CHECK_SMALL, GELU, 4352, .is_variant = true},
    {CHECK_SMALL, GELU, 192, .is_variant = false},
    {CHECK_SMALL, ROTATE, 72, .count = 8},
    {CHECK_SMALL, ROTATE, 64, .count = 3, .is_variant = true},
    {CHECK_SMALL, ROTATE, 128, .count = 1, .is_variant = true},
    {CHECK_SMALL, SURVEY, 72, .count = 2, .patches = 132},
    {CHECK_SMALL, SURVEY, 64, .count = 3, .patches = 64},
    {CHECK_SMALL, SURVEY, 32, .count = 2, .patches = 4},
    {CHECK_MEDIUM, SURVEY, 128, .count = 1, .patches = 252},
    {CHECK_HUGE, SURVEY, 72, .count = 2, .patches = 8160},
    {CHECK_HUGE, SURVEY, 72, .count = 16, .patches = 400},
    {CHECK_SMALL, SPLICE, 2560, .count = 9},
};

static bool describe(Trial *trial, int index)
{
    if (index >= (int)COUNT_OF(cases)) {
        return false;
    }
    const TowerCase *recipe = &cases[index];
    trial->recipe = recipe;
    trial->size = recipe->size;
    buffer_printf(&trial->name, "tower's %s, width %d", kinds[recipe->kind].name, recipe->width);
    if (recipe->count > 0) {
        buffer_printf(&trial->name, ", %d %s", recipe->count, kinds[recipe->kind].count);
    }
    if (recipe->patches > 0) {
        buffer_printf(&trial->name, ", %d patches", recipe->patches);
    }
    trial_name_features(trial, recipe->is_variant, &kinds[recipe->kind].variant);
    return true;
}

static TrialRows filled_rows(Trial *trial, int width, bool float32, float deviation)
{
    TrialRows rows = {.width = width, .float32 = float32};
    trial_fill_rows(trial, &rows, deviation);
    return rows;
}

static TrialRows random_spots(Trial *trial)
{
    TrialRows spots = filled_rows(trial, TOWER_SPOT_WIDTH, true, 0);
    for (int row = 0; row < trial->row_count; row++) {
        trial_row(&spots, row)[0] = (float)random_below(&trial->random, IMAGE_ROWS);
        trial_row(&spots, row)[1] = (float)random_below(&trial->random, IMAGE_COLUMNS);
    }
    return spots;
}

/* ---- Each kind's program, and its data ---- */

static void run_unpack(Device *device, const void *context)
{
    const Operands *operands = context;
    const TowerCase *recipe = operands->trial->recipe;
    UnpackOp unpack = {
        .pixels = operands->inputs[0].data,
        .area = recipe->count * recipe->count,
        .frames = FRAMES,
        .mean = {122.8F, 116.7F, 104.1F},
        .deviation = {68.5F, 66.6F, 70.3F},
        .output = operands->outputs[0],
    };
    device->ops->tower->unpack(device, &unpack);
}

/* The pixels are the bytes of random floats. */
static void build_unpack(Trial *trial, const TowerCase *recipe)
{
    int bytes = TOWER_CHANNELS * recipe->count * recipe->count;
    trial->inputs[0] = filled_rows(trial, bytes / (int)sizeof(float), true, 1);
    trial->outputs[0].width = recipe->width;
    trial->run = run_unpack;
}

static void run_position(Device *device, const void *context)
{
    const Operands *operands = context;
    const TowerCase *recipe = operands->trial->recipe;
    PositionOp position = {operands->inputs[0],  IMAGE_ROWS,    IMAGE_COLUMNS,
                           operands->vectors[0], recipe->count, operands->outputs[0]};
    device->ops->tower->position(device, &position);
}

static void build_position(Trial *trial, const TowerCase *recipe)
{
    trial->inputs[0] = random_spots(trial);
    trial->vectors[0] = trial_vector(trial, recipe->count * recipe->count * recipe->width, 0, 1);
    trial->outputs[0] = filled_rows(trial, recipe->width, true, 1);
    trial->tolerance.rounded = trial->tolerance.float32;
    trial->run = run_position;
}

static void run_norm(Device *device, const void *context)
{
    const Operands *operands = context;
    NormOp norm = {operands->inputs[0],
                   {trial_norm_of(operands, 0), operands->vectors[1]},
                   operands->outputs[0]};
    device->ops->tower->norm(device, &norm);
}

static void build_norm(Trial *trial, const TowerCase *recipe)
{
    trial->inputs[0] = (TrialRows){.width = recipe->width, .float32 = true};
    trial_fill_unnormed_rows(trial, &trial->inputs[0]);
    for (int i = 0; i < trial->row_count * recipe->width; i += 2) { /* so that the mean counts */
        trial->inputs[0].values[i] = fabsf(trial->inputs[0].values[i]);
    }
    trial->vectors[0] = trial_norm(trial, recipe->width);
    if (recipe->is_variant) {
        trial->vectors[1] = trial_vector(trial, recipe->width, 0, 1);
    }
    trial->outputs[0].width = recipe->width;
    trial->run = run_norm;
}

static void run_gelu(Device *device, const void *context)
{
    const Operands *operands = context;
    const TowerCase *recipe = operands->trial->recipe;
    device->ops->tower->gelu(device, &(GeluOp){operands->outputs[0], recipe->is_variant});
}

static void build_gelu(Trial *trial, const TowerCase *recipe)
{
    trial->outputs[0] = filled_rows(trial, recipe->width, false, recipe->is_variant ? 4 : 1);
    trial->run = run_gelu;
}

static void run_rotate(Device *device, const void *context)
{
    const Operands *operands = context;
    const TowerCase *recipe = operands->trial->recipe;
    RotateOp rotate = {
        .qkv = operands->outputs[0],
        .heads = recipe->count,
        .query_norm = trial_norm_of(operands, 0),
        .key_norm = trial_norm_of(operands, 1),
        .spots = operands->inputs[0],
        .frequencies = operands->vectors[FREQUENCIES],
    };
    device->ops->tower->rotate(device, &rotate);
}

static void build_rotate(Trial *trial, const TowerCase *recipe)
{
    trial->inputs[0] = random_spots(trial);
    for (int i = 0; recipe->is_variant && i < 2; i++) {
        trial->vectors[i] = trial_norm(trial, recipe->width);
    }
    trial->vectors[FREQUENCIES] = trial_frequencies(trial, recipe->width / 2);
    trial->outputs[0] = filled_rows(trial, 3 * recipe->count * recipe->width, false,
                                    recipe->is_variant ? 0.01F : 1);
    trial->run = run_rotate;
}

static void run_survey(Device *device, const void *context)
{
    const Operands *operands = context;
    const TowerCase *recipe = operands->trial->recipe;
    Rows image = operands->inputs[0];
    image.data = operands->vectors[image.format == FORMAT_F32 ? FLOAT_IMAGE : ROUNDED_IMAGE];
    SurveyOp survey = {operands->inputs[0], image, recipe->patches, recipe->count,
                       operands->outputs[0]};
    device->ops->tower->survey(device, &survey);
}

static void build_survey(Trial *trial, const TowerCase *recipe)
{
    int width = 3 * recipe->count * recipe->width;
    int count = recipe->patches * width;
    trial->inputs[0] = filled_rows(trial, width, false, HEAD_DEVIATION);
    TrialVector image = trial_vector(trial, count, 0, 0);
    trial_fill(trial, image.values, count, HEAD_DEVIATION);
    trial->vectors[FLOAT_IMAGE] = image;
    trial->vectors[ROUNDED_IMAGE] = trial_vector(trial, count / 2, 0, 0);
    trial_encode_row(trial->vectors[ROUNDED_IMAGE].values, image.values,
                     (Rows){.width = count, .format = FORMAT_BF16});
    trial->outputs[0].width = recipe->count * recipe->width;
    trial->tolerance = (Tolerance){.float32 = 2e-5, .rounded = 1e-2};
    trial_skip_rows(trial, recipe->size == CHECK_HUGE ? 5 : 0);
    trial->run = run_survey;
}

static void run_splice(Device *device, const void *context)
{
    const Operands *operands = context;
    Rows features = {operands->vectors[0], operands->outputs[0].width, FORMAT_F32};
    device->ops->tower->splice(device, &(SpliceOp){features, operands->outputs[0]});
}

static void build_splice(Trial *trial, const TowerCase *recipe)
{
    for (int row = 0; row < trial->row_count; row++) {
        trial->rows[row].feature = (int)random_below(&trial->random, recipe->count + 1);
    }
    trial->vectors[0] = trial_vector(trial, recipe->count * recipe->width, 0, 1);
    trial->outputs[0] = filled_rows(trial, recipe->width, true, 1);
    trial->tolerance.rounded = trial->tolerance.float32;
    trial->run = run_splice;
}

static void build(Trial *trial)
{
    static void (*const builders[])(Trial *, const TowerCase *) = {
        build_unpack, build_position, build_norm,   build_gelu,
        build_rotate, build_survey,   build_splice,
    };
    const TowerCase *recipe = trial->recipe;
    trial_set_mixed_steps(trial);
    trial->tolerance = (Tolerance){.float32 = 2e-6, .rounded = 4e-3};
    builders[recipe->kind](trial, recipe);
}

const Suite tower_suite = {describe, build};
