#include "tools/check/exchange.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/buffer.h"
#include "base/clock.h"
#include "base/memory.h"
#include "base/random.h"
#include "kernels/group/group.h"

enum {
    TIMED_STEPS = 5,
    RANK_WITHOUT_TERM = 1,
    NORMED_OUTPUTS = MATRIX_ROW_UNIT,
};

/* One step. Each of its exchanges has data of its own, so that a stale buffer shows. */
typedef struct {
    const char *name;
    ExchangeKind kind;
    int rows;
    int width;
    int exchanges;
    bool is_prompt;
    bool add;
    bool lacks_a_term;
    /* A GPU fuses a small sum with a linear op after or before it. */
    bool norm_after;
    int product_before; /* its columns; it makes the one row of the term */
} Case;

static const Case CASES[] = {
    {"sum, 1 row of 2560", EXCHANGE_SUM, 1, 2560, 100, .add = true},
    {"sum, 3 rows of 192, a rank with no term", EXCHANGE_SUM, 3, 192, 99, .lacks_a_term = true},
    {"sum, 8 rows of 2560", EXCHANGE_SUM, 8, 2560, 31, .add = true},
    {"sum, 1 row of 2560, after a product", EXCHANGE_SUM, 1, 2560, 100, .add = true,
     .product_before = 64},
    {"sum, 1 row of 2560, after a wide product", EXCHANGE_SUM, 1, 2560, 9, .add = true,
     .product_before = 3072},
    {"sum, 1 row of 128, after a product or no term", EXCHANGE_SUM, 1, 128, 99,
     .lacks_a_term = true, .product_before = 64},
    {"sum, 1 row of 128, after a wide product", EXCHANGE_SUM, 1, 128, 9, .add = true,
     .product_before = 4096},
    {"sum, 4 rows of 2560, before a norm", EXCHANGE_SUM, 4, 2560, 31, .add = true,
     .norm_after = true},
    {"sum, 2 rows of 4160, before a norm", EXCHANGE_SUM, 2, 4160, 9, .lacks_a_term = true,
     .norm_after = true},
    {"sum, 100 rows of 2560, a rank with no term", EXCHANGE_SUM, 100, 2560, 7,
     .lacks_a_term = true},
    {"sum, 5 prompt rows of 128", EXCHANGE_SUM, 5, 128, 9, .is_prompt = true, .add = true},
    {"sum, 2048 prompt rows of 2560", EXCHANGE_SUM, 2048, 2560, 1, .is_prompt = true, .add = true},
    {"join, 1 row of 248320", EXCHANGE_JOIN, 1, 248320, .exchanges = 9},
    {"join, 19 rows of 248321", EXCHANGE_JOIN, 19, 248321, .exchanges = 1},
    {"join, 3 rows of 1, so that ranks have none", EXCHANGE_JOIN, 3, 1, .exchanges = 9},
};

/* Buffers are [exchange][row][column], with a row more than the step, which must stay as it is. */
typedef struct {
    Device *group;
    const Case *described;
    float *terms[MAX_RANKS];
    float *outputs[MAX_RANKS];
    Matrix *matrices[MAX_RANKS]; /* of the linear op, if the case has one */
    void *spare_rows[MAX_RANKS]; /* zeros for it to read, or room for it to write */
    size_t wrong[MAX_RANKS];
} Run;

static Extent columns_of(const Run *run, int rank)
{
    const Case *described = run->described;
    return described->kind == EXCHANGE_JOIN ? extent_deal(described->width, run->group->ranks, rank)
                                            : (Extent){0, described->width};
}

static size_t values_in(const Run *run, int exchanges, int width)
{
    return (size_t)exchanges * (run->described->rows + 1) * width;
}

/* Of many sizes, so that the order of a sum matters. Owner MAX_RANKS is the output. */
static float value_of(int owner, size_t index)
{
    uint64_t bits = random_at(owner, index);
    return (float)(int32_t)bits * 0x1p-31F * (float)(1 << (bits >> 61));
}

static float right_value(const Run *run, size_t index)
{
    const Case *described = run->described;
    size_t line = index / described->width;
    int column = (int)(index % described->width);
    float before = value_of(MAX_RANKS, index);
    if ((int)(line % (described->rows + 1)) == described->rows) {
        return before;
    }
    float sum = 0;
    for (int rank = 0; rank < run->group->ranks; rank++) {
        Extent columns = columns_of(run, rank);
        if (extent_holds(columns, column) &&
            !(described->lacks_a_term && rank == RANK_WITHOUT_TERM)) {
            sum += value_of(rank, line * columns.count + column - columns.first);
        }
    }
    return described->add ? sum + before : sum;
}

