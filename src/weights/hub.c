#include "weights/hub.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/memory.h"
#include "weights/container.h"
#include "weights/hub/download.h"
#include "weights/hub/skeleton.h"

enum {
    MAX_ID_PART_BYTES = 96, /* the hub's own limit */
};

/* A request, with its revision filled in. */
typedef struct {
    HubRequest request;
    HubSettings settings;
    bool previews; /* headers will do for the weights */
    bool made_skeleton;
} Search;

static const char config_name[] = "config.json";

/* What we read beside the weights. These are fetched first, then the config and then the weights,
 * so an interrupted download never looks complete. */
static const char *const companion_patterns[] = {
    "generation_config.json",   "hf_quant_config.json",
    "tokenizer.json",           "tokenizer_config.json",
    "special_tokens_map.json",  "chat_template.jinja",
    "chat_template.json",       "additional_chat_templates/*.jinja",
    "preprocessor_config.json", "processor_config.json",
    "mask_embedding.pt", /* of a drafter */
};

/* Without a tokenizer.json, these let the tokenizer say what the model has in its place. */
static const char *const other_tokenizer_patterns[] = {"*.model", "tekken.json", "vocab.*"};

/* The length of an owner's or a model's name at the start of `text`; 0 if there is no valid one. */
static size_t id_part_length(const char *text)
{
    size_t length =
        strspn(text, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.");
    return length > MAX_ID_PART_BYTES || *text == '.' || *text == '-' ? 0 : length;
}

/* "name" or "owner/name". In the cache "--" stands for the slash, so an id may not have it. */
static bool is_hub_id(const char *text)
{
    size_t owner = id_part_length(text);
    const char *name = owner > 0 && text[owner] == '/' ? text + owner + 1 : text;
    size_t length = id_part_length(name);
    return length > 0 && name[length] == '\0' && !strstr(text, "--") && !strstr(text, "..");
}

static bool has_file(const char *folder, const char *name)
{
    char *path = string_format("%s/%s", folder, name);
    bool found = file_exists(path);
    free(path);
    return found;
}

static bool is_complete(const char *snapshot, bool skip_weights)
{
    FileNames present = {0};
    FileNames shards = {0};
    Error ignored;
    bool complete = (has_file(snapshot, config_name) || has_file(snapshot, CONTAINER_MANIFEST)) &&
                    (skip_weights || (file_names_read(snapshot, &present, &ignored) &&
                                      shards_choose(snapshot, &present, &shards, &ignored)));
    for (size_t i = 0; complete && i < shards.count; i++) {
        complete = has_file(snapshot, shards.names[i]);
    }
    file_names_free(&present);
    file_names_free(&shards);
    return complete;
}

static void pick_files(const FileNames *files, const char *const *patterns, size_t count,
                       FileNames *picked)
{
    for (size_t i = 0; i < files->count; i++) {
        for (size_t j = 0; j < count; j++) {
            if (fnmatch(patterns[j], files->names[i], FNM_PATHNAME) == 0) {
                file_names_push(picked, files->names[i]);
                break;
            }
        }
    }
}

/* The manifest comes last, as a config does. */
static bool download_container_lists(const Remote *remote, const Store *store, Error *error)
{
    static const char *const patterns[] = {CONTAINER_METADATA "/*", CONTAINER_METADATA "/*/*.jinja",
                                           CONTAINER_CONTRACT};
    FileNames names = {0};
    pick_files(&remote->files, patterns, COUNT_OF(patterns), &names);
    file_names_push(&names, CONTAINER_MANIFEST);
    bool ok = download_files(remote, store, &names, error);
    file_names_free(&names);
    return ok;
}

static bool download_companions(const Remote *remote, const Store *store, bool skip_weights,
                                Error *error)
{
    if (shards_are_contained(&remote->files)) {
        return download_container_lists(remote, store, error);
    }
    if (!file_names_contain(&remote->files, config_name)) {
        return error_set(error, ERROR_INVALID,
                         "it has no %s: use a model in transformers' format, with safetensors "
                         "weights (not GGUF, nor an adapter)",
                         config_name);
    }
    FileNames names = {0};
    pick_files(&remote->files, companion_patterns, COUNT_OF(companion_patterns), &names);
    if (!file_names_contain(&names, "tokenizer.json")) {
        pick_files(&remote->files, other_tokenizer_patterns, COUNT_OF(other_tokenizer_patterns),
                   &names);
    }
    if (!skip_weights && file_names_contain(&remote->files, SHARD_INDEX_NAME)) {
        file_names_push(&names, SHARD_INDEX_NAME);
    }
    file_names_push(&names, config_name);
    bool ok = download_files(remote, store, &names, error);
    file_names_free(&names);
    return ok;
}

static bool download_weights(const Remote *remote, const Store *store, Error *error)
{
    char *snapshot = store_snapshot(store, remote->commit);
    FileNames shards = {0};
    bool ok = shards_choose(snapshot, &remote->files, &shards, error) &&
              download_files(remote, store, &shards, error);
    file_names_free(&shards);
    free(snapshot);
    return ok;
}

/* A model runs without its drafter, so a failure is only a warning. */
static void download_subfolder(const HubRequest *request, const Remote *remote, const Store *store)
{
    static const char *const patterns[] = {"*.safetensors", SHARD_INDEX_NAME, "mask_embedding.pt",
                                           "hf_quant_config.json", config_name};
    enum {
        WEIGHT_PATTERNS = 2,
    };
    FileNames names = {0};
    for (size_t i = request->skip_weights ? WEIGHT_PATTERNS : 0; i < COUNT_OF(patterns); i++) {
        char *pattern = string_format("%s/%s", request->subfolder, patterns[i]);
        pick_files(&remote->files, (const char *const[]){pattern}, 1, &names);
        free(pattern);
    }
    Error error = {0};
    if (!download_files(remote, store, &names, &error)) {
        log_line(request->log, LOG_WARNING, "skipping %s/: %s", request->subfolder, error.message);
    }
    file_names_free(&names);
}

/* The ref moves last, so until then it still leads to the older, complete copy. */
static char *complete_snapshot(const HubRequest *request, const Remote *remote, const Store *store,
                               Error *error)
{
    bool ok = request->skip_weights || download_weights(remote, store, error);
    if (ok && request->subfolder) {
        download_subfolder(request, remote, store);
    }
    ok = ok && store_set_ref(store, request->revision, remote->commit, error);
    return ok ? store_snapshot(store, remote->commit) : NULL;
}

/* It moves no ref, so looking at a new commit leaves the older copy usable offline. */
static char *preview_snapshot(Search *search, const Remote *remote, const Store *store,
                              Error *error)
{
    char *snapshot = store_snapshot(store, remote->commit);
    if (search->request.skip_weights) {
        return snapshot;
    }
    char *skeleton = skeleton_create(remote, snapshot, search->request.log, error);
    search->made_skeleton = skeleton != NULL;
    free(snapshot);
    return skeleton;
}

/* Brings the cache up to date, and returns the folder. */
static char *synchronize(Search *search, const Store *store, bool hurry, Error *error)
{
    const HubRequest *request = &search->request;
    Remote remote = {
        .client = hub_client_open(&search->settings, request->log, error),
        .settings = &search->settings,
        .id = request->model,
    };
    char *folder = NULL;
    if (remote.client && remote_list(&remote, request->revision, hurry, error) &&
        download_companions(&remote, store, request->skip_weights, error)) {
        folder = search->previews ? preview_snapshot(search, &remote, store, error)
                                  : complete_snapshot(request, &remote, store, error);
    }
    hub_client_close(remote.client);
    file_names_free(&remote.files);
    return folder;
}

static char *resolve_id(Search *search, Error *error)
{
    const HubRequest *request = &search->request;
    const HubSettings *settings = &search->settings;
    Store store = store_open(settings->cache, request->model, request->log);
    char *cached = store_find_snapshot(&store, request->revision);
    bool usable = cached && is_complete(cached, request->skip_weights || search->previews);
    char *folder = settings->offline ? NULL : synchronize(search, &store, usable, error);
    if (!folder && usable) {
        if (!settings->offline) {
            log_line(request->log, LOG_WARNING, "Using the cached copy of %s, since %s",
                     request->model, error->message);
        }
        folder = string_copy(cached);
    } else if (settings->offline) {
        error_set(error, ERROR_NOT_FOUND,
                  "there is no such folder, nor a complete copy of revision %s in %s: unset "
                  "HF_HUB_OFFLINE to download it",
                  request->revision, settings->cache);
    }
    if (!folder) {
        error_prefix(error, "%s", request->model);
    }
    free(cached);
    store_close(&store);
    return folder;
}

/* For what is not a folder: is it something that the hub could have? */
static bool check_request(const HubRequest *request, Error *error)
{
    struct stat status;
    if (stat(request->model, &status) == 0) {
        const char *slash = strrchr(request->model, '/');
        const char *advice = shards_describe_other(slash ? slash + 1 : request->model);
        if (advice) {
            return error_field(error, "model", "%s is %s", request->model, advice);
        }
        return error_field(error, "model",
                           "%s is a file: give the folder that holds %s and safetensors weights",
                           request->model, config_name);
    }
    if (!is_hub_id(request->model)) {
        return errno != ENOENT ? error_errno(error, "cannot open %s", request->model)
                               : error_set(error, ERROR_NOT_FOUND,
                                           "there is no folder \"%s\", and it is not a hub id of "
                                           "the form owner/name",
                                           request->model);
    }
    return path_stays_inside(request->revision) ||
           error_field(error, "revision", "--revision \"%s\" is not a branch, a tag or a commit",
                       request->revision);
}

/* Weights in another form come without a config, and are the better thing to complain of. Any other
 * fault is left to whoever reads the folder. */
static bool check_folder(const char *folder, Error *error)
{
    FileNames present = {0};
    bool ok = !file_names_read(folder, &present, &(Error){0}) ||
              file_names_contain(&present, config_name) || shards_are_contained(&present) ||
              shards_refuse_others(folder, &present, config_name, error);
    file_names_free(&present);
    return ok;
}

static char *find_folder(Search *search, Error *error)
{
    HubRequest *request = &search->request;
    if (folder_exists(request->model)) {
        if (request->revision) {
            log_line(request->log, LOG_WARNING, "--revision is ignored, since %s is a folder",
                     request->model);
        }
        return check_folder(request->model, error) ? string_copy(request->model) : NULL;
    }
    request->revision = request->revision ? request->revision : "main";
    bool ok = check_request(request, error) && hub_settings_read(&search->settings, error);
    char *folder = ok ? resolve_id(search, error) : NULL;
    hub_settings_free(&search->settings);
    return folder;
}

char *hub_resolve(const HubRequest *request, Error *error)
{
    return container_enter(find_folder(&(Search){.request = *request}, error));
}

bool hub_preview(const HubRequest *request, HubPreview *preview, Error *error)
{
    Search search = {.request = *request, .previews = true};
    preview->root = find_folder(&search, error);
    preview->folder = container_enter(string_copy(preview->root));
    preview->is_temporary = search.made_skeleton;
    return preview->root != NULL;
}

void hub_preview_close(HubPreview *preview)
{
    if (preview->is_temporary) {
        skeleton_remove(preview->root);
    }
    free(preview->root);
    free(preview->folder);
}
