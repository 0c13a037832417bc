#include "tools/inspect/census.h"

#include <ctype.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/memory.h"
#include "weights/container.h"
#include "weights/mapping.h"
#include "weights/safetensors.h"

/* ---- Parts ---- */

/* The first whose word is in a tensor's name has it. The report lists them last to first. */
static const struct {
    const char *name;
    const char *words[6];
} PARTS[] = {
    {"vision and audio", {"visual.", "vision", "audio", "speech", "projector"}},
    {"drafter", {"mtp."}},
    {CENSUS_NGRAM_PART, {".ple.", "ngram", "engram"}},
    {"norms", {"norm", "ln_"}},
    {"residual streams", {"hyper_connection", "hc_", "_hc."}},
    {"routers", {".gate.", "router", "shared_expert_gate"}},
    {"shared experts", {"shared_expert"}},
    {"routed experts", {".experts."}},
    {"feed-forward", {"mlp", "ffn", "feed_forward"}},
    {"recurrent mixers", {"linear_attn", "mamba"}},
    {"attention", {"attn", "attention"}},
    {"output head", {"lm_head", "head.weight"}},
    {"embeddings", {"embed", "wte.", "wpe."}},
};

static const char OTHER_PART[] = "other";

static const char *part_of(const char *tensor)
{
    for (size_t part = 0; part < COUNT_OF(PARTS); part++) {
        for (const char *const *word = PARTS[part].words; *word; word++) {
            if (strstr(tensor, *word)) {
                return PARTS[part].name;
            }
        }
    }
    return OTHER_PART;
}

static size_t place_of(const char *part)
{
    for (size_t index = 0; index < COUNT_OF(PARTS); index++) {
        if (PARTS[index].name == part) {
            return COUNT_OF(PARTS) - 1 - index;
        }
    }
    return COUNT_OF(PARTS);
}

static CensusLine make_line(const char *tensor, const char *format, uint64_t parameters,
                            uint64_t bytes)
{
    CensusLine line = {.part = part_of(tensor), .parameters = parameters, .bytes = bytes};
    for (size_t i = 0; format[i] && i + 1 < sizeof line.format; i++) {
        line.format[i] = (char)tolower(format[i]);
    }
    return line;
}

static int compare_lines(const CensusLine *a, const CensusLine *b)
{
    if (a->part != b->part) {
        return place_of(a->part) < place_of(b->part) ? -1 : 1;
    }
    return strcmp(a->format, b->format);
}

static void add_line(Census *census, CensusLine line)
{
    size_t at = 0;
    while (at < census->count && compare_lines(&census->lines[at], &line) < 0) {
        at++;
    }
    if (at < census->count && compare_lines(&census->lines[at], &line) == 0) {
        census->lines[at].parameters += line.parameters;
        census->lines[at].bytes += line.bytes;
    } else {
        census->lines =
            memory_grow(census->lines, &census->capacity, census->count + 1, sizeof line);
        memmove(&census->lines[at + 1], &census->lines[at], (census->count++ - at) * sizeof line);
        census->lines[at] = line;
    }
    census->parameters += line.parameters;
    census->bytes += line.bytes;
}

/* ---- Formats ---- */

/* The tensors of a quantized module differ only in how their names end. One has the values. */
static const char *const VALUE_ENDINGS[] = {
    ".weight", ".weight_packed", ".qweight",
    "_blocks", ".blocks",        "", /* as a stack may have none */
};

/* The others. The scales of blocks come first, to tell formats apart by. */
static const char *const COMPANION_ENDINGS[] = {
    ".weight_scale",
    ".scale",
    "_scales",
    ".scales",
    ".weight_scale_inv",
    "_scale_inv",
    "_weight_scale",
    ".weight_scale_2",
    "_weight_scale_2",
    "_input_scale",
    ".weight_global_scale",
    ".input_scale",
    ".input_global_scale",
    ".weight_zero_point",
    ".weight_shape",
    ".qzeros",
    ".g_idx",
    ".biases",
};

/* Scales in CSF. The first that a module has tells its format. */
static const struct {
    const char *ending;
    const char *format;
} STREAMS[] = {
    {".weight_scale.nvfp4_csf_fixed", "nvfp4 csf"},
    {".weight_scale.mxfp4_csf_fixed", "mxfp4 csf"},
    {".scale.mxfp4_csf_fixed", "mxfp4 csf"},
    {".weight_scale.csf32_bases", "fp4 csf"},
    {".scale.csf32_bases", "fp4 csf"},
};

/* The first that matches holds. The dtypes are shell patterns; "" is a module with no scales. */
static const struct {
    const char *values;
    const char *scales;
    const char *format;
    int packed; /* parameters in one element */
} ENCODINGS[] = {
    {"U8", "F8_E4M3", "nvfp4", 2}, {"[UI]8", "F8_E8M0", "mxfp4", 2},
    {"[UI]8", "U8", "mxfp4", 2},   {"F8_E4M3", "U8", "mxfp8", 1},
    {"F8_*", "*", "fp8", 1},       {"[UI]32", "?*", "packed int", 8}, /* nearly always of 4 bits */
};

static int compare_names(const void *left, const void *right)
{
    return strcmp(((const Tensor *)left)->name, ((const Tensor *)right)->name);
}

/* A module's name, as the start of a tensor's. */
typedef struct {
    const char *text;
    int length; /* negative if the tensor has no such ending */
} Stem;

