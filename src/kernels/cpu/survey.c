/* A tower's attention. A task takes one head of a block of rows, and walks the image's patches a
 * span at a time with the softmax kept running. It copies each span into panels (see routines.h):
 * for the keys a patch is a panel's row, and for the values a channel is. */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/floats.h"

enum {
    BLOCK_ROWS = 256, /* many, as the copy of a span misses the caches */
    SPAN = 64,
    MOST = TOWER_MAX_HEAD_WIDTH,
};

/* A thread's own. */
typedef struct {
    float keys[SPAN * MOST];   /* [patch / 16][channel][patch % 16] */
    float values[SPAN * MOST]; /* [channel / 16][patch][channel % 16] */
    float queries[BLOCK_ROWS][MOST];
    float scores[BLOCK_ROWS][SPAN];
    float sums[BLOCK_ROWS][MOST];
    float highest[BLOCK_ROWS];
    float totals[BLOCK_ROWS];
} Desk;

typedef struct {
    const CpuDevice *cpu;
    const SurveyOp *op;
    int width;
    Desk *desks;
} Survey;

static void start_rows(const Survey *survey, Desk *desk, Extent rows, int head)
{
    memset(desk, 0, sizeof *desk);
    float scale = 1 / sqrtf((float)survey->width);
    for (int row = 0; row < rows.count; row++) {
        const float *query = row_at(survey->op->qkv, rows.first + row) + head * survey->width;
        for (int i = 0; i < survey->width; i++) {
            desk->queries[row][i] = query[i] * scale;
        }
        desk->highest[row] = -INFINITY;
    }
}

static void copy_span(const Survey *survey, Desk *desk, Extent patches, int head)
{
    const SurveyOp *op = survey->op;
    int width = survey->width;
    for (int patch = 0; patch < patches.count; patch++) {
        const float *key = row_at(op->image, patches.first + patch) + (op->heads + head) * width;
        const float *value = key + op->heads * width;
        float *keys = desk->keys + patch / PANEL_ROWS * width * PANEL_ROWS + patch % PANEL_ROWS;
        for (int i = 0; i < width; i++) {
            keys[i * PANEL_ROWS] = key[i];
        }
        for (int i = 0; i < width; i += PANEL_ROWS) {
            memcpy(desk->values + i * SPAN + patch * PANEL_ROWS, value + i,
                   MIN(PANEL_ROWS, width - i) * sizeof *value);
        }
    }
}

/* Turns a row's scores into weights, and rescales what it has summed so far. */
static void weigh(const Survey *survey, Desk *desk, int row, int patches)
{
    const Routines *routines = survey->cpu->routines;
    float *scores = desk->scores[row];
    float highest = fmaxf(desk->highest[row], routines->maximum(scores, patches));
    float shrink = expf(desk->highest[row] - highest);
    desk->highest[row] = highest;
    desk->totals[row] =
        desk->totals[row] * shrink + routines->exponentiate(scores, scores, patches, highest);
    scale_floats(desk->sums[row], ROUND_UP(survey->width, PANEL_ROWS), shrink);
}

static void add_span(const Survey *survey, Desk *desk, int rows, int patches)
{
    memset(desk->scores, 0, rows * sizeof *desk->scores);
    survey->cpu->routines->multiply_float(&(FloatPanels){
        .format = FORMAT_F32,
        .values = desk->keys,
        .panel_count = DIVIDE_UP(patches, PANEL_ROWS),
        .panel_stride = (size_t)survey->width * PANEL_ROWS,
        .column_stride = PANEL_ROWS,
        .columns = survey->width,
        .inputs = desk->queries[0],
        .input_stride = MOST,
        .input_count = rows,
        .sums = desk->scores[0],
        .sum_stride = SPAN,
    });
    for (int row = 0; row < rows; row++) {
        weigh(survey, desk, row, patches);
    }
    survey->cpu->routines->multiply_float(&(FloatPanels){
        .format = FORMAT_F32,
        .values = desk->values,
        .panel_count = DIVIDE_UP(survey->width, PANEL_ROWS),
        .panel_stride = (size_t)SPAN * PANEL_ROWS,
        .column_stride = PANEL_ROWS,
        .columns = patches,
        .inputs = desk->scores[0],
        .input_stride = SPAN,
        .input_count = rows,
        .sums = desk->sums[0],
        .sum_stride = MOST,
    });
}

static void survey_block(void *context, int index, int thread)
{
    const Survey *survey = context;
    const SurveyOp *op = survey->op;
    Desk *desk = &survey->desks[thread];
    int all_rows = survey->cpu->host.counts.rows;
    int blocks = DIVIDE_UP(all_rows, BLOCK_ROWS);
    int head = index / blocks;
    Extent rows = {index % blocks * BLOCK_ROWS, 0};
    rows.count = MIN(BLOCK_ROWS, all_rows - rows.first);

    start_rows(survey, desk, rows, head);
    for (int first = 0; first < op->patches; first += SPAN) {
        Extent patches = {first, MIN(SPAN, op->patches - first)};
        copy_span(survey, desk, patches, head);
        add_span(survey, desk, rows.count, patches.count);
    }
    for (int row = 0; row < rows.count; row++) {
        float *output = row_at(op->output, rows.first + row) + head * survey->width;
        for (int i = 0; i < survey->width; i++) {
            output[i] = desk->sums[row][i] / desk->totals[row];
        }
    }
}

void cpu_survey(Device *device, const SurveyOp *op)
{
    CpuDevice *cpu = cpu_device(device);
    Survey survey = {cpu, op, tower_head_width(op->qkv, op->heads),
                     host_take(&cpu->host, cpu->threads, sizeof(Desk))};
    if (host_begin(&cpu->host)) {
        int tasks = op->heads * DIVIDE_UP(cpu->host.counts.rows, BLOCK_ROWS);
        thread_pool_run(cpu->pool, tasks, survey_block, &survey);
    }
}
