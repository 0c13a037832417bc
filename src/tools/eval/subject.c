#include "tools/eval/subject.h"

#include <stdlib.h>

#include "weights/hub.h"

static bool check_fit(const Subject *subject, const ModelInfo *info, Error *error)
{
    const Corpus *corpus = &subject->corpus;
    if (corpus->window > info->max_positions) {
        return error_field(error, "window", "%s is made for %d positions: lower --window to that",
                           subject->options.model, info->max_positions);
    }
    for (size_t i = 0; i < corpus->tokens.count; i++) {
        if (corpus->tokens.ids[i] >= info->vocabulary) {
            return error_set(error, ERROR_INVALID,
                             "the tokenizer of %s gives the token %d, but the model has only %d: "
                             "check that tokenizer.json belongs to these weights",
                             subject->options.model, corpus->tokens.ids[i], info->vocabulary);
        }
    }
    return true;
}

static bool load_tokenizer(Subject *subject, Error *error)
{
    subject->tokenizer = tokenizer_load(subject->folder, error);
    return subject->tokenizer || error_prefix(error, "reading a text needs a tokenizer");
}

/* The device that this gives is to be closed after the model. */
static bool check_tensors(const Subject *subject, Model *model, Device **device, Error *error)
{
    LoadOptions quietly = subject->settings.load;
    quietly.log = (Log){0};
    *device = device_open(&(DeviceOptions){.kind = DEVICE_CPU, .threads = 1}, error);
    if (!*device) {
        return false;
    }
    (*device)->hollow = true;
    return model_load(model, *device, &quietly, error);
}

bool subject_open(Subject *subject, const RuntimeOptions *options, const CorpusRequest *request,
                  Error *error)
{
    subject->options = *options;
    if (!settings_read(options, &subject->settings, error)) {
        return false;
    }
    subject->settings.load.narrows_dense = true;
    HubRequest source = {
        .model = options->model,
        .revision = options->revision,
        .skip_weights = subject->settings.load.dummy,
        .log = &options->log,
    };
    subject->folder = hub_resolve(&source, error);
    Model *model =
        subject->folder ? model_open_with(subject->folder, options->hf_overrides, error) : NULL;
    Device *device = NULL;
    bool ok = model && load_tokenizer(subject, error) &&
              corpus_cut(subject->tokenizer, request, &subject->corpus, error) &&
              check_fit(subject, model_info(model), error) &&
              check_tensors(subject, model, &device, error);
    subject->vocabulary = ok ? model_info(model)->vocabulary : 0;
    model_close(model);
    device_close(device);
    return ok;
}

void subject_close(Subject *subject)
{
    if (subject->tokenizer) {
        tokenizer_free(subject->tokenizer);
    }
    tokens_free(&subject->corpus.tokens);
    free(subject->folder);
    *subject = (Subject){0};
}

/* -1 if there is none. */
static int32_t first_other_token(const Tokenizer *left, const Tokenizer *right)
{
    for (int32_t id = 0; id < MAX(tokenizer_size(left), tokenizer_size(right)); id++) {
        size_t left_size = 0;
        size_t right_size = 0;
        const char *left_bytes = tokenizer_bytes(left, id, &left_size);
        const char *right_bytes = tokenizer_bytes(right, id, &right_size);
        if (left_size != right_size || memcmp(left_bytes, right_bytes, left_size) != 0) {
            return id;
        }
    }
    return -1;
}

bool subjects_match(const Subject *test, const Subject *reference, Error *error)
{
    const Tokens *left = &test->corpus.tokens;
    const Tokens *right = &reference->corpus.tokens;
    int32_t other = first_other_token(test->tokenizer, reference->tokenizer);
    if (other >= 0) {
        error_field(error, "reference", "they differ in token %d", other);
    } else if (left->count != right->count ||
               memcmp(left->ids, right->ids, left->count * sizeof *left->ids) != 0) {
        error_field(error, "reference", "they cut the text differently");
    } else {
        return true;
    }
    return error_prefix(error,
                        "--reference needs a model with the same tokenizer, and those of %s and "
                        "%s are not the same",
                        test->options.model, reference->options.model);
}
