#include "weights/shards.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/memory.h"
#include "weights/container.h"

static const char single_name[] = "model.safetensors";

/* What a model without usable weights may have instead. */
static const struct {
    const char *pattern;
    const char *advice;
} other_weights[] = {
    {"adapter_model.*", "a LoRA adapter: merge it into its base model first"},
    {"*.gguf", "GGUF, which is not supported: use the model's safetensors version"},
    {"pytorch_model*.bin", "a PyTorch pickle: convert it with transformers' save_pretrained()"},
    {"*.pth", "a PyTorch pickle: use the model's Hugging Face version"},
};

void file_names_push(FileNames *files, const char *name)
{
    files->names =
        memory_grow(files->names, &files->capacity, files->count + 1, sizeof *files->names);
    files->names[files->count++] = string_copy(name);
}

bool file_names_contain(const FileNames *files, const char *name)
{
    /* Backwards, since an index names the same shard many times in a row. */
    for (size_t i = files->count; i-- > 0;) {
        if (strcmp(files->names[i], name) == 0) {
            return true;
        }
    }
    return false;
}

void file_names_free(FileNames *files)
{
    for (size_t i = 0; i < files->count; i++) {
        free(files->names[i]);
    }
    free(files->names);
    *files = (FileNames){0};
}

bool file_names_read(const char *folder, FileNames *files, Error *error)
{
    struct dirent **entries = NULL;
    int count = scandir(folder, &entries, NULL, alphasort);
    if (count < 0) {
        return error_errno(error, "cannot read the folder %s", folder);
    }
    for (int i = 0; i < count; i++) {
        if (entries[i]->d_name[0] != '.') {
            file_names_push(files, entries[i]->d_name);
        }
        free(entries[i]);
    }
    free(entries);
    return true;
}

bool path_stays_inside(const char *path)
{
    for (const char *part = path;; part++) {
        size_t length = strcspn(part, "/");
        if (length <= 2 && strspn(part, ".") == length) { /* "", "." or ".." */
            return false;
        }
        part += length;
        if (*part == '\0') {
            return true;
        }
    }
}

static bool read_weight_map(Json *map, FileNames *shards, Error *error)
{
    if (!json_object_is_type(map, json_type_object) || json_object_object_length(map) == 0) {
        return error_set(error, ERROR_INVALID, "weight_map must map tensors to their files");
    }
    json_object_object_foreach(map, tensor, file)
    {
        const char *name =
            json_object_is_type(file, json_type_string) ? json_object_get_string(file) : "";
        if (!path_stays_inside(name)) {
            return error_set(error, ERROR_INVALID,
                             "the file of %.200s must be a name inside the model's folder", tensor);
        }
        if (!file_names_contain(shards, name)) {
            file_names_push(shards, name);
        }
        if (shards->count > MAX_SHARDS) {
            return error_set(error, ERROR_INVALID, "it lists more than %d shards", MAX_SHARDS);
        }
    }
    return true;
}

static bool read_index(const char *folder, FileNames *shards, Error *error)
{
    char *path = string_format("%s/%s", folder, SHARD_INDEX_NAME);
    Json *index = json_read_file(path, error);
    bool ok = index && (read_weight_map(json_member(index, "weight_map"), shards, error) ||
                        error_prefix(error, "%s", path));
    json_object_put(index);
    free(path);
    return ok;
}

const char *shards_describe_other(const char *name)
{
    for (size_t kind = 0; kind < COUNT_OF(other_weights); kind++) {
        if (fnmatch(other_weights[kind].pattern, name, 0) == 0) {
            return other_weights[kind].advice;
        }
    }
    return NULL;
}

bool shards_refuse_others(const char *folder, const FileNames *present, const char *lacking,
                          Error *error)
{
    for (size_t i = 0; i < present->count; i++) {
        const char *advice = shards_describe_other(present->names[i]);
        if (advice) {
            return error_set(error, ERROR_INVALID, "%s has no %s, and %s is %s", folder, lacking,
                             present->names[i], advice);
        }
    }
    return true;
}

static bool report_no_weights(const char *folder, const FileNames *present, Error *error)
{
    if (!shards_refuse_others(folder, present, single_name, error)) {
        return false;
    }
    return error_set(error, ERROR_NOT_FOUND,
                     "%s has no safetensors weights: download them, or pass --load-format dummy "
                     "to run on random ones",
                     folder);
}

bool shards_are_contained(const FileNames *present)
{
    return file_names_contain(present, CONTAINER_MANIFEST) &&
           file_names_contain(present, CONTAINER_CONTRACT) &&
           !file_names_contain(present, SHARD_INDEX_NAME) &&
           !file_names_contain(present, single_name);
}

bool shards_choose(const char *folder, const FileNames *present, FileNames *shards, Error *error)
{
    if (shards_are_contained(present)) {
        return container_list_shards(folder, shards, error);
    }
    if (file_names_contain(present, SHARD_INDEX_NAME) && !read_index(folder, shards, error)) {
        return false;
    }
    if (file_names_contain(present, single_name) && !file_names_contain(shards, single_name)) {
        file_names_free(shards);
        file_names_push(shards, single_name);
    }
    if (shards->count > 0) {
        return true;
    }
    for (size_t i = 0; i < present->count; i++) {
        const char *name = present->names[i];
        if (fnmatch("*.safetensors", name, FNM_PATHNAME | FNM_PERIOD) == 0 &&
            strcmp(name, "adapter_model.safetensors") != 0) {
            file_names_push(shards, name);
        }
    }
    return shards->count > 0 || report_no_weights(folder, present, error);
}