/* ---- On each rank's thread ---- */

static float *make_values(Device *device, int owner, size_t count, Error *error)
{
    float *values = memory_new(count + 1, sizeof *values);
    for (size_t i = 0; i < count; i++) {
        values[i] = value_of(owner, i);
    }
    size_t bytes = (count + 1) * sizeof *values;
    float *placed = device->methods->allocate(device, bytes, error);
    if (placed && !device->methods->upload(device, placed, values, bytes, error)) {
        device->methods->release(device, placed);
        placed = NULL;
    }
    free(values);
    return placed;
}

static bool make_linear(Run *run, Device *device, int rank, Error *error)
{
    const Case *described = run->described;
    if (described->product_before == 0 && !described->norm_after) {
        return true;
    }
    MatrixShape shape = {
        .format = FORMAT_BF16,
        .experts = 1,
        .columns = described->norm_after ? described->width : described->product_before,
        .part_count = 1,
        .part_rows = {described->norm_after ? NORMED_OUTPUTS : described->width},
    };
    size_t bytes = values_in(run, 1, shape.columns) * sizeof(float);
    run->spare_rows[rank] = device->methods->allocate(device, bytes, error);
    if (!run->spare_rows[rank]) {
        return false;
    }
    run->matrices[rank] = device->methods->matrix_create(device, &shape, error);
    return run->matrices[rank] &&
           device->methods->matrix_randomize(device, run->matrices[rank], rank, 1, error);
}

static bool make_buffers(const void *arguments, int rank, Error *error)
{
    Run *run = *(Run *const *)arguments;
    Device *device = group_rank(run->group, rank);
    int exchanges = run->described->exchanges;
    size_t terms = values_in(run, exchanges, columns_of(run, rank).count);
    size_t outputs = values_in(run, exchanges, run->described->width);
    run->terms[rank] = make_values(device, rank, terms, error);
    run->outputs[rank] = run->terms[rank] ? make_values(device, MAX_RANKS, outputs, error) : NULL;
    return run->outputs[rank] && make_linear(run, device, rank, error);
}

/* The input is zeros, so the product is exactly its bias. It goes to the row after that. */
static void make_term(const Run *run, Device *device, ExchangeOp *sum)
{
    int rank = device->peers->rank;
    float *bias = sum->own.data;
    sum->own.data = bias + sum->own.width;
    LinearOp product = {
        .input = {.rows = {run->spare_rows[rank], run->described->product_before,
                           device->activation_format}},
        .matrix = run->matrices[rank],
        .bias = bias,
        .output = {.rows = sum->own, .sum = sum},
    };
    device->ops->linear(device, &product);
}

static void norm_sum(const Run *run, Device *device, Rows sum)
{
    int rank = device->peers->rank;
    LinearOp product = {
        .input = {sum, {.weight = run->terms[rank], .epsilon = 1}},
        .matrix = run->matrices[rank],
        .output = {.rows = {run->spare_rows[rank], NORMED_OUTPUTS, FORMAT_F32}},
    };
    device->ops->linear(device, &product);
}

static void run_exchanges(Device *device, const void *context)
{
    const Run *run = context;
    const Case *described = run->described;
    int own = device->peers->rank;
    ExchangeOp op = {
        .kind = described->kind,
        .own = {.width = columns_of(run, own).count, .format = FORMAT_F32},
        .has_no_term = described->lacks_a_term && own == RANK_WITHOUT_TERM,
        .output = {.rows = {.width = described->width, .format = FORMAT_F32},
                   .add = described->add},
    };
    for (int rank = 0; rank < device->peers->count; rank++) {
        op.columns[rank] = columns_of(run, rank);
    }
    for (int i = 0; i < described->exchanges; i++) {
        op.own.data = run->terms[own] + values_in(run, i, op.own.width);
        op.output.rows.data = run->outputs[own] + values_in(run, i, described->width);
        if (described->product_before > 0 && !op.has_no_term) {
            make_term(run, device, &op);
        }
        device->ops->exchange(device, &op);
        if (described->norm_after) {
            norm_sum(run, device, op.output.rows);
        }
    }
}

static bool count_wrong(const void *arguments, int rank, Error *error)
{
    Run *run = *(Run *const *)arguments;
    Device *device = group_rank(run->group, rank);
    size_t count = values_in(run, run->described->exchanges, run->described->width);
    float *found = memory_new(count, sizeof *found);
    bool ok =
        device->methods->download(device, found, run->outputs[rank], count * sizeof *found, error);
    for (size_t i = 0; ok && i < count; i++) {
        run->wrong[rank] += found[i] != right_value(run, i);
    }
    free(found);
    return ok;
}

/* ---- On the caller's ---- */

