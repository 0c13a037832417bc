/* A model on a group of devices. */
#include "base/thread_pool.h"
#include "kernels/group/group.h"
#include "model/model_internal.h"
#include "model/traffic.h"

/* ---- Loading ---- */

typedef struct {
    Model *model;
    LoadOptions options;
} Loading;

/* What each rank tells the others once it has its weights. */
typedef struct {
    ModelSizes sizes;
    Digest identity;
} Loaded;

static LoadOptions options_for_rank(const Loading *job, int rank)
{
    Extent local = group_local_ranks(job->model->group);
    LoadOptions options = job->options;
    int threads = options.threads ? options.threads : thread_pool_usable_cores();
    options.threads = MAX(threads / local.count, 1);
    if (rank != local.first) {
        options.log = (Log){0}; /* it would say the same */
    }
    return options;
}

/* A group's memory is its ranks' in equal parts, so every rank's pages and slots are as large as
 * the largest. */
static ModelSizes add_sizes(const Loaded *all, int ranks)
{
    ModelSizes total = {.on_host = all[0].sizes.on_host};
    for (int rank = 0; rank < ranks; rank++) {
        const ModelSizes *sizes = &all[rank].sizes;
        total.page = MAX(total.page, ranks * sizes->page);
        total.slot = MAX(total.slot, ranks * sizes->slot);
        total.weights += sizes->weights;
        total.always_read += sizes->always_read;
        total.expert += sizes->expert;
        total.cache_token += sizes->cache_token;
        total.sparse_token += sizes->sparse_token;
        total.sparse_positions = MAX(total.sparse_positions, sizes->sparse_positions);
        total.window_token += sizes->window_token;
        total.window_positions = MAX(total.window_positions, sizes->window_positions);
        total.recurrent += sizes->recurrent;
    }
    return total;
}

static Digest join_identities(const Loaded *all, Split split)
{
    const int32_t manner[] = {SPLIT_VERSION, split.ranks, split.team};
    Digest identity = digest_extend((Digest){0}, manner, sizeof manner);
    for (int rank = 0; rank < split.ranks; rank++) {
        identity = digest_extend(identity, &all[rank].identity, sizeof(Digest));
    }
    return identity;
}

static Digest digest_parameters(Digest digest, const Parameters *parameters)
{
    for (const Weight *weight = parameters->weights; weight; weight = weight->next) {
        digest = digest_extend(digest, &weight->shape.format, sizeof weight->shape.format);
    }
    for (const Vector *vector = parameters->vectors; vector; vector = vector->next) {
        digest = digest_extend(digest, &vector->whole, sizeof vector->whole);
    }
    return digest;
}

/* What ranks on different hosts can compare. The identity of their files differs even for copies.
 * But each reads every vector whole, and training leaves few of those as they were. */
static Digest digest_recipe(const Model *model, const LoadOptions *options)
{
    const Description *description = &model->description;
    const int32_t choices[] = {
        description->blueprint.split.team, options->dummy,        options->fp8_cache,
        options->embeddings_on_host,       options->prefill_bits, model_drafts(model)};
    Digest digest = digest_extend((Digest){0}, choices, sizeof choices);
    digest = digest_parameters(digest, &description->blueprint.parameters);
    if (model->drafter) {
        digest = digest_parameters(digest, &model->drafter->blueprint.parameters);
    }
    return digest_extend(digest, description->config_text, strlen(description->config_text));
}

/* One rank may lack the room for a tower, or on another host its processor's file. */
static bool agree_on_tower(Model *own, const Log *log, Error *error)
{
    Digest mine = {0};
    if (own->tower) {
        const TowerInfo *info = &own->tower->info;
        mine = digest_extend(info->identity, &info->settings, sizeof info->settings);
    }
    Digest all[MAX_RANKS];
    if (!group_gather(own->pass.device, &mine, all, sizeof mine, error)) {
        return false;
    }
    for (int rank = 0; own->tower && rank < own->description.blueprint.split.ranks; rank++) {
        if (!digest_equal(&all[rank], &mine)) {
            model_forgo_tower(own, "not all ranks have loaded the same");
            log_line(log, LOG_WARNING, "skipping the vision tower: %s", own->why_no_tower);
        }
    }
    return true;
}

