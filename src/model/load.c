#include "model/load.h"

#include "model/towers/tower.h"

void load_place_embeddings(const Load *load)
{
    Blueprint *blueprint = load->blueprint;
    if (!load->options->embeddings_on_host) {
        return;
    }
    if (blueprint->head->tied_to) {
        log_line(&load->options->log, LOG_INFO,
                 "--embeddings-on-host saves nothing here: the output head is tied to the "
                 "embeddings, so they stay on the device");
        return;
    }
    HostTable table = host_table_of_tokens(blueprint->embedding->spec.parts[0].name,
                                           blueprint->vocabulary, blueprint->hidden);
    blueprint->embedding->on_host = parameters_add_table(&blueprint->parameters, &table);
}

Format load_table_output(const Load *load, const HostTable *table)
{
    bool fills_residual = table == load->blueprint->embedding->on_host;
    return fills_residual ? FORMAT_F32 : load->device->activation_format;
}

bool load_map_table(const Load *load, HostTable *table, Checkpoint *checkpoint, Error *error)
{
    if (!host_table_open(table, checkpoint, load_table_output(load, table), error)) {
        return false;
    }
    log_line(&load->options->log, LOG_INFO,
             "%s (%.2f GiB) stays in host memory, mapped from the checkpoint's files",
             table->module, (double)row_table_bytes(table->rows) / (1 << 30));
    return true;
}

bool load_goes_on(const Load *load, Error *error)
{
    const atomic_bool *abandon = load->options->abandon;
    return (peers_go_on(load->device->peers) && !(abandon && atomic_load(abandon))) ||
           error_set(error, ERROR_SYSTEM, "loading the weights was abandoned");
}

bool load_create_matrix(const Load *load, Weight *weight, Error *error)
{
    if (!load_goes_on(load, error)) {
        return false;
    }
    weight->matrix = load->device->methods->matrix_create(load->device, &weight->shape, error);
    return weight->matrix || error_prefix(error, "%s", weight_module(weight, (PartIndex){0}).text);
}

bool load_floats(const Load *load, const float *values, int count, float **on_device, Error *error)
{
    Device *device = load->device;
    size_t bytes = (size_t)count * sizeof *values;
    *on_device = device->methods->allocate(device, bytes, error);
    return *on_device && device->methods->upload(device, *on_device, values, bytes, error);
}

bool load_vector(const Load *load, Vector *vector, float *values, Error *error)
{
    if (load->blueprint->split.ranks > 1) {
        vector->whole = digest_extend((Digest){0}, values, vector->count * sizeof *values);
    }
    int lines = MAX(vector->taps, 1);
    cut_values(vector->cut, values, lines, vector->count / lines);
    return vector_held(vector) == 0 ||
           load_floats(load, values, vector_held(vector), &vector->values, error);
}

static bool load_computed(const Load *load, Error *error)
{
    for (Vector *vector = load->blueprint->parameters.vectors; vector; vector = vector->next) {
        if (vector->role == VECTOR_COMPUTED &&
            !load_floats(load, vector->computed, vector->count, &vector->values, error)) {
            return false;
        }
    }
    return true;
}

/* Nothing is streamed to a hollow device, so a checkpoint's matrices are still to be made. */
static bool make_hollow_matrices(const Load *load, Error *error)
{
    for (Weight *weight = load->blueprint->parameters.weights; weight; weight = weight->next) {
        if (weight_needs_matrix(weight) && !weight->matrix &&
            !load_create_matrix(load, weight, error)) {
            return false;
        }
    }
    return true;
}

bool load_parameters(const Load *load, Format plain, Error *error)
{
    load_choose_cache(load);
    bool (*read)(const Load *, Error *) = load->tower ? tower_read_checkpoint : load_checkpoint;
    return load_computed(load, error) &&
           (load->options->dummy ? load_dummy(load, plain, error) : read(load, error)) &&
           (!load->device->hollow || make_hollow_matrices(load, error));
}
