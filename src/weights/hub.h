/* Turns what the user named, a folder or a Hugging Face hub id, into a local folder.
 *
 * Downloads go to the cache that huggingface_hub uses, in its layout and under its locks, so each
 * program finds the other's files. It reads the same variables: HF_TOKEN (or the saved token),
 * HF_ENDPOINT, HF_HUB_CACHE, HF_HOME, XDG_CACHE_HOME and HF_HUB_OFFLINE. */
#pragma once

#include "base/error.h"
#include "base/log.h"

typedef struct {
    const char *model;     /* a folder, or else an id such as "Qwen/Qwen3-0.6B" */
    const char *revision;  /* a branch, tag or commit; NULL is "main"; a folder has none */
    bool skip_weights;     /* only the config and the tokenizer are needed */
    const Log *log;        /* for notices and the progress of downloads */
    const char *subfolder; /* NULL, or one with a drafter, to be downloaded too if it exists */
} HubRequest;

/* Returns the folder's path, for the caller to free. Blocks while it downloads. */
char *hub_resolve(const HubRequest *request, Error *error);

/* A folder from which a model can be judged, but not loaded: see hub/skeleton.h. */
typedef struct {
    char *root;        /* of all the model's files */
    char *folder;      /* with its config: the root, or a container's metadata/ */
    bool is_temporary; /* closing removes the root */
} HubPreview;

/* Like hub_resolve(), but it downloads no weights. If the hub cannot be asked, the folder is the
 * cached copy, whose weights may be missing. Close the preview only if this succeeds. */
bool hub_preview(const HubRequest *request, HubPreview *preview, Error *error);

void hub_preview_close(HubPreview *preview);
