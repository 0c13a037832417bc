#include "support/fake_device.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/random.h"
#include "kernels/host_device.h"
#include "support/fake_tower.h"

/* ---- The model ---- */

static uint64_t row_hash(int32_t token, int position, bool generated)
{
    return random_at(2 * (uint64_t)position + generated, token);
}

/* `context` is the sum of the hashes of the rows so far, and `biases` has one for every token. */
static StepOutcome fake_outcome(uint64_t context, const StepSample *sample, const float *biases)
{
    uint64_t hash = random_at(context, sample->target);
    int32_t token = sample->target;
    if (token == STEP_NO_TARGET) {
        const float settings[] = {
            sample->temperature,
            sample->top_p,
            sample->min_p,
            sample->repetition_penalty,
            sample->frequency_penalty,
            sample->presence_penalty,
            (float)sample->top_k,
            (float)sample->prompt_length,
        };
        hash = random_at(hash, sample->seed);
        for (size_t i = 0; i < COUNT_OF(settings); i++) {
            hash = random_at(hash, float_to_bits(settings[i]));
        }
        for (int i = 0; i < FAKE_VOCABULARY; i++) {
            hash = biases[i] == 0.0F ? hash : random_at(hash + i, float_to_bits(biases[i]));
        }
        token = (int32_t)(hash % FAKE_VOCABULARY);
        while (biases[token] == -INFINITY) {
            token = (token + 1) % FAKE_VOCABULARY;
        }
    }
    return (StepOutcome){
        .chosen = {token, -(float)(hash >> 40)},
        .top_count = sample->top_logprobs,
    };
}

/* ---- The device ---- */

/* A page, or a part of a slot. */
typedef struct {
    uint64_t words[PAGE_TOKENS];
} Page;

/* In every part of a slot, so that a part that is missing or misplaced shows. */
typedef struct {
    int32_t part;
    int32_t first; /* the positions at which the sequence may go on */
    int32_t last;
    int32_t after_prompt;
    uint64_t states[STEP_MAX_GENERATED_RUN + 1]; /* at each of them */
} Recurrent;

typedef struct {
    Device device;
    FakeOptions options;
    FakeTower tower;
    Page *pool;
    Page *parts;     /* [slot][snapshot_pages] */
    int32_t *tokens; /* [slot] */
    int *written_in; /* [page] the last step that wrote it, from 1 */
    StepOutcome *outcomes;
    StepDrafts *drafts;
    Step *steps[2]; /* copies of those in flight */
    int submits;
    int waits;
    int masks_posted;        /* for which wait, from 1 */
    atomic_bool lacks_masks; /* a step in flight does */
    atomic_bool is_pinning;
} FakeDevice;

static void check_counts(StepCounts counts, StepCounts limits)
{
    assert(counts.rows <= limits.rows && counts.copies <= limits.copies);
    assert(counts.generated_rows <= MIN(counts.rows, limits.generated_rows));
    assert(counts.sequences <= limits.sequences && counts.samples <= limits.samples);
    assert(counts.pages <= limits.pages && counts.biases <= limits.biases);
    assert(counts.masks <= limits.masks);
}

static void check_run(const Step *step, int index)
{
    const StepSequence *sequence = &step_sequences(step)[index];
    const StepRow *rows = step_rows(step) + sequence->first_row;
    assert(sequence->row_count > 0);
    if (sequence->first_row < step->counts.generated_rows) {
        assert(sequence->first_row + sequence->row_count <= step->counts.generated_rows);
        assert(sequence->row_count <= STEP_MAX_GENERATED_RUN);
    } else {
        assert(rows[0].token != STEP_TOKEN_IN_SLOT);
    }
    for (int i = 0; i < sequence->row_count; i++) {
        assert(rows[i].sequence == index && rows[i].position == rows[0].position + i);
        assert(rows[i].token < FAKE_VOCABULARY);
        assert(rows[i].token >= 0 || (i == 0 && rows[i].token == STEP_TOKEN_IN_SLOT));
    }
    assert(sequence->drafts == 0 || sequence->first_row < step->counts.generated_rows);
    assert(sequence->next_token >= 0 && sequence->next_token < FAKE_VOCABULARY);
    int last = rows[sequence->row_count - 1].position + sequence->drafts + (sequence->drafts > 0);
    bool is_last = index + 1 == step->counts.sequences;
    int pages_end = is_last ? step->counts.pages : sequence[1].first_page;
    assert(sequence->first_page + last / PAGE_TOKENS < pages_end);
}

