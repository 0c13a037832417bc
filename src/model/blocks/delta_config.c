/* The settings of the gated delta rule. */
#include "model/blocks/blocks.h"

#define USUAL_DECAY_FLOOR (-5.0F)

enum {
    MAX_DELTA_WIDTH = 512,
};

static GateKind read_gate_kind(const Config *config)
{
    const char *type = config_string(config, "output_gate_type", "silu");
    if (strcmp(type, "sigmoid") == 0) {
        return GATE_SIGMOID;
    }
    if (strcmp(type, "silu") != 0 && strcmp(type, "swish") != 0) {
        config_refuse(config, "output_gate_type is \"%s\", but only silu and sigmoid are supported",
                      type);
    }
    return GATE_SILU;
}

DeltaSettings delta_read(const Config *config)
{
    DeltaShape shape = {0};
    shape.key_heads = config_int(config, "linear_num_key_heads", 16, 1, MAX_HEADS);
    shape.value_heads = config_int(config, "linear_num_value_heads", 32, 1, MAX_HEADS);
    shape.key_width =
        config_multiple(config, "linear_key_head_dim", 128, MATRIX_ROW_UNIT, MAX_DELTA_WIDTH);
    shape.value_width =
        config_multiple(config, "linear_value_head_dim", 128, MATRIX_ROW_UNIT, MAX_DELTA_WIDTH);
    shape.taps = config_int(config, "linear_conv_kernel_dim", 4, 1, CONVOLUTION_MAX_TAPS);

    if (shape.value_heads % shape.key_heads != 0) {
        config_refuse(config,
                      "linear_num_value_heads (%d) must be a multiple of linear_num_key_heads (%d)",
                      shape.value_heads, shape.key_heads);
    }
    if (shape.value_heads * shape.value_width % MATRIX_COLUMN_UNIT != 0) {
        config_refuse(config,
                      "linear_num_value_heads * linear_value_head_dim is %d, but the kernels need "
                      "a multiple of %d",
                      shape.value_heads * shape.value_width, MATRIX_COLUMN_UNIT);
    }
    mlp_check_activation(config);
    return (DeltaSettings){.shape = shape, .gate_kind = read_gate_kind(config)};
}

/* Each setting has a place in linear_attn_config, which wins, and one beside it. */
DeltaSettings channel_delta_read(const Config *config)
{
    Config nested = config_section(config, "linear_attn_config");
    int heads = config_int(config, "linear_num_heads", 64, 1, MAX_HEADS);
    int width =
        config_multiple(config, "linear_head_dim", 128, MATRIX_COLUMN_UNIT, MAX_DELTA_WIDTH);
    int taps = config_int(config, "linear_conv_kernel_dim", 4, 1, CONVOLUTION_MAX_TAPS);
    heads = config_int(&nested, "num_heads", heads, 1, MAX_HEADS);
    width = config_multiple(&nested, "head_dim", width, MATRIX_COLUMN_UNIT, MAX_DELTA_WIDTH);
    taps = config_int(&nested, "short_conv_kernel_size", taps, 1, CONVOLUTION_MAX_TAPS);

    float lowest = config_float(config, "linear_lower_bound", USUAL_DECAY_FLOOR, -1e3, -1e-6);
    lowest = config_float(&nested, "gate_lower_bound", lowest, -1e3, -1e-6);
    bool is_null =
        config_is_null(&nested, "gate_lower_bound") ||
        (!config_has(&nested, "gate_lower_bound") && config_is_null(config, "linear_lower_bound"));
    if (is_null) {
        lowest = nested.json && config_bool(&nested, "safe_gate", true) ? USUAL_DECAY_FLOOR : 0;
    }
    mlp_check_activation(config);
    return (DeltaSettings){
        .shape = {heads, heads, width, width, taps, .decays_by_channel = true},
        .gate_kind = GATE_SIGMOID,
        .decay_floor = lowest,
    };
}
