/* The harness of `nybble check`: the CPU passes its small cases, and a faulty device does not. */
#include "base/buffer.h"
#include "kernels/reference/reference.h"
#include "support/testing.h"
#include "tools/check/check.h"

static void collect(void *context, const char *lines)
{
    buffer_append_text(context, lines);
}

static void the_cpu_back_ends_pass(void **state)
{
    (void)state;
    Buffer report = {0};
    Check check = {.print = collect, .context = &report};
    Error error;
    assert_ok(check_open_subjects(&check, DEVICE_CPU, 2, &error), error);
    assert_int_equal(check.subject_count, 3);
    for (int i = 0; i < check.subject_count; i++) {
        check.subjects[i].largest = CHECK_SMALL;
    }
    CheckTally tally;
    assert_ok(check_run(&check, &tally, &error), error);
    if (tally.failed > 0) {
        fail_msg("%s", report.data);
    }
    const char *const names[] = {" linear ", " attention ", " sparse ", " delta ",  " mix ",
                                 " inject ", " moe ",       " embed ",  " lookup ", " sample ",
                                 " mxfp8 ",  " fp8 ",       " survey,"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        assert_non_null(strstr(report.data, names[i]));
    }
    check_close_subjects(&check);
    buffer_free(&report);
}

/* Each of these is the reference's op with one fault. */

static float *last_element(Device *device, Rows rows)
{
    return reference_row(rows, host_device(device)->counts.rows) - 1;
}

static bool in_step_of(Device *device, int rows)
{
    return host_device(device)->step && host_device(device)->counts.rows == rows;
}

static void linear_off_in_one_element(Device *device, const LinearOp *op)
{
    reference_linear(device, op);
    if (in_step_of(device, 17)) {
        *last_element(device, op->output.rows) += 0.2F;
    }
}

static void linear_skipping_one_element(Device *device, const LinearOp *op)
{
    if (!in_step_of(device, 200)) {
        reference_linear(device, op);
        return;
    }
    float before = *last_element(device, op->output.rows);
    reference_linear(device, op);
    *last_element(device, op->output.rows) = before;
}

static void linear_adding_past_the_end(Device *device, const LinearOp *op)
{
    reference_linear(device, op);
    if (in_step_of(device, 9)) {
        last_element(device, op->output.rows)[1] += 0.001F;
    }
}

static void linear_spoiling_its_input(Device *device, const LinearOp *op)
{
    reference_linear(device, op);
    if (in_step_of(device, 3)) {
        *last_element(device, op->input.rows) = 0.0F;
    }
}

static void linear_rounding_by_batch(Device *device, const LinearOp *op)
{
    reference_linear(device, op);
    if (in_step_of(device, 33)) {
        float *element = last_element(device, op->output.rows);
        *element = nextafterf(*element, INFINITY);
    }
}

static void linear_refusing(Device *device, const LinearOp *op)
{
    host_refuse(host_device(device), "cannot do %d columns", op->matrix->shape.columns);
}

static void attention_mixing_up_norms(Device *device, const AttentionOp *op)
{
    AttentionOp faulty = *op;
    faulty.key_norm = op->query_norm;
    reference_attention(device, &faulty);
}

static void attention_spilling(Device *device, const AttentionOp *op)
{
    reference_attention(device, op);
    op->cache.base[attention_page_bytes(op->shape, FORMAT_F32)] = 0;
}

static void attention_losing_gates(Device *device, const AttentionOp *op)
{
    for (int row = 0; host_device(device)->step && row < host_device(device)->counts.rows; row++) {
        memset(reference_row(op->qkv, row) + op->shape.head_width, 0,
               op->shape.head_width * sizeof(float));
    }
    reference_attention(device, op);
}

static void sparse_reading_one_fewer(Device *device, const AttentionOp *op)
{
    AttentionOp faulty = *op;
    faulty.indexer.budget--;
    reference_attention(device, &faulty);
}

static void sparse_mixing_up_norms(Device *device, const AttentionOp *op)
{
    AttentionOp faulty = *op;
    faulty.indexer.keys.norm = op->indexer.query_norm;
    reference_attention(device, &faulty);
}