static void check_step(const Step *step, const FakeOptions *options)
{
    assert(step->counts.rows + step->counts.copies + step->piece.stages > 0);
    check_counts(step->counts, options->limits);
    assert(step->bytes == step_layout(step->counts).bytes);
    const StepSequence *sequences = step_sequences(step);
    int row_count = 0;
    int drafter_rows = 0;
    for (int i = 0; i < step->counts.sequences; i++) {
        drafter_rows += sequences[i].drafts + (sequences[i].drafts > 0);
        assert(sequences[i].first_row == row_count);
        assert(sequences[i].slot >= 0 && sequences[i].slot < options->limits.sequences);
        for (int j = 0; j < i; j++) {
            assert(sequences[j].slot != sequences[i].slot);
        }
        check_run(step, i);
        row_count += sequences[i].row_count;
    }
    assert(row_count == step->counts.rows && drafter_rows <= options->limits.generated_rows);
    for (int i = 0; i < step->counts.pages; i++) {
        assert(step_pages(step)[i] >= 0 && step_pages(step)[i] < options->cache.page_count);
    }
}

static uint64_t *pool_entry(const FakeDevice *fake, const int32_t *pages, int position)
{
    return &fake->pool[pages[position / PAGE_TOKENS]].words[position % PAGE_TOKENS];
}

static uint64_t sum_rows(const FakeDevice *fake, const int32_t *pages, int rows)
{
    uint64_t sum = 0;
    for (int first = 0; first < rows; first += PAGE_TOKENS) {
        const uint64_t *page = pool_entry(fake, pages, first);
        for (int i = 0; i < MIN(PAGE_TOKENS, rows - first); i++) {
            sum += page[i];
        }
    }
    return sum;
}

static Page *slot_part(const FakeDevice *fake, int slot, int part)
{
    int parts = fake->options.cache.snapshot_pages;
    assert(slot >= 0 && slot < fake->options.limits.sequences && part >= 0 && part < parts);
    return &fake->parts[slot * parts + part];
}

static bool copies_clash(const StepCopy *earlier, const StepCopy *later)
{
    if (earlier->kind == COPY_SAVE) {
        return later->kind == COPY_SAVE && later->page == earlier->page;
    }
    if (earlier->kind == COPY_RESTORE && later->kind == COPY_RESTORE) {
        return later->slot == earlier->slot && later->part == earlier->part;
    }
    return later->kind == COPY_SAVE || later->page == earlier->page ||
           (later->kind == COPY_PAGE && earlier->kind == COPY_PAGE &&
            (later->source == earlier->page || later->page == earlier->source));
}

static void run_copies(FakeDevice *fake, const Step *step)
{
    const StepCopy *copies = step_copies(step);
    for (int i = 0; i < step->counts.copies; i++) {
        StepCopy copy = copies[i];
        assert(copy.page >= 0 && copy.page < fake->options.cache.page_count);
        for (int j = 0; j < i; j++) {
            assert(!copies_clash(&copies[j], &copy));
        }
        if (copy.kind == COPY_SAVE) {
            fake->pool[copy.page] = *slot_part(fake, copy.slot, copy.part);
        } else if (copy.kind == COPY_RESTORE) {
            *slot_part(fake, copy.slot, copy.part) = fake->pool[copy.page];
        } else {
            assert(copy.source != copy.page);
            fake->pool[copy.page] = fake->pool[copy.source];
        }
    }
}

