/* Qwen's hybrids: most layers mix by the delta rule, and every few by gated attention. */
#include <limits.h>

#include "model/blocks/blocks.h"
#include "model/drafters/drafter.h"

static const struct {
    const char *name;
    bool attends;
} LAYER_TYPES[] = {
    {"linear_attention", false},
    {"full_attention", true},
    {"qwen_sparse_attention", true},
    {"mamba", false}, /* these two are older names */
    {"attention", true},
};

static bool attends(const Config *config, int layer_index)
{
    if (!config_has(config, "layer_types")) {
        return (layer_index + 1) % config_int(config, "full_attention_interval", 4, 1, INT_MAX) ==
               0;
    }
    const char *type = config_string_at(config, "layer_types", (size_t)layer_index);
    for (size_t index = 0; index < COUNT_OF(LAYER_TYPES); index++) {
        if (strcmp(LAYER_TYPES[index].name, type) == 0) {
            return LAYER_TYPES[index].attends;
        }
    }
    config_refuse(config,
                  "layer_types has \"%s\", but only linear_attention and full_attention are "
                  "supported",
                  type);
    return false;
}

void hybrid_declare_mixers(const Config *config, const AttentionSettings *attention,
                           Blueprint *blueprint)
{
    DeltaSettings delta = delta_read(config);
    size_t listed = config_count(config, "layer_types");
    if (config_has(config, "layer_types") && listed != (size_t)blueprint->layer_count) {
        config_refuse(config, "layer_types lists %zu layers, but num_hidden_layers is %d", listed,
                      blueprint->layer_count);
        return;
    }
    for (int index = 0; index < blueprint->layer_count; index++) {
        Layer *layer = &blueprint->layers[index];
        layer->mixer = attends(config, index) ? attention_declare(blueprint, layer, attention)
                                              : delta_declare(blueprint, layer, &delta);
    }
}

Drafter *hybrid_new_drafter(const Blueprint *model)
{
    MtpNames names = {"mtp", "pre_fc_norm_embedding", "pre_fc_norm_hidden", .projection = "fc"};
    Drafter *drafter = mtp_new(model, "mtp.layers", 0, &names);
    trunk_declare_norms(&drafter->blueprint, "mtp", "norm");
    return drafter;
}