static void sparse_sharing_one_ring(Device *device, const AttentionOp *op)
{
    AttentionOp faulty = *op;
    faulty.indexer.keys.ring.base += op->indexer.keys.ring.slot_stride;
    faulty.indexer.keys.ring.slot_stride = 0;
    reference_attention(device, &faulty);
}

#define ATTENTION_FAULT(name, change)                       \
    static void name(Device *device, const AttentionOp *op) \
    {                                                       \
        AttentionOp faulty = *op;                           \
        change;                                             \
        reference_attention(device, &faulty);               \
    }

ATTENTION_FAULT(attention_without_sinks, faulty.sinks = NULL)
ATTENTION_FAULT(rope_with_an_axis_too_short, faulty.rope.across_pairs--)
ATTENTION_FAULT(indexer_and_rope_without_axes, faulty.rope.has_axes = false)
ATTENTION_FAULT(window_one_short, faulty.window--)
ATTENTION_FAULT(latent_turning_its_first_channels, faulty.rope.trailing = false)
ATTENTION_FAULT(latent_without_pooled_rows, faulty.pooled.shape.ratio = 0)
ATTENTION_FAULT(indexer_without_weights, faulty.indexer.weights.data = NULL)

static void delta_without_its_floor(Device *device, const DeltaOp *op)
{
    DeltaOp faulty = *op;
    faulty.decay_floor = 0;
    reference_delta(device, &faulty);
}

static void hyper_one_round_short(Device *device, const HyperOp *op)
{
    HyperOp faulty = *op;
    faulty.rounds--;
    reference_hyper(device, &faulty);
}

static void moe_without_the_choice_bias(Device *device, const MoeOp *op)
{
    MoeOp faulty = *op;
    faulty.choice_bias = NULL;
    reference_moe(device, &faulty);
}

/* Puts generated rows into the matrix at once, as if all were kept. */
static void delta_keeping_every_row(Device *device, const DeltaOp *op)
{
    Step *step = (Step *)host_device(device)->step;
    if (!step) {
        reference_delta(device, op);
        return;
    }
    for (int i = 0; i < step->counts.sequences; i++) {
        StepSequence sequence = step_sequences(step)[i];
        DeltaHeader *header = (DeltaHeader *)slot_state_at(op->state, sequence.slot);
        header->position = step_rows(step)[sequence.first_row].position;
    }
    int generated_rows = step->counts.generated_rows;
    step->counts.generated_rows = 0;
    reference_delta(device, op);
    step->counts.generated_rows = generated_rows;
}

static void delta_spilling(Device *device, const DeltaOp *op)
{
    reference_delta(device, op);
    op->state.base[op->state.slot_stride + delta_state_bytes(op->shape)] = 0;
}

/* Stands for a graph that is recorded for a power of two of generated rows. Its first padding row
 * is the one that an earlier step left in that place. */
typedef struct {
    int32_t page;
    int32_t slot;
    int32_t position;
} StaleRow;

static const StaleRow *stale_padding_row(Device *device)
{
    static StaleRow frame[64];
    const Step *step = host_device(device)->step;
    if (!step) {
        memset(frame, 0, sizeof frame);
        return NULL;
    }
    int rows = step->counts.rows;
    for (int row = 0; row < MIN(rows, (int)COUNT_OF(frame)); row++) {
        StepRow entry = step_rows(step)[row];
        frame[row] = (StaleRow){step_row_pages(step, row)[entry.position / PAGE_TOKENS],
                                step_sequences(step)[entry.sequence].slot, entry.position};
    }
    bool padded = rows == step->counts.generated_rows && (rows & (rows - 1)) != 0;
    return padded && rows < (int)COUNT_OF(frame) && frame[rows].position > 0 ? &frame[rows] : NULL;
}

static void attention_padding_through_a_stale_page_table(Device *device, const AttentionOp *op)
{
    reference_attention(device, op);
    const StaleRow *row = stale_padding_row(device);
    if (row) {
        op->cache.base[row->page * op->cache.page_stride] ^= 1;
    }
}

static void delta_padding_into_a_stale_slot(Device *device, const DeltaOp *op)
{
    reference_delta(device, op);
    const StaleRow *row = stale_padding_row(device);
    if (row) {
        ((char *)slot_state_at(op->state, row->slot))[delta_state_bytes(op->shape) - 4] ^= 1;
    }
}