/* The state is the sum of the rows' hashes, so the pages say what it must be. */
static void run_recurrence(FakeDevice *fake, const Step *step, const StepSequence *sequence)
{
    const int32_t *pages = step_row_pages(step, sequence->first_row);
    int position = step_rows(step)[sequence->first_row].position;
    bool generated = sequence->first_row < step->counts.generated_rows;
    uint64_t state = sum_rows(fake, pages, position);
    Recurrent next = {
        .first = generated ? position : position + sequence->row_count,
        .last = position + sequence->row_count,
        .after_prompt = !generated,
        .states = {state},
    };
    for (int i = 0; i < sequence->row_count; i++) {
        uint64_t sum = next.states[generated ? i : 0] + *pool_entry(fake, pages, position + i);
        next.states[generated ? i + 1 : 0] = sum;
    }
    for (int part = 0; part < fake->options.cache.snapshot_pages; part++) {
        Page *bytes = slot_part(fake, sequence->slot, part);
        Recurrent held;
        memcpy(&held, bytes, sizeof held);
        if (position > 0) {
            assert(held.part == part && position >= held.first && position <= held.last);
            assert(held.states[position - held.first] == state);
            assert(generated || !held.after_prompt || position % PAGE_TOKENS == 0);
        }
        next.part = part;
        memcpy(bytes, &next, sizeof next);
    }
}

/* What follows a run in its last page is spoiled, as an op may leave anything there. */
static void write_run(FakeDevice *fake, const Step *step, const StepSequence *sequence)
{
    const int32_t *pages = step_row_pages(step, sequence->first_row);
    int position = 0;
    for (int i = sequence->first_row; i < sequence->first_row + sequence->row_count; i++) {
        StepRow row = step_rows(step)[i];
        int32_t token = row.token == STEP_TOKEN_IN_SLOT ? fake->tokens[sequence->slot] : row.token;
        position = row.position;
        *pool_entry(fake, pages, position) =
            row_hash(token, position, i < step->counts.generated_rows) +
            (row.feature > 0 ? fake->tower.features[row.feature - 1] : 0);
        int *written_in = &fake->written_in[pages[position / PAGE_TOKENS]];
        assert(*written_in != fake->waits || (i > sequence->first_row && position % PAGE_TOKENS));
        *written_in = fake->waits;
    }
    while (++position % PAGE_TOKENS != 0) {
        *pool_entry(fake, pages, position) = fake->waits;
    }
}

/* A device may run a step's sequences in any order. */
static void check_reads(const FakeDevice *fake, const Step *step, const StepSequence *sequence)
{
    const int32_t *pages = step_row_pages(step, sequence->first_row);
    for (int i = 0; i < step_rows(step)[sequence->first_row].position / PAGE_TOKENS; i++) {
        assert(fake->written_in[pages[i]] != fake->waits);
    }
}

static void read_biases(const Step *step, const StepSample *sample, float *biases)
{
    assert(sample->first_bias + sample->bias_count <= step->counts.biases);
    for (int i = 0; i < sample->bias_count; i++) {
        StepBias bias = step_biases(step)[sample->first_bias + i];
        assert(biases[bias.token] == 0.0F);
        biases[bias.token] = bias.bias;
    }
}

/* The drafter knows what comes, masks aside, and is wrong on purpose: seldom or often, by the seed.
 * It leaves something in the pages that it may use. */
static void make_drafts(FakeDevice *fake, const Step *step, const StepSample *sample, int32_t token)
{
    const StepRow *row = &step_rows(step)[sample->row];
    const int32_t *pages = step_row_pages(step, sample->row);
    uint64_t context = sum_rows(fake, pages, row->position + 1);
    float biases[FAKE_VOCABULARY] = {0};
    read_biases(step, sample, biases);
    StepDrafts *drafts = &fake->drafts[row->sequence];
    *drafts =
        (StepDrafts){row->position + 2, .count = step_row_sequence(step, sample->row)->drafts};
    for (int i = 0; i < drafts->count; i++) {
        context += row_hash(token, row->position + 1 + i, true);
        token = fake_outcome(context, sample, biases).chosen.token;
        bool errs = random_mix(context) % (1 + sample->seed % 12) == 0;
        drafts->tokens[i] = errs ? (token + 1) % FAKE_VOCABULARY : token;
    }
    for (int i = 1; i <= drafts->count + 1; i++) {
        *pool_entry(fake, pages, row->position + i) = fake->waits;
    }
}

