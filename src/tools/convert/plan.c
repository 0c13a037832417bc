#include "tools/convert/plan.h"

#include <stdlib.h>

#include "base/memory.h"
#include "weights/quantize.h"
#include "weights/shard_writer.h"

/* Shards follow the source's, and a larger one is cut. */
static const uint64_t MAX_SHARD_BYTES = 16000000000;
static const size_t MAX_HEADER_ROOM = SAFETENSORS_MAX_HEADER_BYTES / 2;

/* The first pass has found it before. */
static StoredMatrix source_of(const Plan *plan, const Weight *weight, PartIndex index)
{
    StoredMatrix source;
    Error error;
    bool found = reader_find_rows(plan->reader, weight, index, 0, &source, &error);
    assert(found);
    return source;
}

static bool is_stacked(const StoredMatrix *source)
{
    return source->values->shape.rank > 2;
}

/* A stack in NVFP4 is ModelOpt's, and so is the dialect that is written around it. */
static bool stays_stacked(const Plan *plan, const StoredMatrix *source)
{
    return is_stacked(source) &&
           (plan->dialect == RECIPE_NONE || source->stored.format == FORMAT_NVFP4);
}

static const Weight *first_weight(const Plan *plan)
{
    return plan->reader->load->blueprint->parameters.weights;
}

/* The tensors of any other weight are copied. */
static bool is_rewritten(const Plan *plan, const Weight *weight)
{
    return weight_needs_matrix(weight) && quantize_makes(weight->shape.format) &&
           !reader_shares_module(plan->reader, weight);
}

/* ---- Names ---- */

static void keep_names(PlannedPart *part)
{
    const StoredMatrix *source = &part->source;
    part->values = string_copy(source->values->name);
    part->values_dtype = source->values->dtype;
    if (source->scales) {
        part->scales = string_copy(source->scales->name);
        part->scales_dtype = source->scales->dtype;
        return;
    }
    /* The streams do not say which dtype an E8M0 had, but the name tells the dialect. */
    const char *stream = source->compressed.streams[0]->name;
    part->scales = memory_copy(stream, (size_t)(strrchr(stream, '.') - stream));
    if (source->stored.format == FORMAT_MXFP4 &&
        strcmp(strrchr(part->scales, '.'), ".scale") == 0) {
        part->scales_dtype = "F8_E8M0";
    }
}

PlannedPart plan_part(const Plan *plan, const Weight *weight, PartIndex index)
{
    bool is_nvfp4 = weight->shape.format == FORMAT_NVFP4;
    bool is_mxfp8 = weight->shape.format == FORMAT_MXFP8;
    PlannedPart part = {
        .source = source_of(plan, weight, index),
        .module =
            checkpoint_stored_name(plan->reader->checkpoint, weight_module(weight, index).text),
        .values_dtype = is_mxfp8 ? "F8_E4M3" : "U8",
        .scales_dtype = is_nvfp4 ? "F8_E4M3" : "U8",
    };
    /* Another dialect would need the reciprocal of a stored global scale, which is not exact. */
    if (plan->dialect == RECIPE_NONE || part.source.stored.format == FORMAT_NVFP4) {
        keep_names(&part);
        return part;
    }
    bool is_modelopt = plan->dialect == RECIPE_MODELOPT;
    part.values =
        string_format("%s.%s", part.module, is_modelopt || is_mxfp8 ? "weight" : "weight_packed");
    part.scales = string_format("%s.weight_scale", part.module);
    if (is_nvfp4) {
        part.global_scale = string_format("%s.%s", part.module,
                                          is_modelopt ? "weight_scale_2" : "weight_global_scale");
    }
    return part;
}

void planned_part_free(PlannedPart *part)
{
    free(part->module);
    free(part->values);
    free(part->scales);
    free(part->global_scale);
}

/* ---- Choices ---- */

typedef struct {
    bool quantizes;
    bool has_modelopt;
    bool has_stored_fp4;
    bool has_fp4_experts;
    bool has_nvfp4_experts;
    bool has_fp8;             /* in FORMAT_FP8 */
    StoredMatrix stacked_fp4; /* with no values if there is none */
} Survey;

