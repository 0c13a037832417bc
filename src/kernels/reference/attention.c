/* Attention. A page of the cache is [token][key, value][kv head][channel]. */
#include "kernels/host_spread.h"
#include "kernels/reference/reference.h"

/* One position's keys, with its values after them, as in a row of `qkv`. */
typedef struct {
    char *bytes;
    int value_start; /* in elements */
    CacheScales scales;
} CachedRow;

static CachedRow cached(const AttentionOp *op, const int32_t *pages, int position)
{
    Format format = op->cache_scales.key > 0 ? FORMAT_E4M3 : FORMAT_F32;
    size_t row_bytes = attention_page_bytes(op->shape, format) / PAGE_TOKENS;
    char *page = paged_log_page(op->cache, pages[position / PAGE_TOKENS]);
    return (CachedRow){page + spread_place(&op->spread, position) * row_bytes,
                       op->shape.kv_heads * op->shape.head_width, op->cache_scales};
}

static float scale_at(CachedRow row, int index)
{
    return index < row.value_start ? row.scales.key : row.scales.value;
}

static void cache_write(CachedRow row, const float *values)
{
    for (int i = 0; i < 2 * row.value_start; i++) {
        if (row.scales.key > 0) {
            ((uint8_t *)row.bytes)[i] = e4m3_from_float(values[i] / scale_at(row, i));
        } else {
            ((float *)row.bytes)[i] = values[i];
        }
    }
}

/* `count` elements from `first` on. An FP8 cache's are widened into `room`. */
static const float *cache_read(CachedRow row, int first, int count, float *room)
{
    if (row.scales.key == 0) {
        return (const float *)row.bytes + first;
    }
    for (int i = 0; i < count; i++) {
        room[i] = signed_e4m3_to_float(row.bytes[first + i]) * scale_at(row, first);
    }
    return room;
}

/* The keys start where a query head past the last would. */
static float *query_head(const AttentionOp *op, int row, int head)
{
    return reference_row(op->qkv, row) + head * op->shape.head_width * (op->gated ? 2 : 1);
}

void reference_prepare_head(float *head, int width, Norm norm, Rope rope, int position)
{
    reference_norm(head, head, width, norm);
    int half = rope.width / 2;
    for (int i = 0; i < half; i++) {
        double angle = (float)position * rope.frequencies[i];
        double first = head[i];
        double second = head[half + i];
        head[i] = (float)((first * cos(angle) - second * sin(angle)) * rope.scale);
        head[half + i] = (float)((second * cos(angle) + first * sin(angle)) * rope.scale);
    }
}

/* Norms and rotates a row's heads in place, and appends its keys and values to the cache. */
static void append_row(const AttentionOp *op, const Step *step, int row)
{
    AttentionShape shape = op->shape;
    int width = shape.head_width;
    int position = step_rows(step)[row].position;
    for (int head = 0; head < shape.heads; head++) {
        reference_prepare_head(query_head(op, row, head), width, op->query_norm, op->rope,
                               position);
    }
    float *keys = query_head(op, row, shape.heads);
    for (int head = 0; head < shape.kv_heads; head++) {
        reference_prepare_head(keys + head * width, width, op->key_norm, op->rope, position);
    }
    if (spread_holds(&op->spread, position)) {
        cache_write(cached(op, step_row_pages(step, row), position), keys);
    }
}

/* What one row attends to, and room to do it in. */
typedef struct {
    int *positions; /* rising */
    int count;
    double *scores; /* one for each of the positions */
    double *sums;   /* one for each channel */
    float *head;
    RankedGroup *groups;
    const Teamwork *team; /* NULL unless the cache is spread */
} Reading;

static bool elect_groups(const Reading *reading, const AttentionOp *op, const Step *step)
{
    for (int row = 0; row < step->counts.rows; row++) {
        uint64_t *keys = teamwork_nominees(reading->team, row);
        int count = reference_choose_groups(op, step, row, reading->groups);
        for (int i = 0; i < count; i++) {
            keys[i] = nominee_key((float)reading->groups[i].score, reading->groups[i].index);
        }
    }
    return teamwork_elect(reading->team);
}

