/* A tower's attention. */
#include "kernels/reference/reference.h"

static void attend_head(const SurveyOp *op, int row, int head)
{
    int width = tower_head_width(op->qkv, op->heads);
    const float *query = reference_row(op->qkv, row) + head * width;
    double sums[TOWER_MAX_HEAD_WIDTH] = {0};
    double highest = -INFINITY;
    double total = 0.0;
    for (int patch = 0; patch < op->patches; patch++) {
        const float *key = reference_row(op->image, patch) + (op->heads + head) * width;
        const float *value = key + op->heads * width;
        double score = reference_dot(query, key, width) / sqrt(width);
        double shrink = exp(highest - fmax(highest, score));
        highest = fmax(highest, score);
        double weight = exp(score - highest);
        total = total * shrink + weight;
        for (int i = 0; i < width; i++) {
            sums[i] = sums[i] * shrink + weight * value[i];
        }
    }
    for (int i = 0; i < width; i++) {
        reference_row(op->output, row)[head * width + i] = (float)(sums[i] / total);
    }
}

void reference_survey(Device *device, const SurveyOp *op)
{
    HostDevice *host = host_device(device);
    if (!host_begin(host)) {
        return;
    }
    for (int row = 0; row < host->counts.rows; row++) {
        for (int head = 0; head < op->heads; head++) {
            attend_head(op, row, head);
        }
    }
}
