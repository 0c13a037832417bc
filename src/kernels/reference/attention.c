/* Attention. A position in the cache is [key, value][kv head][channel], as in a row of `qkv`. A
 * page is 64 of those, and a window's ring is a few more than the window. */
#include "kernels/host_spread.h"
#include "kernels/reference/reference.h"

static Format cache_format(const AttentionOp *op)
{
    return op->cache_scales.key > 0 ? FORMAT_E4M3 : FORMAT_F32;
}

static char *cached(const AttentionOp *op, const Step *step, int row, int position)
{
    size_t bytes = format_value_bytes(cache_format(op), attention_cached_width(op->shape));
    if (op->window > 0) {
        int slot = step_sequences(step)[step_rows(step)[row].sequence].slot;
        return slot_state_at(op->window_ring, slot) + position % ring_rows(op->window - 1) * bytes;
    }
    char *page = paged_log_page(op->cache, step_row_pages(step, row)[position / PAGE_TOKENS]);
    return page + spread_place(&op->spread, position) * bytes;
}

void reference_store(char *to, const float *values, int count, float scale)
{
    for (int i = 0; i < count; i++) {
        if (scale > 0) {
            ((uint8_t *)to)[i] = e4m3_from_float(values[i] / scale);
        } else {
            ((float *)to)[i] = values[i];
        }
    }
}

/* Where one head's key or value is among a position's. */
typedef struct {
    int first;
    int width;
    float scale;
} Side;

static Side key_side(const AttentionOp *op, int kv_head)
{
    return (Side){kv_head * op->shape.head_width, op->shape.head_width, op->cache_scales.key};
}

static Side value_side(const AttentionOp *op, int kv_head)
{
    AttentionShape shape = op->shape;
    int first = shape.kv_heads * shape.head_width + kv_head * shape.value_width;
    return attention_is_latent(shape) ? key_side(op, kv_head)
                                      : (Side){first, shape.value_width, op->cache_scales.value};
}

/* An FP8 cache's numbers are widened into `room`. */
static const float *read_side(const char *position, Side side, float *room)
{
    if (side.scale == 0) {
        return (const float *)position + side.first;
    }
    for (int i = 0; i < side.width; i++) {
        room[i] = signed_e4m3_to_float(position[side.first + i]) * side.scale;
    }
    return room;
}

/* The keys start where a query head past the last would. */
static float *query_head(const AttentionOp *op, int row, int head)
{
    return reference_row(op->qkv, row) + head * op->shape.head_width * (op->gated ? 2 : 1);
}

static void rotate(float *head, int width, Rope rope, RopePlace place)
{
    for (int i = 0; i < rope.width / 2; i++) {
        RopePair pair = rope_pair(&rope, width, i);
        double angle = (float)rope_position(&rope, place, i) * rope.frequencies[i];
        double first = head[pair.first];
        double second = head[pair.second];
        head[pair.first] = (float)((first * cos(angle) - second * sin(angle)) * rope.scale);
        head[pair.second] = (float)((second * cos(angle) + first * sin(angle)) * rope.scale);
    }
}

void reference_prepare_head(float *head, int width, Norm norm, Rope rope, RopePlace place)
{
    reference_norm(head, head, width, norm);
    rotate(head, width, rope, place);
}

/* Norms and rotates a row's heads in place, and stores its keys and values. */
static void append_row(const AttentionOp *op, const Step *step, int row)
{
    AttentionShape shape = op->shape;
    int position = step_rows(step)[row].position;
    for (int head = 0; head < shape.heads; head++) {
        reference_prepare_head(query_head(op, row, head), shape.head_width, op->query_norm,
                               op->rope, rope_row_place(step, row));
    }
    if (op->window == 0 && !spread_holds(&op->spread, position)) {
        return;
    }
    float *fresh = attention_is_latent(shape) ? reference_columns(op->latents, row)
                                              : query_head(op, row, shape.heads);
    char *stored = cached(op, step, row, position);
    for (int head = 0; head < shape.kv_heads; head++) {
        Side sides[] = {key_side(op, head), value_side(op, head)};
        reference_prepare_head(fresh + sides[0].first, shape.head_width, op->key_norm, op->rope,
                               rope_row_place(step, row));
        for (int i = 0; i < shape.value_width; i++) {
            fresh[sides[1].first + i] *= factor_or_one(op->value_scale);
        }
        for (size_t i = 0; i < COUNT_OF(sides); i++) {
            reference_store(stored + format_value_bytes(cache_format(op), sides[i].first),
                            fresh + sides[i].first, sides[i].width, sides[i].scale);
        }
    }
}