static Survey survey(Plan *plan)
{
    Survey found = {0};
    for (const Weight *weight = first_weight(plan); weight; weight = weight->next) {
        found.has_fp8 |= weight_needs_matrix(weight) && weight->shape.format == FORMAT_FP8;
        for (int position = 0; is_rewritten(plan, weight) && position < weight_part_count(weight);
             position++) {
            StoredMatrix source = source_of(plan, weight, weight_part_at(weight, position));
            Format stored = source.stored.format;
            found.quantizes |= !format_is_quantized(stored);
            found.has_modelopt |= stored == FORMAT_NVFP4 && !strstr(source.name, ".weight_packed");
            found.has_stored_fp4 |= format_is_fp4(stored);
            found.has_nvfp4_experts |=
                weight->spec.experts > 0 && weight->shape.format == FORMAT_NVFP4;
            found.has_fp4_experts |=
                weight->spec.experts > 0 && format_is_fp4(weight->shape.format);
            if (format_is_fp4(stored) && is_stacked(&source)) {
                found.stacked_fp4 = source;
            }
            plan->had_streams |= source.compressed.codec != CSF_NONE;
        }
    }
    return found;
}

/* Other engines know NVFP4 with CSF only as ModelOpt's. */
static RecipeMethod choose_dialect(const Recipe *recipe, const Survey *found, ScaleChoice scales)
{
    bool is_free = !recipe_exists(recipe) && !found->has_stored_fp4;
    bool is_modelopt = found->has_modelopt || recipe->method == RECIPE_MODELOPT ||
                       (is_free && scales == SCALES_COMPRESSED && found->has_nvfp4_experts);
    return is_modelopt ? RECIPE_MODELOPT : RECIPE_COMPRESSED_TENSORS;
}

static bool check_compressible(const Plan *plan, const Survey *found, Error *error)
{
    if (!found->has_fp4_experts) {
        return error_field(error, "csf",
                           "--csf compresses the scales of FP4 experts, and there would be none: "
                           "%s",
                           plan->reader->load->blueprint->experts > 0
                               ? "add --quantization nvfp4 or mxfp4"
                               : "leave the flag out for a dense model");
    }
    if (found->stacked_fp4.values && stays_stacked(plan, &found->stacked_fp4)) {
        return error_field(error, "csf",
                           "CSF has no form for experts that are stacked, as in tensor %s: leave "
                           "--csf out",
                           found->stacked_fp4.name);
    }
    for (const Weight *weight = first_weight(plan); weight; weight = weight->next) {
        const MatrixShape *shape = &weight->shape;
        if (is_rewritten(plan, weight) && plan_compresses(plan, weight) &&
            !csf_fits_slabs(shape->format, shape->part_rows[0],
                            shape->columns / format_group(shape->format))) {
            return error_field(error, "csf", "%s has too many scales for CSF: pass --no-csf",
                               weight_module(weight, (PartIndex){0}).text);
        }
    }
    return true;
}

/* Other engines would not know the pieces that we would cut such a module into. */
static bool check_shared_modules(const Plan *plan, Error *error)
{
    for (const Weight *weight = first_weight(plan); weight; weight = weight->next) {
        if (!weight_needs_matrix(weight) || !reader_shares_module(plan->reader, weight)) {
            continue;
        }
        StoredMatrix source = source_of(plan, weight, (PartIndex){0});
        if (source.stored.format != weight->shape.format) {
            return error_field(
                error, "module_format",
                "tensor %s holds several projections, and cannot be converted: spare "
                "it with --module-format self_attn=%s",
                source.name, format_name(source.stored.format));
        }
    }
    return true;
}

/* ---- Items ---- */

static void add_item(Plan *plan, Item item)
{
    plan->items = memory_grow(plan->items, &plan->capacity, plan->count + 1, sizeof *plan->items);
    plan->items[plan->count++] = item;
    plan->bytes += item.bytes;
}

static size_t part_header_room(const Plan *plan, const Weight *weight, const PlannedPart *part)
{
    size_t room = shard_header_room(part->values);
    room += part->global_scale ? shard_header_room(part->global_scale) : 0;
    if (!plan_compresses(plan, weight)) {
        return room + shard_header_room(part->scales);
    }
    for (const CsfStream *stream = csf_streams(CSF_SLABS, weight->shape.format); stream->suffix;
         stream++) {
        room += shard_header_room(part->scales) + strlen(".") + strlen(stream->suffix);
    }
    return room;
}