/* A sequence for each generated row, or one for all prompt rows. */
static Step *make_step(const Case *described)
{
    int run_rows = described->is_prompt ? described->rows : 1;
    Step header = step_layout((StepCounts){
        .rows = described->rows,
        .generated_rows = described->is_prompt ? 0 : described->rows,
        .sequences = described->rows / run_rows,
    });
    Step *step = memory_new(header.bytes, 1);
    *step = header;
    for (int i = 0; i < header.counts.sequences; i++) {
        step_sequences(step)[i] =
            (StepSequence){.slot = i, .first_row = i * run_rows, .row_count = run_rows};
    }
    for (int row = 0; row < described->rows; row++) {
        step_rows(step)[row] = (StepRow){.position = row % run_rows, .sequence = row / run_rows};
    }
    return step;
}

static bool plan_step(Run *run, const Step *step, Error *error)
{
    Device *group = run->group;
    StepCounts limits = step->counts;
    limits.rows++;
    limits.generated_rows++;
    limits.positions = limits.rows;
    return group_run(group, JOB("allocating memory", make_buffers, run), error) &&
           group->methods->plan(group, (Program){run_exchanges, run}, limits, error) &&
           group->methods->prepare(group, error);
}

/* With as many steps in flight as an engine would have. */
static bool run_steps(Device *group, const Step *step, int count, Error *error)
{
    bool ok = true;
    int submitted = 0;
    for (int finished = 0; ok && finished < count; finished++) {
        for (; ok && submitted < MIN(count, finished + group->steps_in_flight); submitted++) {
            ok = group->methods->submit(group, step, error);
        }
        ok = ok && group->methods->wait(group, &(StepResult){0}, error);
    }
    return ok;
}

static void report(const Check *check, const Run *run, double seconds, CheckTally *tally)
{
    const Case *described = run->described;
    size_t wrong = 0;
    for (int rank = 0; rank < run->group->ranks; rank++) {
        wrong += run->wrong[rank];
    }
    double bytes = (double)described->rows * described->width * sizeof(float);
    char line[160];
    snprintf(line, sizeof line, "%-4s %-46s %9zu %10.1f %8.2f\n", wrong ? "FAIL" : "ok",
             described->name, wrong, 1e6 * seconds, 1e-9 * bytes / seconds);
    check->print(check->context, line);
    tally->passed += wrong == 0;
    tally->failed += wrong > 0;
}

static bool run_case(const Check *check, Device *group, const Case *described, CheckTally *tally,
                     Error *error)
{
    Run *run = memory_new(1, sizeof *run);
    *run = (Run){.group = group, .described = described};
    Step *step = make_step(described);
    bool ok = plan_step(run, step, error) && run_steps(group, step, 1, error) &&
              group_run(group, JOB("comparing results", count_wrong, run), error);
    double began = clock_seconds();
    ok = ok && run_steps(group, step, TIMED_STEPS, error);
    if (ok) {
        report(check, run, (clock_seconds() - began) / TIMED_STEPS / described->exchanges, tally);
    }
    free(step);
    if (!group_settle(group)) {
        return false; /* NOLINT(clang-analyzer-unix.Malloc): a rank may still use `run` */
    }
    for (int rank = 0; rank < group->ranks; rank++) {
        Device *device = group_rank(group, rank);
        device->methods->release(device, run->terms[rank]);
        device->methods->release(device, run->outputs[rank]);
        device->methods->release(device, run->spare_rows[rank]);
        device->methods->matrix_destroy(device, run->matrices[rank]);
    }
    free(run);
    return ok;
}

static bool is_named(const Case *described, const char *only)
{
    char *names = string_copy(only ? only : "");
    bool found = false;
    for (char *rest = names; rest && !found;) {
        found = strstr(described->name, strsep(&rest, "|")) != NULL;
    }
    free(names);
    return found;
}

bool check_exchange(const Check *check, const DeviceOptions *options, CheckTally *tally,
                    Error *error)
{
    *tally = (CheckTally){0};
    Device *group = device_open(options, error);
    if (!group) {
        return false;
    }
    Buffer heading = {0};
    buffer_printf(&heading, "%s\n\n%-4s %-46s %9s %10s %8s\n", group->name, "", "exchange", "wrong",
                  "us each", "GB/s");
    check->print(check->context, heading.data);
    buffer_free(&heading);
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(CASES); i++) {
        ok = !is_named(&CASES[i], check->only) || run_case(check, group, &CASES[i], tally, error);
    }
    device_close(group);
    return ok && (tally->passed + tally->failed > 0 ||
                  error_set(error, ERROR_INVALID,
                            "no exchange has \"%s\" in its name: try sum or join", check->only));
}
