/* The n-gram layer, which Qwen calls PLE. The last few tokens pick rows of a huge table in host
 * memory; these give a value, and keys that say how much of it each stream takes. */
#include "model/blocks/blocks.h"

enum {
    MAX_LAYERS = LOOKUP_MAX_OPS - 1, /* the token embeddings may need a lookup too */
};

enum {
    KEYS,
    VALUE
}; /* the parts of the projection */

typedef struct {
    Injector injector;
    Fold fold;
    const HostTable *table;
    const Weight *in;
    const Vector *key_norm;
    const Vector *query_norm;
    const Vector *history_norm;
    const Vector *convolution;
    size_t ring_offset;
} Ngram;

static void run(const Injector *injector, const Pass *pass)
{
    const Ngram *ngram = (const Ngram *)injector;
    Device *device = pass->device;
    Rows embedded = pass_scratch(pass, 0, ngram->in->shape.columns);
    LookupOp lookup = host_table_lookup(ngram->table, pass_log(pass, pass->token_log), embedded);
    device->ops->lookup(device, &lookup);

    Projected projected =
        projection_run(ngram->in, pass, (Input){.rows = embedded}, embedded.width);
    InjectOp inject = {
        .streams = streams_describe(pass, ngram->fold),
        .keys = projected.parts[KEYS],
        .value = projected.parts[VALUE],
        .key_norm = vector_norm(ngram->key_norm),
        .query_norm = vector_norm(ngram->query_norm),
        .history_norm = vector_norm(ngram->history_norm),
        .convolution = ngram->convolution->values,
        .taps = ngram->convolution->taps,
        .dilation = ngram->table->longest,
        .ring = pass_slot(pass, ngram->ring_offset),
    };
    device->ops->inject(device, &inject);
}

static void lay_out(Injector *injector, StateLayout layout)
{
    Ngram *ngram = (Ngram *)injector;
    int history = (ngram->convolution->taps - 1) * ngram->table->longest;
    size_t bytes =
        ring_bytes(history, ngram->history_norm->count, layout.device->activation_format);
    ngram->ring_offset = layout_take_slot(layout, bytes);
}

static const InjectorMethods METHODS = {.lay_out = lay_out, .run = run};

/* `table` has its shape, but no names yet. */
static Injector *declare(Blueprint *blueprint, const Layer *layer, HostTable table, int taps)
{
    Parameters *parameters = &blueprint->parameters;
    const char *scope = parameters_name(parameters, layer->scope, "ple");
    int width = blueprint->streams * blueprint->hidden;
    table.constants = parameters_name(parameters, scope, "ple_embedding");
    table.module = parameters_name(parameters, table.constants, "ngram_embedding");
    WeightSpec in = {
        .role = WEIGHT_NGRAM,
        .scope = scope,
        .parts =
            {
                [KEYS] = {"key_proj", width, .kind = PART_JOINED},
                [VALUE] = {"value_proj", blueprint->hidden, .kind = PART_SEPARABLE},
            },
        .columns = table.heads * table.width,
    };

    Ngram *ngram = arena_new(&parameters->arena, 1, sizeof *ngram);
    ngram->fold = streams_first_fold(blueprint, layer);
    ngram->table = parameters_add_table(parameters, &table);
    ngram->in = parameters_add_weight(parameters, &in);
    ngram->key_norm = norm_declare(blueprint, VECTOR_INNER_NORM, scope, "norm_key", width);
    ngram->query_norm = norm_declare(blueprint, VECTOR_INNER_NORM, scope, "norm_query", width);
    ngram->history_norm = norm_declare(blueprint, VECTOR_INNER_NORM, scope, "norm_conv", width);
    ngram->convolution = parameters_add_convolution(parameters, scope, width, taps);
    ngram->injector.methods = &METHODS;
    ngram->injector.scratch_width = in.columns + matrix_rows(&ngram->in->shape);
    return &ngram->injector;
}

static HostTable read_table(const Config *config, int hidden)
{
    HostTable table = {.longest = config_int(config, "ngram_size", 3, 2, LOOKUP_MAX_HISTORY)};
    int lengths = table.longest - 1;
    table.heads = lengths * config_int(config, "heads_per_ngram", 8, 1, TABLE_MAX_HEADS / lengths);
    int width = config_width(config, "ple_embed_dim", hidden);
    table.width = width / table.heads;
    if (width % table.heads != 0) {
        config_refuse(config,
                      "ple_embed_dim (%d) must be a multiple of (ngram_size - 1) * heads_per_ngram "
                      "(%d)",
                      width, table.heads);
    }
    if (config_count(config, "eos_token_id") == 0) {
        config_refuse(config, "eos_token_id is missing, and ple_layer_ids needs it");
    } else {
        table.end_token = config_int_at(config, "eos_token_id", 0);
    }
    return table;
}

void ngram_declare_layers(const Config *config, Blueprint *blueprint)
{
    size_t count = config_count(config, "ple_layer_ids");
    if (count == 0) {
        return;
    }
    if (count > MAX_LAYERS) {
        config_refuse(config, "ple_layer_ids must list at most %d layers", MAX_LAYERS);
        return;
    }
    HostTable table = read_table(config, blueprint->hidden);
    int taps = config_int(config, "ple_conv_kernel_size", 4, 1, CONVOLUTION_MAX_TAPS);
    for (size_t index = 0; index < count; index++) {
        int number = config_int_at(config, "ple_layer_ids", index);
        if (number < 1 || number > blueprint->layer_count) {
            config_refuse(config, "ple_layer_ids has %d, but it counts layers from 1 to %d", number,
                          blueprint->layer_count);
            return;
        }
        Layer *layer = &blueprint->layers[number - 1];
        if (!layer->injector) {
            layer->injector = declare(blueprint, layer, table, taps);
        }
    }
}