static int list_groups(const Reading *reading, const AttentionOp *op, const Step *step, int row,
                       int32_t *chosen)
{
    if (reading->team) {
        return teamwork_chosen(reading->team, row, chosen);
    }
    int count = reference_choose_groups(op, step, row, reading->groups);
    for (int i = 0; i < count; i++) {
        chosen[i] = reading->groups[i].index;
    }
    return count;
}

static void list_positions(Reading *reading, const AttentionOp *op, const Step *step, int row)
{
    int length = step_rows(step)[row].position + 1;
    int read_from = 0;
    reading->count = 0;
    if (op->indexer.heads > 0) {
        int32_t groups[INDEX_MAX_BUDGET] = {0};
        int chosen = list_groups(reading, op, step, row, groups);
        for (int i = 0; i < chosen * INDEX_GROUP; i++) {
            reading->positions[reading->count++] =
                groups[i / INDEX_GROUP] * INDEX_GROUP + i % INDEX_GROUP;
        }
        read_from = length - length % INDEX_GROUP;
    }
    for (int position = read_from; position < length; position++) {
        if (spread_holds(&op->spread, position)) {
            reading->positions[reading->count++] = position;
        }
    }
}

static void attend(const AttentionOp *op, const Step *step, int row, int head, Reading reading)
{
    int width = op->shape.head_width;
    int key_at = head / (op->shape.heads / op->shape.kv_heads) * width;
    int value_at = key_at + op->shape.kv_heads * width;
    const int32_t *pages = step_row_pages(step, row);
    const float *query = query_head(op, row, head);

    double highest = -INFINITY;
    for (int i = 0; i < reading.count; i++) {
        const float *key =
            cache_read(cached(op, pages, reading.positions[i]), key_at, width, reading.head);
        reading.scores[i] = reference_dot(query, key, width) * op->softmax_scale;
        highest = fmax(highest, reading.scores[i]);
    }

    double total = 0.0;
    memset(reading.sums, 0, (size_t)width * sizeof *reading.sums);
    for (int i = 0; i < reading.count; i++) {
        const float *value =
            cache_read(cached(op, pages, reading.positions[i]), value_at, width, reading.head);
        double weight = exp(reading.scores[i] - highest);
        total += weight;
        for (int channel = 0; channel < width; channel++) {
            reading.sums[channel] += weight * value[channel];
        }
    }

    if (reading.team) {
        Partial *partial = teamwork_partial(reading.team, row, head);
        *partial = (Partial){.largest = (float)highest, .total = (float)total};
        for (int channel = 0; channel < width; channel++) {
            partial->sums[channel] = (float)reading.sums[channel];
        }
        return;
    }
    float *output = reference_row(op->output, row) + head * width;
    for (int channel = 0; channel < width; channel++) {
        double gate = op->gated ? reference_sigmoid(query[width + channel]) : 1.0;
        output[channel] = (float)(reading.sums[channel] / total * gate);
    }
}

void reference_attention(Device *device, const AttentionOp *op)
{
    HostDevice *host = host_device(device);
    size_t longest = (size_t)host->counts.pages * PAGE_TOKENS;
    Reading reading = {0};
    reading.positions = host_take(host, longest, sizeof *reading.positions);
    reading.scores = host_take(host, longest, sizeof *reading.scores);
    reading.sums = host_take(host, op->shape.head_width, sizeof *reading.sums);
    reading.head = host_take(host, op->shape.head_width, sizeof *reading.head);
    reading.groups = host_take(host, longest / INDEX_GROUP, sizeof *reading.groups);
    Teamwork team;
    if (is_spread(&op->spread)) {
        team = teamwork_plan(host, op);
        reading.team = &team;
        op = &team.op;
    }
    if (!host_begin(host) || (reading.team && !teamwork_gather(&team))) {
        return;
    }
    for (int row = 0; row < host->counts.rows; row++) {
        append_row(op, host->step, row);
        if (op->indexer.heads > 0) {
            reference_index_row(op, host->step, row);
        }
    }
    if (reading.team && op->indexer.heads > 0 && !elect_groups(&reading, op, host->step)) {
        return;
    }
    for (int row = 0; op->shape.heads > 0 && row < host->counts.rows; row++) {
        list_positions(&reading, op, host->step, row);
        for (int head = 0; head < op->shape.heads; head++) {
            attend(op, host->step, row, head, reading);
        }
    }
    if (reading.team) {
        teamwork_merge(&team);
    }
}
