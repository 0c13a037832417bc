#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "weights/checkpoint_internal.h"
#include "weights/container.h"
#include "weights/hub/remote.h"

/* Scales for quantizing activations and the KV cache. Running those in 16 bits needs none. */
static const char *const optional_tensors[] = {
    "*[._]input_scale", "*.input_global_scale", "*.k_scale", "*.v_scale", "*.kv_scale",
    "*.q_scale",        "*.prob_scale",
};

/* In the hub's cache, a file is a link to blobs/HASH. */
static void add_to_fingerprint(Buffer *fingerprint, const char *path, const Mapping *shard)
{
    char *target = realpath(path, NULL);
    const char *name = target ? strrchr(target, '/') + 1 : "";
    bool is_blob = strlen(name) == SHA256_DIGITS &&
                   strspn(name, "0123456789abcdef") == SHA256_DIGITS &&
                   fnmatch("*/models--*/blobs/*", target, 0) == 0;
    if (is_blob) {
        buffer_printf(fingerprint, "%s\n", name);
    } else {
        buffer_printf(fingerprint, "%zu %" PRIu64 " %jd.%09ld %jd.%09ld\n", shard->size,
                      shard->inode, (intmax_t)shard->modified.tv_sec, shard->modified.tv_nsec,
                      (intmax_t)shard->changed.tv_sec, shard->changed.tv_nsec);
    }
    free(target);
}

static bool open_shard(Checkpoint *checkpoint, const char *name, Error *error)
{
    char *path = string_format("%s/%s", checkpoint->folder, name);
    Mapping *shard = &checkpoint->shards[checkpoint->shard_count++];
    bool ok = mapping_open(path, shard, error) &&
              safetensors_parse(path, shard->bytes, shard->size, &checkpoint->tensors, error);
    if (ok) {
        add_to_fingerprint(&checkpoint->fingerprint, path, shard);
    } else if (error->kind == ERROR_NOT_FOUND) {
        error_set(error, ERROR_NOT_FOUND,
                  "%s is missing, or is a link to a missing file: finish the download", path);
    }
    free(path);
    return ok;
}

static bool open_shards(Checkpoint *checkpoint, const char *folder, Error *error)
{
    FileNames shards = {0};
    bool ok = container_locate_shards(folder, &checkpoint->folder, &shards, error);
    checkpoint->shards = memory_new(shards.count, sizeof *checkpoint->shards);
    for (size_t i = 0; ok && i < shards.count; i++) {
        ok = open_shard(checkpoint, shards.names[i], error);
    }
    file_names_free(&shards);
    return ok;
}

static int compare_names(const void *left, const void *right)
{
    return strcmp(((const Tensor *)left)->name, ((const Tensor *)right)->name);
}

static bool sort_tensors(TensorList *tensors, Error *error)
{
    qsort(tensors->items, tensors->count, sizeof *tensors->items, compare_names);
    for (size_t i = 1; i < tensors->count; i++) {
        const Tensor *pair = &tensors->items[i - 1];
        if (compare_names(&pair[0], &pair[1]) == 0) {
            return error_set(error, ERROR_INVALID,
                             "tensor %s is in both %s and %s: remove the file that does not belong",
                             pair[0].name, pair[0].file, pair[1].file);
        }
    }
    return true;
}

static bool has_prefix(const char *name, const char *prefix)
{
    return strncmp(name, prefix, strlen(prefix)) == 0;
}

Checkpoint *checkpoint_open(const char *folder, Error *error)
{
    Checkpoint *checkpoint = memory_new(1, sizeof *checkpoint);
    if (!open_shards(checkpoint, folder, error) || !sort_tensors(&checkpoint->tensors, error)) {
        checkpoint_close(checkpoint);
        return NULL;
    }
    checkpoint->used = memory_new(checkpoint->tensors.count, sizeof *checkpoint->used);
    checkpoint_notice_nesting(checkpoint);
    return checkpoint;
}

void checkpoint_close(Checkpoint *checkpoint)
{
    if (!checkpoint) {
        return;
    }
    for (size_t i = 0; i < checkpoint->shard_count; i++) {
        mapping_close(&checkpoint->shards[i]);
    }
    tensor_list_free(&checkpoint->tensors);
    buffer_free(&checkpoint->fingerprint);
    free(checkpoint->shards);
    free(checkpoint->used);
    free(checkpoint->spellings);
    free(checkpoint->staging);
    free(checkpoint->folder);
    free(checkpoint);
}

const char *checkpoint_fingerprint(const Checkpoint *checkpoint)
{
    return buffer_text(&checkpoint->fingerprint);
}

