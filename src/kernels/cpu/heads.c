#include "kernels/cpu/heads.h"

#include <math.h>

Turns rope_turns(const Rope *rope, RopePlace place, float *values)
{
    int half = rope->width / 2;
    for (int i = 0; i < half; i++) {
        float angle = (float)rope_position(rope, place, i) * rope->frequencies[i];
        values[i] = cosf(angle) * rope->scale;
        values[half + i] = sinf(angle) * rope->scale;
    }
    return (Turns){rope, values};
}

static void rotate(float *head, int width, Turns turns, float direction)
{
    assert(turns.rope->width <= width);
    int half = turns.rope->width / 2;
    for (int i = 0; i < half; i++) {
        RopePair pair = rope_pair(turns.rope, width, i);
        float cosine = turns.values[i];
        float sine = direction * turns.values[half + i];
        float first = head[pair.first];
        float second = head[pair.second];
        head[pair.first] = first * cosine - second * sine;
        head[pair.second] = second * cosine + first * sine;
    }
}

void head_norm_and_rotate(const CpuDevice *cpu, float *head, int width, Norm norm, Turns turns)
{
    if (norm.weight) {
        cpu->routines->normalize(head, head, width, norm);
    }
    rotate(head, width, turns, 1.0F);
}

void head_rotate_back(float *head, int width, Turns turns)
{
    rotate(head, width, turns, -1.0F);
}

void cache_store(const CpuDevice *cpu, CacheLane lane, const float *values, int count)
{
    if (lane.format == FORMAT_F32) {
        for (int i = 0; i < count; i++) {
            ((float *)lane.base)[lane.first + i * lane.stride] = values[i];
        }
    } else if (lane.format == FORMAT_E4M3) {
        for (int i = 0; i < count; i++) {
            ((uint8_t *)lane.base)[lane.first + i * lane.stride] = e4m3_from_float(values[i]);
        }
    } else {
        uint16_t halves[MOST_HEAD_WIDTH];
        cpu->routines->narrow(halves, values, count);
        for (int i = 0; i < count; i++) {
            ((uint16_t *)lane.base)[lane.first + i * lane.stride] = halves[i];
        }
    }
}
