/* The block drafters that have a folder of their own. Their layers are Qwen3's. */
#include <limits.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/memory.h"
#include "model/blocks/blocks.h"
#include "model/drafters/block.h"
#include "weights/torch_file.h"

#define THETA 1e6F

enum {
    MAX_LAYERS = 64,
    USUAL_BLOCK = 16,
};

static const AttentionShape HEADS = {.heads = 32, .kv_heads = 8, .head_width = 128};

static const Spelling SPELLINGS[] = {{".sinks.", ".attention_sink_bias."}, {0}};

/* A drafter's own settings stand in a section or at the top, depending on who trained it. */
static void flatten(Json *json)
{
    Json *section = json_member(json, "dflash_config");
    if (json_object_is_type(section, json_type_object)) {
        json_object_get(section); /* it may hold its own name */
        json_object_object_foreach(section, key, value)
        {
            json_object_object_add(json, key, json_object_get(value));
        }
        json_object_put(section);
    }
}

static void check_model(const Config *config, const Blueprint *model)
{
    const struct {
        const char *key;
        int value;
    } sizes[] = {
        {"hidden_size", model->hidden},
        {"vocab_size", model->vocabulary},
    };
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        int value = config_int(config, sizes[i].key, sizes[i].value, 1, INT_MAX);
        if (value != sizes[i].value) {
            config_refuse(config, "%s is %d, but the model's is %d: use this model's drafter",
                          sizes[i].key, value, sizes[i].value);
        }
    }
    config_require_int(config, "draft_vocab_size", model->vocabulary);
    config_require_int(config, "input_embedding_scale", 1);
    config_require_int(config, "output_multiplier", 1);
    config_require_int(config, "final_logit_softcapping", 0);
    config_require_string(config, "markov_head_type", "vanilla");
}

static AttentionSettings read_attention(const Config *config, Blueprint *blueprint)
{
    AttentionSettings attention = {
        .shape = attention_read_shape(config, "", HEADS, blueprint),
        .biased = config_bool(config, "attention_bias", false),
        .head_norms = true,
        .has_sinks = config_bool(config, "attention_sink_bias", false),
        .value_scale = config_float(config, "attention_value_scale", 1, 1e-6, 1e6),
    };
    attention.output_biased = attention.biased;
    config_require_int(config, "v_head_dim", attention.shape.head_width);
    RopeDefaults rope = {attention.shape.head_width, .rotary_share = 1, .theta = THETA};
    attention.rope = rope_read(config, rope, blueprint);
    return attention;
}

/* Unless the config says, a layer that it lists as sliding is causal, and any other is not. */
static void declare_layers(const Config *config, Json *json, Blueprint *blueprint)
{
    const char *causal_key = config_has(config, "is_causal") ? "is_causal" : "causal";
    bool says_causal = config_has(config, causal_key);
    bool is_causal = config_bool(config, causal_key, false);
    json_object_object_del(json, "is_causal"); /* which a model's own attention must be */

    AttentionSettings attention = read_attention(config, blueprint);
    attention.copies_kv = true;
    MlpSettings mlp = mlp_read(config, 4 * blueprint->hidden);
    bool any_is_listed = false;
    for (int index = 0; index < blueprint->layer_count; index++) {
        any_is_listed |= attention_slides(config, index, false);
    }
    bool all_slide = !any_is_listed && config_bool(config, "use_swa", false);
    const char *key = config_has(config, "swa_window_size") ? "swa_window_size" : "sliding_window";
    for (int index = 0; index < blueprint->layer_count; index++) {
        Layer *layer = &blueprint->layers[index];
        bool is_listed = attention_slides(config, index, false);
        attention.window = is_listed || all_slide ? attention_read_window(config, key, 4096) : 0;
        attention.sees_whole_run = !(says_causal ? is_causal : is_listed);
        layer->mixer = attention_declare(blueprint, layer, &attention);
        layer->ffn = mlp_declare(blueprint, layer, &mlp);
    }
    trunk_declare_norms(blueprint, NULL, "norm");
}

static void declare_dflash2(const Config *config, BlockDrafter *block)
{
    int hidden = block->drafter.blueprint.hidden;
    int taps = config_int(config, "conv_kernel_size", 0, 0, STEP_MAX_GENERATED_RUN);
    int group = config_int(config, "conv_group_size", 16, 1, hidden);
    if (hidden % group != 0) {
        config_refuse(config, "conv_group_size (%d) must divide hidden_size (%d)", group, hidden);
    } else if (taps > 0) {
        block_declare_convolutions(block, taps, group);
    }
    if (config_has(config, "selector_rank")) {
        block_declare_selector(block, config_width(config, "selector_rank", 256),
                               config_int(config, "selector_top_k", 16, 1, SELECT_MAX_CANDIDATES));
    }
}

static void declare_dspark(const Config *config, BlockDrafter *block)
{
    block_declare_markov(block, NULL, config_width(config, "markov_rank", 256));
    if (config_bool(config, "enable_confidence_head", false)) {
        block_declare_confidence(block, NULL,
                                 config_bool(config, "confidence_head_with_markov", true), true);
    }
}

static void read_mask_vector(const Config *config, BlockDrafter *block, const char *folder)
{
    Blueprint *blueprint = &block->drafter.blueprint;
    char *path = string_format("%s/mask_embedding.pt", folder);
    if (file_exists(path)) {
        Vector *vector = parameters_add_computed(&blueprint->parameters, blueprint->hidden);
        Error error = {0};
        if (!torch_file_read_vector(path, vector->count, vector->computed, &error)) {
            config_refuse(config, "%s", error.message);
        }
        block->mask_vector = vector;
    }
    free(path);
}

Drafter *dflash_describe(Json *json, const Blueprint *model, const char *folder, Error *error)
{
    flatten(json);
    Config config = config_begin(json, error);
    check_model(&config, model);
    BlockSpec spec = {
        .taps_config = &config,
        .taps_key = "target_layer_ids",
        .layer_scope = "layers",
        .layers = config_int(&config, "num_hidden_layers", 5, 1, MAX_LAYERS),
        .projection = "fc",
        .norm = "hidden_norm",
        .norm_epsilon = config_float(&config, "rms_norm_eps", 1e-6F, 1e-30, 1),
    };
    BlockDrafter *block = block_new(model, &spec);
    Drafter *drafter = &block->drafter;
    drafter->tensors = "*";
    drafter->blueprint.spellings = SPELLINGS;
    trunk_read_positions(&config, model->max_positions, &drafter->blueprint);
    declare_layers(&config, json, &drafter->blueprint);

    bool is_dspark = config_int(&config, "markov_rank", 0, 0, INT_MAX) > 0;
    (is_dspark ? declare_dspark : declare_dflash2)(&config, block);
    block->anchor_drafts = config_bool(&config, "sample_from_anchor", is_dspark);
    drafter->drafts =
        config_int(&config, "block_size", USUAL_BLOCK, 2, INT_MAX) - !block->anchor_drafts;
    if (!config_has(&config, "mask_token_id")) {
        config_refuse(&config, "mask_token_id is missing");
    }
    block->mask_token = config_int(&config, "mask_token_id", 0, 0, model->vocabulary - 1);
    read_mask_vector(&config, block, folder);

    if (config_failed(&config)) {
        drafter_free(drafter, NULL);
        return NULL;
    }
    return drafter;
}