/* What one row attends to, and room to do it in. */
typedef struct {
    const char **rows; /* positions and pooled rows, as they are stored */
    int count;
    double *scores; /* one for each of those */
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
            keys[i] = sampling_key((float)reading->groups[i].score, reading->groups[i].index);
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

static void list_paged(Reading *reading, const AttentionOp *op, const Step *step, int row)
{
    int length = extent_end(attention_reach(op, step, row));
    int read_from = 0;
    if (op->indexer.heads > 0) {
        int32_t groups[INDEX_MAX_BUDGET] = {0};
        int chosen = list_groups(reading, op, step, row, groups);
        for (int i = 0; i < chosen * INDEX_GROUP; i++) {
            int position = groups[i / INDEX_GROUP] * INDEX_GROUP + i % INDEX_GROUP;
            reading->rows[reading->count++] = cached(op, step, row, position);
        }
        read_from = length - length % INDEX_GROUP;
    }
    for (int position = read_from; position < length; position++) {
        if (spread_holds(&op->spread, position)) {
            reading->rows[reading->count++] = cached(op, step, row, position);
        }
    }
}

static void list_window_and_pooled(Reading *reading, const AttentionOp *op, const Step *step,
                                   int row)
{
    Extent reach = attention_reach(op, step, row);
    int length = extent_end(reach);
    for (int position = reach.first; spread_holds_window(&op->spread) && position < length;
         position++) {
        reading->rows[reading->count++] = cached(op, step, row, position);
    }
    if (op->pooled.shape.ratio == 0) {
        return;
    }
    bool is_sparse = op->indexer.heads > 0;
    int32_t groups[INDEX_MAX_BUDGET] = {0};
    int count =
        is_sparse ? list_groups(reading, op, step, row, groups) : length / op->pooled.shape.ratio;
    for (int i = 0; i < count; i++) {
        reading->rows[reading->count++] =
            reference_pooled_row(op, &op->pooled, cache_format(op), step_row_pages(step, row),
                                 is_sparse ? groups[i] : i);
    }
}

static void attend(const AttentionOp *op, const Step *step, int row, int head, Reading reading)
{
    int kv_head = head / (op->shape.heads / op->shape.kv_heads);
    Side keys = key_side(op, kv_head);
    Side values = value_side(op, kv_head);
    const float *query = query_head(op, row, head);

    double highest = op->sinks ? op->sinks[head] : -INFINITY;
    for (int i = 0; i < reading.count; i++) {
        const float *key = read_side(reading.rows[i], keys, reading.head);
        reading.scores[i] = reference_dot(query, key, keys.width) * op->softmax_scale;
        highest = fmax(highest, reading.scores[i]);
    }

    double total = op->sinks ? exp(op->sinks[head] - highest) : 0.0;
    memset(reading.sums, 0, (size_t)values.width * sizeof *reading.sums);
    for (int i = 0; i < reading.count; i++) {
        const float *value = read_side(reading.rows[i], values, reading.head);
        double weight = exp(reading.scores[i] - highest);
        total += weight;
        for (int channel = 0; channel < values.width; channel++) {
            reading.sums[channel] += weight * value[channel];
        }
    }

    float *output;
    if (reading.team) {
        Partial *partial = teamwork_partial(reading.team, row, head);
        *partial = (Partial){.largest = (float)highest, .total = (float)total};
        output = partial->sums;
        total = 1.0;
    } else {
        output = reference_row(op->output, row) + head * values.width;
    }
    for (int channel = 0; channel < values.width; channel++) {
        double gate = op->gated ? reference_sigmoid(query[keys.width + channel]) : 1.0;
        output[channel] = (float)(reading.sums[channel] / total * gate);
    }
    if (attention_is_latent(op->shape)) {
        rotate(output, values.width, op->rope,
               (RopePlace){.position = -step_rows(step)[row].position});
    }
}

static Reading plan_reading(HostDevice *host, const AttentionOp *op)
{
    /* A short context may have all its positions in the window, and a quarter as many pooled. */
    size_t longest = (size_t)host->counts.pages * PAGE_TOKENS + op->window;
    int widest = MAX(op->shape.head_width, op->shape.value_width);
    Reading reading = {0};
    reading.rows = host_take(host, longest, sizeof *reading.rows);
    reading.scores = host_take(host, longest, sizeof *reading.scores);
    reading.sums = host_take(host, widest, sizeof *reading.sums);
    reading.head = host_take(host, widest, sizeof *reading.head);
    reading.groups = host_take(host, longest / INDEX_GROUP, sizeof *reading.groups);
    return reading;
}

void reference_attention(Device *device, const AttentionOp *op)
{
    HostDevice *host = host_device(device);
    const Step *step = host->step;
    Reading reading = plan_reading(host, op);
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
        if (op->indexer.heads > 0) {
            reference_index_row(op, step, row);
        }
        if (op->pooled.shape.ratio > 0) {
            reference_pool_row(op, &op->pooled, op->cache_scales.key, step, row);
        }
    }
    /* Otherwise a row is stored just before it reads, as a long run overwrites a window's ring. */
    bool stores_first = op->stores_only || op->sees_whole_run;
    for (int row = 0; stores_first && row < host->counts.rows; row++) {
        append_row(op, step, row);
    }
    if (op->stores_only ||
        (reading.team && op->indexer.heads > 0 && !elect_groups(&reading, op, step))) {
        return;
    }
    for (int row = 0; row < host->counts.rows; row++) {
        if (!stores_first) {
            append_row(op, step, row);
        }
        reading.count = 0;
        if (op->shape.heads > 0) {
            (op->window > 0 ? list_window_and_pooled : list_paged)(&reading, op, step, row);
        }
        for (int head = 0; head < op->shape.heads; head++) {
            attend(op, step, row, head, reading);
        }
    }
    if (reading.team) {
        teamwork_merge(&team);
    }
}