static StepOutcome run_sample(FakeDevice *fake, const Step *step, const StepSample *sample)
{
    assert(sample->row >= 0 && sample->row < step->counts.rows);
    const StepRow *row = &step_rows(step)[sample->row];
    uint64_t context = sum_rows(fake, step_row_pages(step, sample->row), row->position + 1);
    if (sample->target != STEP_NO_TARGET) {
        return fake_outcome(context, sample, NULL);
    }
    float biases[FAKE_VOCABULARY] = {0};
    read_biases(step, sample, biases);
    assert(sample->mask <= step->counts.masks);
    for (int token = 0; sample->mask > 0 && token < FAKE_VOCABULARY; token++) {
        assert(fake->masks_posted == fake->waits);
        if (!mask_allows(device_mask(&fake->device, sample->mask), token)) {
            biases[token] = -INFINITY;
        }
    }
    const StepSequence *sequence = &step_sequences(step)[row->sequence];
    bool is_last = step_row_is_last(step, sample->row);
    assert(is_last ||
           (sample->row < step->counts.generated_rows && sample[1].row == sample->row + 1));
    StepOutcome outcome = fake_outcome(context, sample, biases);
    bool speculates = sequence->drafts > 0 ||
                      (sample > step_samples(step) && sample[-1].target == STEP_NO_TARGET &&
                       sample[-1].row >= sequence->first_row);
    fake->tokens[sequence->slot] = speculates ? -FAKE_VOCABULARY : outcome.chosen.token;
    return outcome;
}

static void run_step(FakeDevice *fake, const Step *step)
{
    run_copies(fake, step);
    fake_tower_run(&fake->tower, step, fake->options.limits);
    for (int i = 0; i < step->counts.sequences; i++) {
        write_run(fake, step, &step_sequences(step)[i]);
    }
    for (int i = 0; i < step->counts.sequences; i++) {
        check_reads(fake, step, &step_sequences(step)[i]);
        if (fake->options.cache.snapshot_pages > 0) {
            run_recurrence(fake, step, &step_sequences(step)[i]);
        }
    }
    for (int i = 0; i < step->counts.samples; i++) {
        fake->outcomes[i] = run_sample(fake, step, &step_samples(step)[i]);
    }
    int settled = -1; /* the last sequence whose right drafts have ended */
    for (int i = 0; i < step->counts.samples; i++) {
        const StepSample *sample = &step_samples(step)[i];
        const StepRow *row = &step_rows(step)[sample->row];
        int32_t token = fake->outcomes[i].chosen.token;
        if (row->sequence != settled && step_row_sequence(step, sample->row)->drafts > 0 &&
            (step_row_is_last(step, sample->row) || row[1].token != token)) {
            make_drafts(fake, step, sample, token);
            settled = row->sequence;
        }
    }
}

static bool fake_submit(Device *device, const Step *step, Error *error)
{
    FakeDevice *fake = (FakeDevice *)device;
    assert(fake_device_steps_in_flight(device) < device->steps_in_flight);
    if (fake->submits + 1 == fake->options.failing_submit) {
        return error_set(error, ERROR_SYSTEM, "the fake device broke");
    }
    check_step(step, &fake->options);
    memcpy(fake->steps[fake->submits++ % COUNT_OF(fake->steps)], step, step->bytes);
    fake->lacks_masks = step->counts.masks > 0 && fake->masks_posted < fake->submits;
    assert(!fake->lacks_masks || !fake->is_pinning);
    return true;
}

static void fake_post_masks(Device *device)
{
    FakeDevice *fake = (FakeDevice *)device;
    assert(fake->masks_posted <= fake->waits);
    assert(device->steps_in_flight > 1 || fake->submits == fake->waits);
    fake->masks_posted = fake->waits + 1;
    fake->lacks_masks = false;
}

static bool fake_pin(Device *device, void *memory, size_t bytes)
{
    FakeDevice *fake = (FakeDevice *)device;
    fake->is_pinning = true;
    assert(!fake->lacks_masks);
    usleep(1000);
    fake->is_pinning = false;
    return host_pin(device, memory, bytes);
}

static bool fake_wait(Device *device, StepResult *result, Error *error)
{
    FakeDevice *fake = (FakeDevice *)device;
    assert(fake_device_steps_in_flight(device) > 0);
    if (fake->waits + 1 == fake->options.failing_wait) {
        return error_set(error, ERROR_SYSTEM, "the fake device broke");
    }
    const Step *step = fake->steps[fake->waits++ % COUNT_OF(fake->steps)];
    run_step(fake, step);
    *result = (StepResult){fake->outcomes, fake->drafts,
                           .routed_experts = 2 * step->counts.generated_rows};
    return true;
}

