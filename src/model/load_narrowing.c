/* --prefill-activations: which layers round their prompt rows, and with which scales. */
#include <stdlib.h>

#include "base/memory.h"
#include "model/reader.h"

/* Beyond these, a scale is a placeholder and no measurement. */
#define MOST_SCALE 1e12F
#define LEAST_SCALE 1e-12F
#define DUMMY_SCALE (64.0F / (6 * 448))

/* A feed-forward's down projection is declared right after its gate and up. */
static bool opens_candidate(const Load *load, const Weight *weight)
{
    bool stands_in = load->options->narrows_dense && load->blueprint->routed_layers == 0;
    return weight->spec.role == WEIGHT_FFN_IN && (weight->spec.experts > 0 || stands_in);
}

static bool has_format_for(const Weight *weight, int bits)
{
    return bits == 4 ? weight->shape.format == FORMAT_NVFP4 : format_is_fp4(weight->shape.format);
}

static bool has_scale(const Checkpoint *checkpoint, const char *module, const char *suffix)
{
    char *name = string_format("%s.%s", module, suffix);
    bool is_there = checkpoint_has(checkpoint, name);
    free(name);
    return is_there;
}

/* Gives 0 if the part was not calibrated. compressed-tensors stores the reciprocal, and ModelOpt
 * one scale for a whole stack of experts. */
static bool read_scale(Checkpoint *checkpoint, const Weight *weight, PartIndex index, float *scale,
                       Error *error)
{
    *scale = checkpoint ? 0 : DUMMY_SCALE;
    if (!checkpoint) {
        return true;
    }
    ModuleName own = weight_module(weight, index);
    const char *module = own.text;
    bool divides = has_scale(checkpoint, module, "input_global_scale");
    const char *suffix = divides ? "input_global_scale" : "input_scale";
    char *of_stack =
        weight->spec.stacked ? string_format("%s_input_scale", weight->spec.stacked) : NULL;
    if (of_stack && has_scale(checkpoint, weight->spec.scope, of_stack)) {
        module = weight->spec.scope;
        suffix = of_stack;
    }
    float stored = 0;
    bool ok = !has_scale(checkpoint, module, suffix) ||
              checkpoint_read_scale(checkpoint, module, suffix, &stored, error);
    free(of_stack);
    if (!ok) {
        return error_prefix(error, "--prefill-activations 4");
    }
    if (stored >= LEAST_SCALE && stored <= MOST_SCALE) {
        *scale = divides ? 1 / stored : stored;
    }
    return true;
}

/* Each expert gets the largest of its parts' scales. */
static bool read_scales(Checkpoint *checkpoint, const Weight *weight, float *scales,
                        bool *calibrated, Error *error)
{
    memset(scales, 0, weight->shape.experts * sizeof *scales);
    for (int position = 0; *calibrated && position < weight_part_count(weight); position++) {
        PartIndex index = weight_part_at(weight, position);
        float scale = 0;
        if (!read_scale(checkpoint, weight, index, &scale, error)) {
            return false;
        }
        scales[index.expert] = MAX(scales[index.expert], scale);
        *calibrated = scale > 0;
    }
    return true;
}

/* A row is rounded once for all its experts, so it takes the largest scale of any. */
static bool narrow_to_four(const Load *load, Checkpoint *checkpoint, Weight *gate_up, Error *error)
{
    Weight *down = gate_up->next;
    int experts = down->shape.experts;
    float inputs[MOE_MAX_EXPERTS];
    float hidden[MOE_MAX_EXPERTS];
    bool calibrated = true;
    if (!read_scales(checkpoint, gate_up, inputs, &calibrated, error) ||
        !read_scales(checkpoint, down, hidden, &calibrated, error)) {
        return false;
    }
    if (!calibrated) {
        return true;
    }
    gate_up->narrowing.bits = 4;
    for (int expert = 0; expert < experts; expert++) {
        gate_up->narrowing.input_scale = MAX(gate_up->narrowing.input_scale, inputs[expert]);
    }
    down->narrowing = (Narrowing){.bits = 4, .input_scale = hidden[0]};
    return down->spec.experts == 0 ||
           load_floats(load, hidden, experts, &down->input_scales, error);
}

static void report(const Load *load, int narrowed, int candidates)
{
    const Log *log = &load->options->log;
    int bits = load->options->prefill_bits;
    const char *needs = bits == 4 ? "NVFP4 weights with calibrated input scales" : "FP4 weights";
    if (candidates == 0) {
        log_line(log, LOG_WARNING,
                 "ignoring --prefill-activations %d: it is for routed experts, and this model has "
                 "none",
                 bits);
        return;
    }
    if (narrowed == 0) {
        log_line(log, LOG_WARNING,
                 "prefill activations stay at 16 bits: --prefill-activations %d needs %s", bits,
                 needs);
        return;
    }
    log_line(log, LOG_INFO, "prefill activations: %d bits in %d of %d %s layers%s%s", bits,
             narrowed, candidates, load->blueprint->routed_layers > 0 ? "expert" : "feed-forward",
             narrowed < candidates ? "; the others stay at 16, as they lack " : "",
             narrowed < candidates ? needs : "");
    if (load->device->kind != DEVICE_CUDA && !load->options->narrows_dense) {
        log_line(log, LOG_WARNING,
                 "a CPU has the arithmetic of --prefill-activations %d, but is slower with it",
                 bits);
    }
}

bool load_choose_narrowing(const Load *load, Checkpoint *checkpoint, Error *error)
{
    int bits = load->options->prefill_bits;
    if (bits == 0) {
        return true;
    }
    Error why = {0};
    if (!device_narrows(load->device, bits, &why)) {
        log_line(&load->options->log, LOG_WARNING,
                 "ignoring --prefill-activations %d, and staying at 16 bits: %s", bits,
                 why.message);
        return true;
    }
    int candidates = 0;
    int narrowed = 0;
    for (Weight *weight = load->blueprint->parameters.weights; weight; weight = weight->next) {
        if (!opens_candidate(load, weight)) {
            continue;
        }
        Weight *down = weight->next;
        assert(down && down->spec.role == WEIGHT_OUT);
        candidates++;
        if (!has_format_for(weight, bits) || !has_format_for(down, bits)) {
            continue;
        }
        if (bits == 8) {
            weight->narrowing.bits = down->narrowing.bits = bits;
        } else if (!narrow_to_four(load, checkpoint, weight, error)) {
            return false;
        }
        narrowed += weight->narrowing.bits != 0;
    }
    if (narrowed > 0) {
        buffer_printf(load->sources, "prefill in %d bits\n", bits);
    }
    report(load, narrowed, candidates);
    return true;
}
