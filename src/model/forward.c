#include "model/forward.h"

#include "model/drafters/drafter.h"
#include "model/towers/tower.h"

/* One of several ranks writes only its term of an output, and add_terms() makes the whole. */
static ExchangeOp describe_sum(const Pass *pass, Output output, bool has_no_term)
{
    return (ExchangeOp){.own = pass->term, .has_no_term = has_no_term, .output = output};
}

static Output output_for_rank(const ExchangeOp *sum)
{
    return sum->own.data ? (Output){.rows = sum->own, .sum = sum} : sum->output;
}

static Branch branch_for_rank(Branch branch, const ExchangeOp *sum)
{
    return (Branch){.input = branch.input, .output = output_for_rank(sum)};
}

static void add_terms(const Pass *pass, const ExchangeOp *sum)
{
    if (sum->own.data) {
        pass->device->ops->exchange(pass->device, sum);
    }
}

void forward_embed(const Blueprint *blueprint, const Pass *pass)
{
    Device *device = pass->device;
    const Weight *embedding = blueprint->embedding;
    Output output = {.rows = pass->residual};
    ExchangeOp sum = describe_sum(pass, output, !embedding->matrix);
    EmbedOp embed = {
        .table = embedding->matrix,
        .first_token = embedding->spec.parts[0].cut.runs[0].first,
        .tokens = pass_log(pass, pass->token_log),
        .output = output_for_rank(&sum).rows,
    };
    device->ops->embed(device, &embed);

    if (embedding->on_host) {
        LookupOp lookup = host_table_lookup(embedding->on_host, embed.tokens, output.rows);
        device->ops->lookup(device, &lookup);
    } else {
        add_terms(pass, &sum);
    }
}

void forward_mix(const Layer *layer, const Pass *pass, Branch branch)
{
    ExchangeOp sum = describe_sum(pass, branch.output, layer->mixer->has_no_output);
    layer->mixer->methods->run(layer->mixer, pass, branch_for_rank(branch, &sum));
    add_terms(pass, &sum);
}

void forward_feed(const Layer *layer, const Pass *pass, Branch branch)
{
    ExchangeOp sum = describe_sum(pass, branch.output, layer->ffn->has_no_output);
    if (!sum.has_no_term) {
        layer->ffn->methods->run(layer->ffn, pass, branch_for_rank(branch, &sum));
    }
    add_terms(pass, &sum);
}

void forward_layer(const Layer *layer, const Pass *pass)
{
    forward_mix(layer, pass, residual_open(layer->before_mixer, pass));
    forward_feed(layer, pass, residual_open(layer->before_ffn, pass));
}

void forward_context(const Layer *layer, const Pass *pass, Input input)
{
    layer->mixer->methods->run(layer->mixer, pass, (Branch){.input = input, .is_context = true});
}

Input forward_head(const Blueprint *blueprint, const Pass *pass)
{
    Device *device = pass->device;
    int ranks = blueprint->split.ranks;
    Input last = residual_open(blueprint->before_head, pass).input;
    if (!weight_is_empty(blueprint->head)) {
        Output own = {.rows = ranks > 1 ? pass->own_logits : pass->logits};
        LinearOp head = weight_linear(blueprint->head, last, own);
        head.samples_only = true;
        device->ops->linear(device, &head);
    }
    if (ranks > 1) {
        ExchangeOp join = {
            .kind = EXCHANGE_JOIN,
            .own = pass->own_logits,
            .output = {.rows = pass->logits},
            .samples_only = true,
        };
        for (int rank = 0; rank < ranks; rank++) {
            join.columns[rank] = split_vocabulary(blueprint->vocabulary, ranks, rank);
        }
        device->ops->exchange(device, &join);
    }
    return last;
}

void forward_sample(const Pass *pass)
{
    SampleOp sample = {.logits = pass->logits, .tokens = pass_log(pass, pass->token_log)};
    pass->device->ops->sample(pass->device, &sample);
}

/* A layer's output has joined the residual only once the next branch is open. */
static void offer_output(const Drafter *drafter, const Pass *pass, int layer, Input next)
{
    if (drafter && drafter->methods->tap) {
        drafter->methods->tap(drafter, pass, layer, next);
    }
}

void forward_step(const Blueprint *blueprint, const Tower *tower, const Drafter *drafter,
                  const Pass *pass)
{
    CopyOp copy = {
        .pages = pass->pool.base,
        .page_bytes = pass->pool.page_stride,
        .slots = pass->slots.base,
        .slot_bytes = pass->slots.slot_stride,
    };
    pass->device->ops->copy(pass->device, &copy);

    if (tower) {
        tower_run(tower, pass->device);
    }
    forward_embed(blueprint, pass);
    if (tower) {
        tower_splice(tower, pass);
    }
    for (int index = 0; index < blueprint->layer_count; index++) {
        const Layer *layer = &blueprint->layers[index];
        if (layer->injector) {
            layer->injector->methods->run(layer->injector, pass);
        }
        Branch mixing = residual_open(layer->before_mixer, pass);
        offer_output(drafter, pass, index - 1, mixing.input);
        forward_mix(layer, pass, mixing);
        forward_feed(layer, pass, residual_open(layer->before_ffn, pass));
    }
    Input last = forward_head(blueprint, pass);
    offer_output(drafter, pass, blueprint->layer_count - 1, last);
    forward_sample(pass);

    if (drafter) {
        drafter->methods->run(drafter, pass, last);
    }
}