static void mix_forgetting_to_fold(Device *device, const MixOp *op)
{
    MixOp faulty = *op;
    faulty.streams.fold = FOLD_NOTHING;
    reference_mix(device, &faulty);
}

static void inject_dilating_less(Device *device, const InjectOp *op)
{
    InjectOp faulty = *op;
    faulty.dilation--;
    reference_inject(device, &faulty);
}

static void make_copies_if(Device *device, const CopyOp *op, bool (*wanted)(StepCopy copy))
{
    const Step *step = host_device(device)->step;
    for (int i = 0; step && i < step->counts.copies; i++) {
        if (wanted(step_copies(step)[i])) {
            host_make_copy(op, step_copies(step)[i]);
        }
    }
}

static bool is_of_a_slot(StepCopy copy)
{
    return copy.kind != COPY_PAGE;
}

static void copy_without_pages(Device *device, const CopyOp *op)
{
    make_copies_if(device, op, is_of_a_slot);
}

static bool is_of_a_whole_page(StepCopy copy)
{
    return copy.part < 2;
}

static void copy_without_the_short_part(Device *device, const CopyOp *op)
{
    make_copies_if(device, op, is_of_a_whole_page);
}

static void copy_only_before_rows(Device *device, const CopyOp *op)
{
    if (host_begin(host_device(device))) {
        host_make_copies(device, op);
    }
}

static void fill_without_the_oldest(const void *op, const LookupRequest *request)
{
    for (int row = 0; row < request->count; row++) {
        ((int32_t *)request->tokens[row])[LOOKUP_MAX_HISTORY - 1] = LOOKUP_NO_TOKEN;
    }
    ((const LookupOp *)op)->fill(((const LookupOp *)op)->table, request);
}

static void lookup_forgetting_the_oldest(Device *device, const LookupOp *op)
{
    host_lookup(device, &(LookupOp){fill_without_the_oldest, op, op->tokens, op->output});
}

/* With the next: two steps in flight, whose outcomes share one buffer. */
static bool submit_at_once(Device *device, const Step *step, Error *error)
{
    StepResult unused;
    return host_submit(device, step, error) && host_wait(device, &unused, error);
}

static bool wait_for_the_newest(Device *device, StepResult *result, Error *error)
{
    (void)error;
    *result = (StepResult){.outcomes = host_device(device)->outcomes};
    return true;
}

static void moe_without_the_shared_expert(Device *device, const MoeOp *op)
{
    MoeOp faulty = *op;
    faulty.shared_down = NULL;
    reference_moe(device, &faulty);
}

static void moe_miscounting(Device *device, const MoeOp *op)
{
    reference_moe(device, op);
    host_device(device)->routed_experts += in_step_of(device, 64);
}

/* Runs the reference's op on samples that `change` has altered. */
static void sample_changed(Device *device, const SampleOp *op, void (*change)(StepSample *sample))
{
    const HostDevice *host = host_device(device);
    for (int i = 0; host->step && i < host->counts.samples; i++) {
        change(&step_samples(host->step)[i]);
    }
    reference_sample(device, op);
}

static void keep_one_more(StepSample *sample)
{
    sample->top_k += sample->top_k > 1;
}

static void drop_mask(StepSample *sample)
{
    sample->mask = 0;
}

static void sample_without_masks(Device *device, const SampleOp *op)
{
    sample_changed(device, op, drop_mask);
}

static void sample_keeping_one_more(Device *device, const SampleOp *op)
{
    sample_changed(device, op, keep_one_more);
}

static void count_the_prompt(StepSample *sample)
{
    sample->prompt_length = 0;
}

static void sample_counting_the_prompt(Device *device, const SampleOp *op)
{
    sample_changed(device, op, count_the_prompt);
}

static void sample_slotting_targets(Device *device, const SampleOp *op)
{
    const HostDevice *host = host_device(device);
    reference_sample(device, op);
    for (int i = 0; host->step && i < host->counts.samples; i++) {
        host_fill_slot(host, &step_samples(host->step)[i], host->outcomes[i].chosen.token);
    }
}