static Stem stem_of(const char *name, const char *const *endings, size_t count)
{
    size_t length = strlen(name);
    for (size_t i = 0; i < count; i++) {
        size_t ending = strlen(endings[i]);
        if (length >= ending && strcmp(name + length - ending, endings[i]) == 0) {
            return (Stem){name, (int)(length - ending)};
        }
    }
    return (Stem){name, -1};
}

static const Tensor *find_member(const TensorList *tensors, Stem stem, const char *const *endings,
                                 size_t count)
{
    const Tensor *found = NULL;
    for (size_t i = 0; stem.length >= 0 && !found && i < count; i++) {
        char *name = string_format("%.*s%s", stem.length, stem.text, endings[i]);
        found = bsearch(&(Tensor){.name = name}, tensors->items, tensors->count, sizeof *found,
                        compare_names);
        free(name);
    }
    return found;
}

static uint64_t count_elements(const Tensor *tensor)
{
    uint64_t elements = 1;
    for (int i = 0; i < tensor->shape.rank; i++) {
        elements *= (uint64_t)tensor->shape.sizes[i];
    }
    return elements;
}

static CensusLine describe_values(const TensorList *tensors, const Tensor *values)
{
    Stem stem = stem_of(values->name, VALUE_ENDINGS, COUNT_OF(VALUE_ENDINGS));
    const Tensor *scales =
        find_member(tensors, stem, COMPANION_ENDINGS, COUNT_OF(COMPANION_ENDINGS));
    CensusLine line = make_line(values->name, values->dtype, count_elements(values), values->bytes);
    for (size_t i = 0; i < COUNT_OF(STREAMS); i++) {
        if (find_member(tensors, stem, &STREAMS[i].ending, 1)) {
            return make_line(values->name, STREAMS[i].format, 2 * line.parameters, line.bytes);
        }
    }
    for (size_t i = 0; i < COUNT_OF(ENCODINGS); i++) {
        if (fnmatch(ENCODINGS[i].values, values->dtype, 0) == 0 &&
            fnmatch(ENCODINGS[i].scales, scales ? scales->dtype : "", 0) == 0) {
            snprintf(line.format, sizeof line.format, "%s", ENCODINGS[i].format);
            line.parameters *= (uint64_t)ENCODINGS[i].packed;
            break;
        }
    }
    return line;
}

static CensusLine describe_tensor(const TensorList *tensors, const Tensor *tensor)
{
    /* A stream of CSF is called as its scales would be, and more. */
    char *name = string_copy(tensor->name);
    char *last_part = strrchr(name, '.');
    if (last_part && strstr(last_part, "csf")) {
        *last_part = '\0';
    }
    Stem stem = stem_of(name, COMPANION_ENDINGS, COUNT_OF(COMPANION_ENDINGS));
    const Tensor *values = find_member(tensors, stem, VALUE_ENDINGS, COUNT_OF(VALUE_ENDINGS));
    free(name);
    CensusLine line = describe_values(tensors, values ? values : tensor);
    if (values) {
        line.parameters = 0;
        line.bytes = tensor->bytes;
    }
    return line;
}

/* ---- Sources ---- */

/* The tensors' data is of no use afterwards. */
static bool read_header(const char *folder, const char *name, TensorList *tensors, Error *error)
{
    char *path = string_format("%s/%s", folder, name);
    Mapping file;
    bool ok = mapping_open(path, &file, error) &&
              safetensors_parse(path, file.bytes, file.size, tensors, error);
    mapping_close(&file);
    free(path);
    return ok;
}

/* A folder with an index and none of its shards is one whose weights are still to come. */
static bool check_presence(const char *folder, const FileNames *shards, Error *error)
{
    size_t missing = 0;
    const char *first = NULL;
    for (size_t i = 0; i < shards->count; i++) {
        char *path = string_format("%s/%s", folder, shards->names[i]);
        if (!file_exists(path) && missing++ == 0) {
            first = shards->names[i];
        }
        free(path);
    }
    return !first || error_set(error, missing == shards->count ? ERROR_NOT_FOUND : ERROR_INVALID,
                               "%s lacks %zu of its %zu shards, such as %s: finish the download",
                               folder, missing, shards->count, first);
}

bool census_of_folder(const char *folder, Census *census, Error *error)
{
    char *root = NULL;
    FileNames shards = {0};
    TensorList tensors = {0};
    bool ok = container_locate_shards(folder, &root, &shards, error) &&
              check_presence(root, &shards, error);
    for (size_t i = 0; ok && i < shards.count; i++) {
        ok = read_header(root, shards.names[i], &tensors, error);
    }
    if (ok && tensors.count > 0) {
        qsort(tensors.items, tensors.count, sizeof *tensors.items, compare_names);
    }
    for (size_t i = 0; ok && i < tensors.count; i++) {
        add_line(census, describe_tensor(&tensors, &tensors.items[i]));
    }
    tensor_list_free(&tensors);
    file_names_free(&shards);
    free(root);
    return ok;
}

static void count_tensor(void *context, const ModelTensor *tensor)
{
    char *name = string_format("%s.", tensor->name);
    size_t bytes = format_value_bytes(tensor->format, tensor->elements) +
                   format_scale_bytes(tensor->format, tensor->elements);
    add_line(context, make_line(name, format_name(tensor->format), tensor->elements, bytes));
    free(name);
}

void census_of_model(const Model *model, Census *census)
{
    model_visit_tensors(model, count_tensor, census);
}

bool census_has_part(const Census *census, const char *part)
{
    for (size_t i = 0; i < census->count; i++) {
        if (strcmp(census->lines[i].part, part) == 0) {
            return true;
        }
    }
    return false;
}

void census_free(Census *census)
{
    free(census->lines);
    *census = (Census){0};
}
