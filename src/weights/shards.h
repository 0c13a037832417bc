/* Which of a model's files hold its weights. A folder and a hub repository follow the same rule. */
#pragma once

#include "base/error.h"

#define SHARD_INDEX_NAME "model.safetensors.index.json"

enum {
    MAX_SHARDS = 10000,
};

/* Distinct file names. A zeroed list is empty and ready to use. */
typedef struct {
    char **names;
    size_t count;
    size_t capacity;
} FileNames;

void file_names_push(FileNames *files, const char *name);
bool file_names_contain(const FileNames *files, const char *name);
void file_names_free(FileNames *files);

/* Appends the names in a folder, sorted, without the hidden ones. */
bool file_names_read(const char *folder, FileNames *files, Error *error);

/* True for a relative path that cannot leave the folder that it is joined to. */
bool path_stays_inside(const char *path);

/* True for the files of a CSF container, whose manifest lists the shards. */
bool shards_are_contained(const FileNames *present);

/* For the name of a file of weights in another form, such as GGUF: what it is, and what to do
 * instead. Or NULL. */
const char *shards_describe_other(const char *name);

/* Fails if such a file is present, to explain why the folder has no file `lacking`. */
bool shards_refuse_others(const char *folder, const FileNames *present, const char *lacking,
                          Error *error);

/* Chooses from `present`, the model's files: the shards that the index lists, which is read from
 * `folder`; or model.safetensors; or, with neither, every safetensors file. An index that does not
 * list a model.safetensors beside it is left over from another export. */
bool shards_choose(const char *folder, const FileNames *present, FileNames *shards, Error *error);