static void sample_off_in_one_logprob(Device *device, const SampleOp *op)
{
    const HostDevice *host = host_device(device);
    reference_sample(device, op);
    for (int i = 0; host->step && i < host->counts.samples; i++) {
        host->outcomes[i].top[STEP_MAX_TOP_LOGPROBS - 1].logprob *= 1.001F;
    }
}

typedef struct {
    Ops ops; /* those that replace the reference's */
    const char *only;
    const char *complaint;
} Fault;

#define PLAIN_LINEAR "linear bf16 64 to 32, f32"
#define SMALL_SPARSE "sparse top 2 by 4, 2/1"
#define LONG_SPARSE "sparse top 16 by 1, 4/1"
#define SMALL_DELTA "delta 1/1 heads, brief"
#define SMALL_INJECT "inject 4 streams of 64, update, 4 taps by 3, brief"
#define SMALL_LOOKUP "lookup rows of 64 and 64, brief"

#define WRONG "differs from the reference"
#define MOVED "moved by snapshots"
#define STRAY "was written by a step that does not name it"
#define IN_FLIGHT "with several steps in flight"

static const Fault faults[] = {
    {{.linear = linear_off_in_one_element}, PLAIN_LINEAR, "(17g+0p) row 16, position"},
    {{.linear = linear_skipping_one_element}, PLAIN_LINEAR, "nan, want"},
    {{.linear = linear_adding_past_the_end}, PLAIN_LINEAR, "row 9 of the output was overwritten"},
    {{.linear = linear_spoiling_its_input}, PLAIN_LINEAR, "row 2 of the input was overwritten"},
    {{.linear = linear_rounding_by_batch}, PLAIN_LINEAR, "alone, has other bits than batched"},
    {{.linear = linear_refusing}, PLAIN_LINEAR, "cannot do 64 columns"},
    {{.attention = attention_mixing_up_norms}, "3/1 heads of 128, rope 64", WRONG},
    {{.attention = attention_spilling}, "3/1 heads of 128, rope 64", "page 0 was overwritten"},
    {{.attention = attention_losing_gates}, "rope 32, gates", WRONG},
    {{.attention = sparse_reading_one_fewer}, LONG_SPARSE, WRONG},
    {{.attention = sparse_mixing_up_norms}, SMALL_SPARSE, WRONG},
    {{.attention = sparse_sharing_one_ring}, SMALL_SPARSE, STRAY},
    {{.attention = attention_without_sinks}, "window 7, sinks", WRONG},
    {{.attention = rope_with_an_axis_too_short}, "rope 32, axes", WRONG},
    {{.attention = indexer_and_rope_without_axes}, "of 64, gates, axes", WRONG},
    {{.attention = window_one_short}, "rope 64, window 128, sinks, long", WRONG},
    {{.attention = latent_turning_its_first_channels}, "2 heads, window 9, pools of 4", WRONG},
    {{.attention = latent_without_pooled_rows}, "pools of 128, long turns", WRONG},
    {{.attention = indexer_without_weights}, "2 heads, top 2 by 3", WRONG},
    {{.delta = delta_without_its_floor}, "1/1 heads by channel, sigmoid", WRONG},
    {{.hyper = hyper_one_round_short}, "bf16, 2 rounds", "rows of mixing are wrong"},
    {{.moe = moe_without_the_choice_bias}, "add, sigmoid", WRONG},
    {{.delta = delta_keeping_every_row}, SMALL_DELTA, "among rows that are not kept"},
    {{.delta = delta_spilling}, SMALL_DELTA, "slot 1 was overwritten"},
    {{.attention = attention_padding_through_a_stale_page_table},
     "2/2 heads of 64, rope 64, brief",
     STRAY},
    {{.delta = delta_padding_into_a_stale_slot}, "delta 2/2 heads, strong, brief turns", STRAY},
    {{.mix = mix_forgetting_to_fold}, "mix 4 streams of 64, update", "rows of streams are wrong"},
    {{.inject = inject_dilating_less}, SMALL_INJECT, WRONG},
    {{.copy = copy_without_pages}, SMALL_SPARSE, MOVED},
    {{.copy = copy_without_pages}, SMALL_LOOKUP, MOVED},
    {{.copy = copy_without_the_short_part}, SMALL_DELTA, MOVED},
    {{.copy = copy_only_before_rows}, SMALL_INJECT, MOVED},
    {{.lookup = lookup_forgetting_the_oldest}, SMALL_LOOKUP, "rows of the first table are wrong"},
    {{.lookup = host_lookup}, SMALL_LOOKUP, IN_FLIGHT},
    {{.moe = moe_without_the_shared_expert}, "top 4 of 6", WRONG},
    {{.moe = moe_miscounting}, "top 1 of 6", "routed experts"},
    {{.sample = sample_keeping_one_more}, "1003 by 64, top_k 3", "samples are wrong"},
    {{.sample = sample_without_masks}, "1003 by 64, masks, greedy", "samples are wrong"},
    {{.sample = sample_counting_the_prompt}, "frequency", "samples are wrong"},
    {{.sample = sample_slotting_targets}, "targets", "rows are wrong"},
    {{.sample = sample_off_in_one_logprob}, "targets", "top[19]"},
};