/* `replaced` has a flag for each of the source's tensors. */
static void mark_replaced(const Plan *plan, const StoredMatrix *source, bool *replaced)
{
    const Tensor *first = checkpoint_tensors(plan->reader->checkpoint)->items;
    replaced[source->values - first] = true;
    if (source->scales) {
        replaced[source->scales - first] = true;
    }
    for (int i = 0; i < CSF_MAX_STREAMS && source->compressed.streams[i]; i++) {
        replaced[source->compressed.streams[i] - first] = true;
    }
}

static void add_expert(Plan *plan, const Weight *weight, int expert, bool *replaced)
{
    Item item = {
        .tensor = source_of(plan, weight, (PartIndex){expert, 0}).values,
        .weight = weight,
        .expert = expert,
    };
    for (int index = 0; index < weight->shape.part_count; index++) {
        PlannedPart part = plan_part(plan, weight, (PartIndex){expert, index});
        const StoredRows *stored = &part.source.stored;
        item.bytes += format_value_bytes(stored->format, (size_t)stored->rows * stored->columns);
        item.header_room += part_header_room(plan, weight, &part);
        mark_replaced(plan, &part.source, replaced);
        planned_part_free(&part);
    }
    add_item(plan, item);
}

static void add_items(Plan *plan)
{
    const TensorList *tensors = checkpoint_tensors(plan->reader->checkpoint);
    bool *replaced = memory_new(tensors->count, sizeof *replaced);
    for (const Weight *weight = first_weight(plan); weight; weight = weight->next) {
        if (!is_rewritten(plan, weight)) {
            continue;
        }
        StoredMatrix first = source_of(plan, weight, (PartIndex){0});
        for (int expert = 0; !stays_stacked(plan, &first) && expert < weight->shape.experts;
             expert++) {
            add_expert(plan, weight, expert, replaced);
        }
    }
    for (size_t i = 0; i < tensors->count; i++) {
        const Tensor *tensor = &tensors->items[i];
        if (!replaced[i]) {
            size_t room = shard_header_room(tensor->name);
            add_item(plan, (Item){.tensor = tensor, .bytes = tensor->bytes, .header_room = room});
        }
    }
    free(replaced);
}

/* As they lie in the source, so that it is read from start to end. */
static int compare_items(const void *left_item, const void *right_item)
{
    const Item *left = left_item;
    const Item *right = right_item;
    int order = strcmp(left->tensor->file, right->tensor->file);
    if (order == 0 && left->tensor->data != right->tensor->data) {
        order = left->tensor->data < right->tensor->data ? -1 : 1;
    }
    order = order ? order : strcmp(left->tensor->name, right->tensor->name);
    return order ? order : left->expert - right->expert;
}

static void assign_shards(Plan *plan)
{
    qsort(plan->items, plan->count, sizeof *plan->items, compare_items);
    uint64_t bytes = 0;
    size_t room = 0;
    for (size_t i = 0; i < plan->count; i++) {
        Item *item = &plan->items[i];
        bytes += item->bytes;
        room += item->header_room;
        if (i == 0 || strcmp(item->tensor->file, item[-1].tensor->file) != 0 ||
            bytes > MAX_SHARD_BYTES || room > MAX_HEADER_ROOM) {
            plan->shard_count++;
            bytes = item->bytes;
            room = item->header_room;
        }
        item->shard = plan->shard_count - 1;
    }
}

bool plan_make(const Reader *reader, ScaleChoice scales, Plan *plan, Error *error)
{
    plan->reader = reader;
    if (!check_shared_modules(plan, error)) {
        return false;
    }
    Survey found = survey(plan);
    if (found.quantizes) {
        plan->dialect = choose_dialect(reader->load->recipe, &found, scales);
    }
    if (found.quantizes && found.has_fp8 && reader->load->recipe->method != plan->dialect) {
        return error_field(error, "module_format",
                           "this checkpoint's FP8 is in a dialect that cannot name another format: "
                           "give --module-format to the command that loads it instead");
    }
    plan->compresses = scales == SCALES_COMPRESSED ||
                       (scales == SCALES_AS_STORED && plan->had_streams && found.has_fp4_experts);
    if (plan->compresses && !check_compressible(plan, &found, error)) {
        return false;
    }
    add_items(plan);
    assign_shards(plan);
    return true;
}

void plan_free(Plan *plan)
{
    free(plan->items);
}