static bool load_rank(const void *arguments, int rank, Error *error)
{
    const Loading *job = arguments;
    Model *model = job->model;
    Device *device = group_rank(model->group, rank);
    Split split = {
        .rank = rank, .ranks = model->group->ranks, .team = MAX(job->options.cache_spread, 1)};
    LoadOptions options = options_for_rank(job, rank);
    Model *own = model_open_rank(model->folder, model->overrides, split, error);
    model->ranks[rank] = own;
    if (!own || !model_load(own, device, &options, error)) {
        return false;
    }
    Digest recipe = digest_recipe(own, &options);
    Loaded all[MAX_RANKS];
    if (!group_agree(device, &recipe, sizeof recipe, "its config or its weights", error) ||
        !agree_on_tower(own, &options.log, error) ||
        !group_gather(device, &(Loaded){own->sizes, own->identity}, all, sizeof *all, error)) {
        return false;
    }
    ModelSizes total = add_sizes(all, split.ranks);
    own->sizes.page = total.page / split.ranks;
    own->sizes.slot = total.slot / split.ranks;
    own->pass.pool.page_stride = own->sizes.page;
    own->pass.slots.slot_stride = own->sizes.slot;
    if (rank == group_local_ranks(model->group).first) {
        model->sizes = total;
        model->identity = join_identities(all, split);
    }
    return true;
}

bool ranks_load(Model *model, Device *group, const LoadOptions *options, Error *error)
{
    model->group = group;
    Loading job = {model, *options};
    bool ok = group_run(group, JOB("loading the weights", load_rank, job), error);
    group_settle(group); /* the ranks have borrowed from the options */
    return ok;
}

/* ---- Running ---- */

typedef struct {
    Model *model;
    StepCounts limits;
} Reserving;

static bool reserve_rank(const void *arguments, int rank, Error *error)
{
    const Reserving *job = arguments;
    return model_reserve(job->model->ranks[rank], job->limits, error);
}

bool ranks_reserve(Model *model, StepCounts limits, Error *error)
{
    Reserving job = {model, limits};
    return group_run(model->group, JOB("allocating memory", reserve_rank, job), error);
}

static bool reserve_rank_tower(const void *arguments, int rank, Error *error)
{
    const Reserving *job = arguments;
    return model_reserve_tower(job->model->ranks[rank], job->limits, error);
}

bool ranks_reserve_tower(Model *model, StepCounts limits, Error *error)
{
    Reserving job = {model, limits};
    return group_run(model->group, JOB("allocating memory", reserve_rank_tower, job), error);
}

typedef struct {
    Model *model;
    const char *reason;
} Dropping;

static bool drop_rank_tower(const void *arguments, int rank, Error *error)
{
    const Dropping *job = arguments;
    return model_drop_tower(job->model->ranks[rank], job->reason, error);
}

bool ranks_drop_tower(Model *model, const char *reason, Error *error)
{
    model->sizes.weights -= model->group->ranks * model_tower(model)->weights;
    Dropping job = {model, reason};
    return group_run(model->group, JOB("freeing memory", drop_rank_tower, job), error);
}

static void run_rank(Device *device, const void *context)
{
    const Model *model = context;
    Program program = model_program(model->ranks[device->peers->rank]);
    program.run(device, program.context);
}

Program ranks_program(const Model *model)
{
    return (Program){.run = run_rank, .context = model};
}

void ranks_bind_state(Model *model, void *pool, void *slots)
{
    for (int rank = 0; rank < MAX_RANKS; rank++) {
        if (model->ranks[rank]) {
            model_bind_state(model->ranks[rank], group_part(model->group, pool, rank),
                             group_part(model->group, slots, rank));
        }
    }
}

const Model *ranks_any(const Model *model)
{
    return model->group ? model->ranks[group_local_ranks(model->group).first] : model;
}

/* As in forward.c: a sum after the embedding, unless the host has that, and two in each layer. */
Traffic model_traffic(const Model *model)
{
    const Blueprint *blueprint = &ranks_any(model)->description.blueprint;
    return (Traffic){
        .sums = !blueprint->embedding->on_host + 2 * blueprint->layer_count,
        .sum_bytes = blueprint->hidden * sizeof(float),
        .join_bytes = blueprint->vocabulary * sizeof(float),
    };
}

bool ranks_close(Model *model)
{
    if (!group_settle(model->group)) {
        return false;
    }
    for (int rank = 0; rank < MAX_RANKS; rank++) {
        model_close(model->ranks[rank]);
    }
    return true;
}
