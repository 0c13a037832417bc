/* The settings of grouped-query attention. */
#include <limits.h>
#include <stdio.h>

#include "model/blocks/blocks.h"

typedef struct {
    char text[64];
} Key;

static Key key_of(const char *prefix, const char *name)
{
    Key key;
    snprintf(key.text, sizeof key.text, "%s%s", prefix, name);
    return key;
}

static int read_head_width(const Config *config, Key key, int fallback)
{
    int width = config_int(config, key.text, fallback, 1, MAX_HEAD_WIDTH);
    if (width == 0 || width > MAX_HEAD_WIDTH || width % MATRIX_ROW_UNIT != 0) {
        config_refuse(config, "%s is %d, but the kernels need a multiple of %d, up to %d", key.text,
                      width, MATRIX_ROW_UNIT, MAX_HEAD_WIDTH);
        return MATRIX_COLUMN_UNIT;
    }
    return width;
}

AttentionShape attention_read_shape(const Config *config, const char *prefix,
                                    AttentionShape defaults, const Blueprint *blueprint)
{
    Key heads = key_of(prefix, "num_attention_heads");
    Key kv_heads = key_of(prefix, "num_key_value_heads");
    Key value_width = key_of(prefix, defaults.value_width > 0 ? "v_head_dim" : "head_dim");
    AttentionShape shape;
    shape.heads = config_int(config, heads.text, defaults.heads, 1, MAX_HEADS);
    if (defaults.kv_heads == 0 || config_is_null(config, kv_heads.text)) {
        defaults.kv_heads = shape.heads;
    }
    if (defaults.head_width == 0) {
        defaults.head_width = blueprint->hidden / shape.heads;
    }
    shape.kv_heads = config_int(config, kv_heads.text, defaults.kv_heads, 1, MAX_HEADS);
    shape.head_width = read_head_width(config, key_of(prefix, "head_dim"), defaults.head_width);
    shape.value_width = defaults.value_width > 0
                            ? read_head_width(config, value_width, defaults.value_width)
                            : shape.head_width;

    if (shape.heads % shape.kv_heads != 0) {
        config_refuse(config, "%s (%d) must be a multiple of %s (%d)", heads.text, shape.heads,
                      kv_heads.text, shape.kv_heads);
    }
    if (shape.heads * shape.value_width % MATRIX_COLUMN_UNIT != 0) {
        config_refuse(config, "%s * %s is %d, but the kernels need a multiple of %d", heads.text,
                      value_width.text, shape.heads * shape.value_width, MATRIX_COLUMN_UNIT);
    }
    if (!config_bool(config, "is_causal", true)) {
        config_refuse(config, "is_causal is false, but only causal attention is supported");
    }
    return shape;
}

static AttentionSettings read_settings(const Config *config, AttentionShape defaults,
                                       float rotary_share, Blueprint *blueprint)
{
    AttentionSettings settings = {.shape = attention_read_shape(config, "", defaults, blueprint)};
    RopeDefaults rope = {.head_width = settings.shape.head_width, .rotary_share = rotary_share};
    settings.rope = rope_read(config, rope, blueprint);
    settings.biased = config_bool(config, "attention_bias", false);
    settings.output_biased = settings.biased;
    return settings;
}

AttentionSettings attention_read(const Config *config, AttentionShape defaults,
                                 Blueprint *blueprint)
{
    for (size_t index = 0; index < config_count(config, "layer_types"); index++) {
        const char *type = config_string_at(config, "layer_types", index);
        if (strcmp(type, "full_attention") != 0) {
            config_refuse(config, "layer_types has \"%s\", but only full_attention is supported",
                          type);
        }
    }
    return read_settings(config, defaults, 0, blueprint);
}

AttentionSettings gated_attention_read(const Config *config, AttentionShape defaults,
                                       float rotary_share, Blueprint *blueprint)
{
    AttentionSettings settings = read_settings(config, defaults, rotary_share, blueprint);
    rope_read_axes(config, &settings.rope);
    settings.head_norms = true;
    settings.gated = true;
    if (!config_bool(config, "attn_output_gate", true)) {
        config_refuse(config, "attn_output_gate is false, but this family always has the gate");
    }
    return settings;
}

void attention_refuse_window(const Config *config, int default_window, const Blueprint *blueprint)
{
    int window = config_int(config, "sliding_window", default_window, 1, INT_MAX);
    if (!config_is_null(config, "sliding_window") && window < blueprint->max_positions) {
        config_refuse(config, "sliding_window is %d, but only full attention is supported", window);
    }
}

bool attention_slides(const Config *config, int layer, bool usually)
{
    static const char *const TYPES[] = {"full_attention", "sliding_attention", NULL};
    return config_has(config, "layer_types")
               ? config_layer_kind(config, "layer_types", layer, TYPES) != 0
               : usually;
}

int attention_read_window(const Config *config, const char *key, int fallback)
{
    if (config_is_null(config, key)) {
        config_refuse(config, "%s is null, but some layers have a window", key);
    }
    return config_int(config, key, fallback, 1, MAX_WINDOW);
}