static void fake_close(Device *device)
{
    FakeDevice *fake = (FakeDevice *)device;
    for (size_t i = 0; i < COUNT_OF(fake->steps); i++) {
        free(fake->steps[i]);
    }
    free(device->masks);
    free(fake->outcomes);
    free(fake->drafts);
    free(fake->written_in);
    free(fake->tokens);
    free(fake->parts);
    fake_tower_free(&fake->tower);
    free(fake->pool);
    free(fake);
}

Device *fake_device_open(const FakeOptions *options)
{
    static const DeviceMethods methods = {
        .submit = fake_submit,
        .post_masks = fake_post_masks,
        .wait = fake_wait,
        .close = fake_close,
        .transfer = host_transfer,
        .pin = fake_pin,
        .unpin = host_unpin,
    };
    FakeDevice *fake = memory_new(1, sizeof *fake);
    assert(options->steps_in_flight <= (int)COUNT_OF(fake->steps));
    fake->device = (Device){.methods = &methods, .steps_in_flight = options->steps_in_flight};
    fake->options = *options;
    fake->tower = fake_tower_new(options->limits);
    size_t slots = options->limits.sequences;
    fake->device.mask_words = DIVIDE_UP(FAKE_VOCABULARY, 32);
    fake->device.masks =
        memory_new((size_t)options->limits.masks * fake->device.mask_words, sizeof(uint32_t));
    fake->drafts = memory_new(slots, sizeof *fake->drafts);
    fake->pool = memory_new(options->cache.page_count, sizeof *fake->pool);
    fake->parts = memory_new(slots * options->cache.snapshot_pages, sizeof *fake->parts);
    fake->tokens = memory_new(slots, sizeof *fake->tokens);
    fake->written_in = memory_new(options->cache.page_count, sizeof *fake->written_in);
    fake->outcomes = memory_new(options->limits.samples, sizeof *fake->outcomes);
    for (size_t i = 0; i < COUNT_OF(fake->steps); i++) {
        fake->steps[i] = memory_new(1, step_layout(options->limits).bytes);
    }
    return &fake->device;
}

Places fake_device_places(const Device *device)
{
    const FakeDevice *fake = (const FakeDevice *)device;
    return (Places){
        .pool = (char *)fake->pool,
        .slots = (char *)fake->parts,
        .page_bytes = sizeof(Page),
        .slot_bytes = fake->options.cache.snapshot_pages * sizeof(Page),
    };
}

int fake_device_steps_in_flight(const Device *device)
{
    const FakeDevice *fake = (const FakeDevice *)device;
    return fake->submits - fake->waits;
}

RequestRules fake_rules(int max_model_len)
{
    return (RequestRules){
        .vocabulary = FAKE_VOCABULARY,
        .max_model_len = max_model_len,
        .end_tokens = {FAKE_END_TOKEN},
        .end_token_count = 1,
        .sampling = SAMPLING_NEUTRAL,
    };
}

/* ---- The answer that a request gets alone ---- */

static void expect(FakeAnswer *answer, Event event, StepOutcome outcome)
{
    answer->outcomes[answer->count] = outcome;
    event.token = outcome.chosen.token;
    if (outcome.top_count != STEP_NO_LOGPROBS) {
        event.logprobs = &answer->outcomes[answer->count];
    }
    answer->events[answer->count++] = event;
}

static uint64_t expect_scores(FakeAnswer *answer, const Request *request, const bool *generated)
{
    uint64_t context = 0;
    for (int position = 0; position < (int)request->prompt_length; position++) {
        if (position > 0 && request->prompt_logprobs != STEP_NO_LOGPROBS) {
            StepSample score = {
                .target = request->prompt[position],
                .top_logprobs = request->prompt_logprobs,
            };
            expect(answer, (Event){.kind = EVENT_SCORE, .position = position},
                   fake_outcome(context, &score, NULL));
        }
        context += row_hash(request->prompt[position], position, generated && generated[position]);
        context += fake_feature_at(request, position);
    }
    return context;
}

