/* A Pooler's weighted means. A warp takes 128 channels of one group, and walks its positions from
 * the last one back, with each channel's softmax kept running.
 *
 * Its share of a slot is two rings, of the values and then of the gates, both as they came. */
#pragma once

#include "kernels/cuda/ring.cuh"
#include "kernels/cuda/warp_vector.cuh"

/* Those that a Pooler lacks have no width. */
struct PoolHistories {
    History values;
    History gates;
};

static inline PoolHistories pool_histories(const Pooler &pool)
{
    PoolHistories histories = {};
    if (pool.shape.ratio == 0) {
        return histories;
    }
    int width = pool_source_width(pool.shape);
    int depth = pool_history(pool.shape);
    histories.values = {pool.values, width, depth, pool.ring};
    if (pool.shape.gated) {
        histories.gates = {pool.gates, width, depth, pool.ring};
        histories.gates.ring.base += ring_bytes(depth, width, FORMAT_BF16);
    }
    return histories;
}

/* Of a group that ends at this position, if the rank holds that. */
__device__ inline char *pooled_row(PagedLog log, const Spread &spread, const int32_t *pages,
                                   int last, int ratio, int bytes)
{
    return paged_log_page(log, pages[last / PAGE_TOKENS]) +
           spread_place(&spread, last) / ratio * bytes;
}

struct RunningMean {
    float highest = -INFINITY; /* of the gates, as a power of two */
    float total = 0.0F;
    float sum = 0.0F;

    __device__ void add(float value, float gate)
    {
        float power = gate * static_cast<float>(M_LOG2E);
        float best = fmaxf(highest, power);
        float shrink = fast_exp2(highest - best);
        float weight = fast_exp2(power - best);
        highest = best;
        total = fmaf(total, shrink, weight);
        sum = fmaf(sum, shrink, weight * value);
    }
};

/* Pools the group that a row ends. With a value_norm, the warp's channels must be all there are. */
struct WarpPooler {
    static constexpr int BATCH = 8; /* positions whose loads wait together */
    using Part = WarpVector<PART_WIDTH>;

    const Pooler &pool;
    Lookback values;
    Lookback gates;
    WarpNorm<PART_WIDTH> value_norm;
    Part value_bias;

    __device__ WarpPooler(const Pooler &of, const PoolHistories &histories, const Step *step,
                          int row)
        : pool(of), values(histories.values, step, row), gates(histories.gates, step, row),
          value_norm(of.value_norm.norm),
          value_bias(of.value_norm.norm.weight ? Part::load(of.value_norm.bias) : Part{})
    {
    }

    __device__ Quartet normed(Quartet raw) const
    {
        if (!value_norm.norm.weight) {
            return raw;
        }
        float sum = raw.values[0] + raw.values[1] + raw.values[2] + raw.values[3];
        float mean = reduce_lanes(sum, Add()) / PART_WIDTH;
        Part centered = {{raw}};
        for (float &value : centered.parts[0].values) {
            value -= mean;
        }
        value_norm.apply(centered);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            centered.parts[0].values[i] += value_bias.parts[0].values[i];
        }
        return centered.parts[0];
    }

    struct Source {
        Quartet value;
        Quartet gate;
        Quartet bias;
    };

    __device__ Source load(int back, int channel) const
    {
        PoolShape shape = pool.shape;
        int column = channel + (shape.overlaps && back < shape.ratio ? shape.width : 0);
        int place = (values.position - back) & (shape.ratio - 1);
        Source source = {load_quartet(values.find(back) + column)};
        if (shape.gated) {
            source.gate = load_quartet(gates.find(back) + column);
            source.bias = load_quartet(pool.gate_bias + place * pool_source_width(shape) + column);
        }
        return source;
    }

    __device__ Quartet mean_of_part(int part) const
    {
        int furthest = min(pool_history(pool.shape), values.position);
        RunningMean means[4];
        for (int back = 0; back <= furthest; back += BATCH) {
            Source sources[BATCH];
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                sources[i] = load(min(back + i, furthest), Part::column(part));
            }
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                if (back + i <= furthest) {
                    add(means, sources[i]);
                }
            }
        }
        Quartet result;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            result.values[i] = means[i].sum / means[i].total;
        }
        return result;
    }

    __device__ void add(RunningMean (&means)[4], const Source &source) const
    {
        Quartet value = normed(source.value);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            means[i].add(value.values[i], source.gate.values[i] + source.bias.values[i]);
        }
    }
};