#define OP_OF(fault, sound, op) ((fault)->ops.op ? (fault)->ops.op : (sound)->ops->op)

/* The faulty device goes first, and the sound one after it must still run, and pass. */
static void expect_complaint(const Fault *fault)
{
    Error error;
    Device *sound = reference_open(&error);
    Device *faulty = reference_open(&error);
    const Ops ops = {
        .copy = OP_OF(fault, sound, copy),
        .embed = OP_OF(fault, sound, embed),
        .lookup = OP_OF(fault, sound, lookup),
        .linear = OP_OF(fault, sound, linear),
        .attention = OP_OF(fault, sound, attention),
        .delta = OP_OF(fault, sound, delta),
        .mix = OP_OF(fault, sound, mix),
        .hyper = OP_OF(fault, sound, hyper),
        .inject = OP_OF(fault, sound, inject),
        .moe = OP_OF(fault, sound, moe),
        .sample = OP_OF(fault, sound, sample),
    };
    faulty->ops = &ops;
    DeviceMethods methods = *faulty->methods;
    if (strcmp(fault->complaint, IN_FLIGHT) == 0) {
        methods.submit = submit_at_once;
        methods.wait = wait_for_the_newest;
        faulty->steps_in_flight = 2;
    }
    faulty->methods = &methods;
    Buffer report = {0};
    Check check = {
        .subjects = {{"faulty", {faulty, faulty, faulty}, false, CHECK_MEDIUM},
                     {"sound", {sound, sound, sound}, true, CHECK_MEDIUM}},
        .subject_count = 2,
        .only = fault->only,
        .print = collect,
        .context = &report,
    };
    CheckTally tally;
    assert_ok(check_run(&check, &tally, &error), error);
    if (!strstr(report.data, "FAIL faulty") || !strstr(report.data, fault->complaint)) {
        fail_msg("no \"%s\" in:\n%s", fault->complaint, report.data);
    }
    if (tally.failed != 1 || tally.passed != 1) {
        fail_msg("not one failure and one pass in:\n%s", report.data);
    }
    check_close_subjects(&check);
    buffer_free(&report);
}

static void every_fault_is_found(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(faults); i++) {
        expect_complaint(&faults[i]);
    }
}

static bool passes_quickly(void (*linear)(Device *, const LinearOp *))
{
    Error error;
    Device *device = reference_open(&error);
    Ops ops = *device->ops;
    ops.linear = linear;
    device->ops = &ops;
    Buffer report = {0};
    Check check = {
        .subjects = {{"faulty", {device, device, device}, false, CHECK_MEDIUM}},
        .subject_count = 1,
        .only = PLAIN_LINEAR,
        .quick = true,
        .print = collect,
        .context = &report,
    };
    CheckTally tally;
    assert_ok(check_run(&check, &tally, &error), error);
    check_close_subjects(&check);
    buffer_free(&report);
    return tally.passed == 1;
}

static void a_quick_check_judges_accuracy_alone(void **state)
{
    (void)state;
    assert_false(passes_quickly(linear_off_in_one_element));
    assert_true(passes_quickly(linear_rounding_by_batch));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_cpu_back_ends_pass),
        cmocka_unit_test(every_fault_is_found),
        cmocka_unit_test(a_quick_check_judges_accuracy_alone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