const char *checkpoint_folder(const Checkpoint *checkpoint)
{
    return checkpoint->folder;
}

const TensorList *checkpoint_tensors(const Checkpoint *checkpoint)
{
    return &checkpoint->tensors;
}

const Mapping *checkpoint_shard_of(const Checkpoint *checkpoint, const void *address)
{
    size_t i = 0;
    while (!mapping_holds(&checkpoint->shards[i], address)) {
        i++;
        assert(i < checkpoint->shard_count);
    }
    return &checkpoint->shards[i];
}

static const Tensor *look_up(const Checkpoint *checkpoint, const char *name)
{
    char *stored = checkpoint_stored_name(checkpoint, name);
    const Tensor key = {.name = stored};
    const Tensor *tensor = bsearch(&key, checkpoint->tensors.items, checkpoint->tensors.count,
                                   sizeof key, compare_names);
    free(stored);
    return tensor;
}

bool checkpoint_has(const Checkpoint *checkpoint, const char *name)
{
    return look_up(checkpoint, name) != NULL;
}

Members checkpoint_members(const Checkpoint *checkpoint, const char *name)
{
    char *stored = checkpoint_stored_name(checkpoint, name);
    char *prefix = string_format("%s.", stored);
    const TensorList *tensors = &checkpoint->tensors;
    size_t first = 0;
    for (size_t end = tensors->count; first < end;) {
        size_t middle = first + (end - first) / 2;
        if (strcmp(tensors->items[middle].name, prefix) < 0) {
            first = middle + 1;
        } else {
            end = middle;
        }
    }
    Members members = {.prefix_length = strlen(prefix)};
    for (size_t i = first; i < tensors->count && has_prefix(tensors->items[i].name, prefix); i++) {
        members.first = &tensors->items[first];
        members.count++;
    }
    free(prefix);
    free(stored);
    return members;
}

const Tensor *checkpoint_take(Checkpoint *checkpoint, const char *name, Error *error)
{
    const Tensor *tensor = look_up(checkpoint, name);
    if (!tensor) {
        char *stored = checkpoint_stored_name(checkpoint, name);
        error_set(error, ERROR_INVALID,
                  "tensor %s is missing from %s: check that the download is complete, and that "
                  "config.json belongs to these weights",
                  stored, checkpoint->folder);
        free(stored);
        return NULL;
    }
    checkpoint->used[tensor - checkpoint->tensors.items] = true;
    return tensor;
}

static size_t skip_where(Checkpoint *checkpoint, const char *pattern, bool matches)
{
    size_t skipped = 0;
    for (size_t i = 0; i < checkpoint->tensors.count; i++) {
        const Tensor *tensor = &checkpoint->tensors.items[i];
        if (!checkpoint->used[i] && (fnmatch(pattern, tensor->name, 0) == 0) == matches) {
            checkpoint->used[i] = true;
            checkpoint->unstreamed_bytes += tensor->bytes;
            skipped++;
        }
    }
    return skipped;
}

size_t checkpoint_skip(Checkpoint *checkpoint, const char *pattern)
{
    return skip_where(checkpoint, pattern, true);
}

void checkpoint_skip_all_but(Checkpoint *checkpoint, const char *pattern)
{
    skip_where(checkpoint, pattern, false);
}

static bool is_optional(const Tensor *tensor)
{
    for (size_t i = 0; i < COUNT_OF(optional_tensors); i++) {
        if (fnmatch(optional_tensors[i], tensor->name, 0) == 0) {
            return true;
        }
    }
    return false;
}

bool checkpoint_check_all_used(const Checkpoint *checkpoint, Error *error)
{
    const Tensor *first = NULL;
    size_t count = 0;
    for (size_t i = 0; i < checkpoint->tensors.count; i++) {
        const Tensor *tensor = &checkpoint->tensors.items[i];
        if (!checkpoint->used[i] && !is_optional(tensor)) {
            first = first ? first : tensor;
            count++;
        }
    }
    if (first) {
        return error_set(error, ERROR_INVALID,
                         "%s has the unexpected tensor %s (%zu in all): check that config.json "
                         "belongs to these weights",
                         first->file, first->name, count);
    }
    return true;
}

uint64_t checkpoint_total_bytes(const Checkpoint *checkpoint)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < checkpoint->tensors.count; i++) {
        bytes += checkpoint->tensors.items[i].bytes;
    }
    return bytes - checkpoint->unstreamed_bytes;
}

uint64_t checkpoint_streamed_bytes(const Checkpoint *checkpoint)
{
    return checkpoint->streamed_bytes;
}