static StepSample sample_of(const Request *request)
{
    return (StepSample){
        .seed = request->seed,
        .target = STEP_NO_TARGET,
        .top_logprobs = request->top_logprobs,
        .prompt_length = (int)request->prompt_length,
        .top_k = MAX(request->sampling.top_k, 0),
        .temperature = request->sampling.temperature,
        .top_p = request->sampling.top_p,
        .min_p = request->sampling.min_p,
        .repetition_penalty = request->sampling.repetition_penalty,
        .frequency_penalty = request->sampling.frequency_penalty,
        .presence_penalty = request->sampling.presence_penalty,
    };
}

static void expect_tokens(FakeAnswer *answer, const Request *request, uint64_t context,
                          int max_tokens)
{
    bool stops[FAKE_VOCABULARY] = {0};
    stops[FAKE_END_TOKEN] = !request->ignore_eos;
    for (size_t i = 0; i < request->stop_token_count; i++) {
        stops[request->stop_token_ids[i]] = true;
    }
    float biases[FAKE_VOCABULARY] = {0};
    for (size_t i = 0; i < request->logit_bias_count; i++) {
        biases[request->logit_bias[i].token] += request->logit_bias[i].bias;
    }
    float early_biases[FAKE_VOCABULARY];
    for (int token = 0; token < FAKE_VOCABULARY; token++) {
        early_biases[token] = stops[token] ? -INFINITY : biases[token];
    }
    StepSample sample = sample_of(request);
    for (int count = 0; count < max_tokens && answer->expected_finish != FINISH_STOP; count++) {
        StepOutcome outcome =
            fake_outcome(context, &sample, count < request->min_tokens ? early_biases : biases);
        Event event = {.kind = EVENT_TOKEN, .position = sample.prompt_length + count};
        if (stops[outcome.chosen.token]) {
            answer->expected_finish = FINISH_STOP;
        }
        if (stops[outcome.chosen.token] || count + 1 == max_tokens) {
            event.finish = answer->expected_finish;
        }
        expect(answer, event, outcome);
        context += row_hash(outcome.chosen.token, event.position, true);
    }
}

FakeAnswer fake_answer_with_types(const Request *request, const RequestRules *rules,
                                  const bool *generated)
{
    int max_tokens = request->max_tokens;
    if (max_tokens == REQUEST_NO_MAX_TOKENS) {
        max_tokens = rules->max_model_len - (int)request->prompt_length;
    }
    FakeAnswer answer = {
        .events = memory_new(request->prompt_length + max_tokens, sizeof *answer.events),
        .outcomes = memory_new(request->prompt_length + max_tokens, sizeof *answer.outcomes),
        .expected_finish = FINISH_LENGTH,
    };
    expect_tokens(&answer, request, expect_scores(&answer, request, generated), max_tokens);
    return answer;
}

FakeAnswer fake_answer_new(const Request *request, const RequestRules *rules)
{
    return fake_answer_with_types(request, rules, NULL);
}

static void receive_end(FakeAnswer *answer, const Event *event)
{
    answer->finish = event->finish;
    assert((event->finish == FINISH_ERROR) == (event->error != NULL));
    if (event->finish != FINISH_CANCELLED && event->finish != FINISH_ERROR) {
        assert(event->finish == answer->expected_finish && answer->received == answer->count);
    }
    bool stopped = event->finish == FINISH_STOP;
    assert(event->token == (stopped ? answer->events[answer->count - 1].token : -1));
}

void fake_answer_receive(FakeAnswer *answer, const Event *event)
{
    assert(answer->finish == FINISH_NONE);
    if (event->kind == EVENT_END) {
        receive_end(answer, event);
        return;
    }
    assert(answer->received < answer->count);
    const Event *expected = &answer->events[answer->received++];
    assert(event->kind == expected->kind && event->position == expected->position);
    assert(event->token == expected->token && event->finish == expected->finish);
    assert((event->logprobs == NULL) == (expected->logprobs == NULL));
    if (event->logprobs) {
        assert(event->logprobs->chosen.logprob == expected->logprobs->chosen.logprob);
        assert(event->logprobs->top_count == expected->logprobs->top_count);
    }
}

void fake_answer_free(FakeAnswer *answer)
{
    free(answer->events);
    free(answer->outcomes);
}
