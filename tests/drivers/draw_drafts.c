/* draw_drafts MODEL DRAFTER DEVICE RANKS PROMPT_LENGTH TOKEN...
 *
 * Leads a model through the tokens with masks, in steps that have right and wrong drafts, and
 * prints what its drafter makes of each as a line of JSON. DRAFTER is a folder, or "" for the
 * model's own. Another sequence, with other tokens and numbers of drafts, goes first in every step.
 * DEVICE is reference, cpu, cuda, or cuda-4-bit for a copy of the head.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/memory.h"
#include "engine/scheduler.h"
#include "model/model.h"

enum {
    FIRST_TOKEN_ARGUMENT = 6,
    SEQUENCES = 2,
    MAX_LENGTH = 5 * PAGE_TOKENS,
    PAGES = MAX_LENGTH / PAGE_TOKENS,
    CHUNK = 2 * PAGE_TOKENS,
};

typedef struct {
    const int32_t *tokens;
    int position;
    int right;  /* rows */
    int wrong;  /* after those */
    int drafts; /* to make */
} Lane;

static void fail_unless(bool ok, const Error *error)
{
    if (!ok) {
        fprintf(stderr, "%s\n", error->message);
        exit(1);
    }
}

static void print_line(void *context, LogLevel level, const char *text)
{
    (void)context;
    (void)level;
    fprintf(stderr, "%s\n", text);
}

static void add_lane(Step *step, Device *device, const Lane *lane, bool generated)
{
    StepCounts *counts = &step->counts;
    int index = counts->sequences++;
    step_sequences(step)[index] = (StepSequence){
        .slot = index,
        .first_row = counts->rows,
        .row_count = lane->right + lane->wrong,
        .first_page = counts->pages,
        .next_token = lane->tokens[lane->position + lane->right],
        .drafts = lane->drafts,
    };
    for (int page = 0; page < PAGES; page++, counts->pages++) {
        step_pages(step)[counts->pages] = counts->pages;
    }
    for (int i = 0; i < lane->right + lane->wrong; i++) {
        int position = lane->position + i;
        int32_t token = lane->tokens[position] ^ (i == lane->right);
        step_rows(step)[counts->rows++] = (StepRow){token, position, .sequence = index};
        if (generated) {
            uint32_t *mask = device_mask(device, ++counts->masks);
            int32_t next = lane->tokens[position + 1];
            memset(mask, 0, device->mask_words * sizeof *mask);
            mask[next / 32] = 1U << next % 32;
            step_samples(step)[counts->samples++] = (StepSample){
                .row = counts->generated_rows++,
                .target = STEP_NO_TARGET,
                .top_logprobs = STEP_NO_LOGPROBS,
                .mask = counts->masks,
                .top_p = 1,
                .repetition_penalty = 1,
            };
        }
    }
}

static StepResult run_lanes(Device *device, StepCounts limits, Lane *lanes, bool generated)
{
    Step *step = memory_new(1, step_layout(limits).bytes);
    *step = step_layout(limits);
    step->counts = (StepCounts){0};
    for (int i = 0; i < SEQUENCES; i++) {
        add_lane(step, device, &lanes[i], generated);
        lanes[i].position += lanes[i].right;
    }
    Error error;
    StepResult result;
    fail_unless(device->methods->submit(device, step, &error), &error);
    if (device->steps_in_flight > 1) {
        device->methods->post_masks(device);
    }
    fail_unless(device->methods->wait(device, &result, &error), &error);
    free(step);
    return result;
}

static void print_floats(const char *key, const float *values, int count)
{
    printf(", \"%s\": [", key);
    for (int i = 0; i < count; i++) {
        printf(isinf(values[i]) ? "%s-Infinity" : "%s%.9e", i > 0 ? ", " : "", values[i]);
    }
    printf("]");
}

static void print_drafts(const Model *model, const StepDrafts *drafts, int last_row)
{
    printf("{\"position\": %d, \"tokens\": [", drafts->position);
    for (int i = 0; i < drafts->count; i++) {
        printf("%s%d", i > 0 ? ", " : "", drafts->tokens[i]);
    }
    printf("]");
    print_floats("confidences", drafts->confidences, drafts->is_rated ? drafts->count : 0);
    int vocabulary = model_info(model)->vocabulary;
    float *logits = memory_new((size_t)SEQUENCES * vocabulary, sizeof *logits);
    Error error;
    fail_unless(model_read_logits(model, SEQUENCES, logits, &error), &error);
    print_floats("last_logits", logits + last_row * vocabulary, vocabulary);
    printf("}\n");
    free(logits);
}

static void lead(const Model *model, Device *device, StepCounts limits, const Tokens *tokens,
                 int prompt_length)
{
    Lane lanes[SEQUENCES] = {{.tokens = tokens->ids + 1}, {.tokens = tokens->ids}};
    while (lanes->position < prompt_length) {
        lanes[0].right = lanes[1].right = MIN(CHUNK, prompt_length - lanes->position);
        run_lanes(device, limits, lanes, false);
    }
    for (int turn = 0; lanes[1].position + STEP_MAX_GENERATED_RUN + 2 < (int)tokens->count;
         turn++) {
        lanes[1].right = 1 + turn % 5;
        lanes[1].wrong = turn % 4;
        lanes[1].drafts = STEP_MAX_DRAFTS - turn % STEP_MAX_DRAFTS;
        lanes[0].right = 1;
        lanes[0].wrong = turn % 3;
        lanes[0].drafts = MIN(turn % 4, lanes[1].drafts);
        StepResult result = run_lanes(device, limits, lanes, true);
        print_drafts(model, &result.drafts[1], lanes[0].drafts == lanes[1].drafts);
    }
}

int main(int argc, char **argv)
{
    Tokens tokens = {0};
    for (int i = FIRST_TOKEN_ARGUMENT; i < argc; i++) {
        tokens_push(&tokens, (int32_t)strtol(argv[i], NULL, 10));
    }
    assert(tokens.count > 0 && tokens.count + STEP_MAX_GENERATED_RUN < MAX_LENGTH);
    bool is_gpu = strncmp(argv[3], "cuda", strlen("cuda")) == 0;
    DeviceKind host = strcmp(argv[3], "reference") == 0 ? DEVICE_REFERENCE : DEVICE_CPU;
    DeviceOptions options = {
        .kind = is_gpu ? DEVICE_CUDA : host,
        .ranks = (int)strtol(argv[4], NULL, 10),
        .float32 = !is_gpu,
        .shares_card = is_gpu && strtol(argv[4], NULL, 10) > 1,
        .threads = 1,
    };
    LoadOptions load = {
        .drafter = {DRAFTER_ANY, *argv[2] ? argv[2] : NULL, STEP_MAX_DRAFTS, .is_asked_for = true},
        .cache_spread = is_gpu ? 1 : options.ranks,
        .log.line = print_line,
    };
    load.drafter.copies_head = strcmp(argv[3], "cuda-4-bit") == 0;
    StepCounts limits = scheduler_limits(SEQUENCES, SEQUENCES * CHUNK, MAX_LENGTH,
                                         &(CacheOptions){.disabled = true});
    limits = scheduler_limits_with_drafts(limits, STEP_MAX_DRAFTS);

    Error error;
    device_set_environment(&options);
    Model *model = model_open(argv[1], &error);
    Device *device = model ? device_open(&options, &error) : NULL;
    fail_unless(device && model_load(model, device, &load, &error) &&
                    model_reserve(model, limits, &error) &&
                    device->methods->plan(device, model_program(model), limits, &error),
                &error);
    ModelSizes sizes = model_sizes(model);
    void *pool = device->methods->allocate(device, sizes.page * SEQUENCES * PAGES, &error);
    void *slots =
        sizes.slot ? device->methods->allocate(device, sizes.slot * SEQUENCES, &error) : NULL;
    model_bind_state(model, pool, slots);
    fail_unless(device->methods->prepare(device, &error), &error);
    bool has_drafter = model_drafts(model) > 0;
    if (has_drafter) {
        lead(model, device, limits, &tokens, (int)strtol(argv[5], NULL, 10));
    }

    device->methods->release(device, slots);
    device->methods->release(device, pool);
    model_close(model);
    device_close(device);
    tokens_free(&tokens);
    return !has_drafter;
}
