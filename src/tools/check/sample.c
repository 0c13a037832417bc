/* The cases of the two ops that handle tokens, which run together: embed writes the log that the
 * penalties read, and sample fills the slot that embed reads. The embeddings are the output.
 *
 * Each sequence draws at the end of its prompt, and again from the row that takes that token. Then
 * come two rows with given tokens, which may score targets, and one more that reads the slot. */
#include <math.h>

#include "kernels/sampling.h"
#include "tools/check/trial.h"

enum {
    REAL_VOCABULARY = 151936,
    ODD_VOCABULARY = 1003,
    TINY_VOCABULARY = 17, /* fewer than top_k, and than the log-probabilities asked for */
    GENERATED_ROWS = 4,
    MAX_SAMPLES = 4, /* of a sequence */
    FAVOURITES = 12, /* tokens that a sequence holds, is biased on, and is likely to draw */
    NARROW_TABLE = 64,
    WIDE_TABLE = 576,
};

typedef struct {
    const char *name;
    StepSample sample; /* a zero top_p or repetition_penalty stands for 1 */
    bool logprobs;
    bool biases;
    bool targets;
    bool masks;
} Setting;

static const Setting settings[] = {
    {"greedy", .sample = {.temperature = 0.0F}},
    {"temperature 1", .sample = {.temperature = 1.0F}},
    {"temperature 0.6", .sample = {.temperature = 0.6F}},
    {"temperature 1e-5", .sample = {.temperature = SAMPLING_MIN_TEMPERATURE}},
    {"top_k 1", .sample = {.temperature = 1.0F, .top_k = 1}},
    {"top_k 3", .sample = {.temperature = 2.0F, .top_k = 3}},
    {"top_k 700", .sample = {.temperature = 5.0F, .top_k = 700}},
    {"top_k 200000", .sample = {.temperature = 1.0F, .top_k = 200000}},
    {"top_p 0.9", .sample = {.temperature = 1.0F, .top_p = 0.9F}},
    {"top_p 0.3", .sample = {.temperature = 1.5F, .top_p = 0.3F}},
    {"top_p 1e-6", .sample = {.temperature = 1.0F, .top_p = 1e-6F}},
    {"min_p 0.2", .sample = {.temperature = 1.5F, .min_p = 0.2F}},
    {"min_p 1", .sample = {.temperature = 1.0F, .min_p = 1.0F}},
    {"top_k, top_p, min_p",
     .sample = {.temperature = 2.0F, .top_k = 20, .top_p = 0.6F, .min_p = 0.05F}},
    {"biases and bans", .sample = {.temperature = 0.0F}, .biases = true},
    {"repetition penalty", .sample = {.repetition_penalty = 1.3F}},
    {"frequency, presence", .sample = {.frequency_penalty = 0.3F, .presence_penalty = -0.7F}},
    {"logprobs, targets", .sample = {.temperature = 1.0F}, .logprobs = true, .targets = true},
    {"masks", .sample = {.temperature = 1.0F, .top_p = 0.9F}, .logprobs = true, .masks = true},
    {"masks, greedy", .sample = {.temperature = 0.0F}, .masks = true},
    {"everything",
     .sample = {.temperature = 0.8F,
                .top_k = 40,
                .top_p = 0.8F,
                .min_p = 0.01F,
                .repetition_penalty = 1.1F,
                .frequency_penalty = 0.1F,
                .presence_penalty = 0.5F},
     .logprobs = true, .biases = true, .masks = true},
};

typedef struct {
    CheckSize size;
    int vocabulary;
    int sequences;
    Format format;
    int width;
    bool each_setting; /* a case for each setting; otherwise one, whose sequences take turns */
    const char *title;
} TokenCase;

static const TokenCase cases[] = {
    {CHECK_SMALL, ODD_VOCABULARY, 7, FORMAT_F32, WIDE_TABLE, false, "embed"},
    {CHECK_SMALL, ODD_VOCABULARY, 7, FORMAT_BF16, WIDE_TABLE, false, "embed"},
    {CHECK_SMALL, ODD_VOCABULARY, 7, FORMAT_F16, WIDE_TABLE, false, "embed"},
    {CHECK_SMALL, TINY_VOCABULARY, 133, FORMAT_BF16, NARROW_TABLE, false, "sample"},
    {CHECK_SMALL, ODD_VOCABULARY, 38, FORMAT_BF16, NARROW_TABLE, false, "sample"},
    {CHECK_MEDIUM, ODD_VOCABULARY, 70, FORMAT_BF16, NARROW_TABLE, true, "sample"},
    {CHECK_LARGE, REAL_VOCABULARY, 19, FORMAT_BF16, NARROW_TABLE, false, "sample"},
    {CHECK_HUGE, REAL_VOCABULARY, 4, FORMAT_BF16, NARROW_TABLE, true, "sample"},
};

/* Samples take these in turn. */
typedef enum {
    LOGITS_PEAKED,
    LOGITS_FLAT,
    LOGITS_TIED,     /* a few values, zeros of both signs among them */
    LOGITS_WITH_NAN, /* and with -INFINITY */
    LOGITS_NEGATIVE,
    LOGITS_EQUAL,
    LOGITS_WIDE,
    LOGITS_KIND_COUNT,
} LogitsKind;

static bool describe(Trial *trial, int index)
{
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        const TokenCase *recipe = &cases[i];
        int variants = recipe->each_setting ? COUNT_OF(settings) : 1;
        if (index < variants) {
            trial->recipe = recipe;
            trial->variant = index;
            trial->size = recipe->size;
            buffer_printf(&trial->name, "%s %s %d by %d, %s", recipe->title,
                          format_name(recipe->format), recipe->vocabulary, recipe->width,
                          recipe->each_setting ? settings[index].name : "mixed settings");
            return true;
        }
        index -= variants;
    }
    return false;
}

static void run(Device *device, const void *context)
{
    const Operands *operands = context;
    EmbedOp embed = {operands->matrices[0], operands->logs[0], .output = operands->outputs[0]};
    device->ops->embed(device, &embed);
    device->ops->sample(device, &(SampleOp){operands->inputs[0], operands->logs[0]});
}

/* One sequence while it is being made. */
typedef struct {
    Trial *trial;
    const TrialSequence *sequence;
    const Setting *setting;
    int vocabulary;
    int32_t favourites[FAVOURITES];
} Author;

/* One from each stretch of the vocabulary, so that they differ. The ends are often among them. */
static void choose_favourites(Author *author)
{
    Random *random = &author->trial->random;
    int stretch = author->vocabulary / FAVOURITES;
    for (int i = 0; i < FAVOURITES; i++) {
        author->favourites[i] = i * stretch + (int32_t)random_below(random, stretch);
    }
    if (random_below(random, 2) == 0) {
        author->favourites[0] = 0;
        author->favourites[FAVOURITES - 1] = author->vocabulary - 1;
    }
}

/* Any token, or one of the favourites. The sequence never holds the first few of them. */
static int32_t choose_token(const Author *author)
{
    Random *random = &author->trial->random;
    if (random_below(random, 2) == 0) {
        return (int32_t)random_below(random, author->vocabulary);
    }
    return author->favourites[FAVOURITES - 1 - random_below(random, FAVOURITES * 2 / 3)];
}

static float shape_logit(LogitsKind kind, float logit, Random *random)
{
    switch (kind) {
    case LOGITS_FLAT:
        return 0.05F * logit;
    case LOGITS_TIED:
        return roundf(fminf(logit, 2.0F));
    case LOGITS_WITH_NAN:
        if (random_below(random, 4) == 0) {
            return random_below(random, 2) == 0 ? NAN : -INFINITY;
        }
        return logit;
    case LOGITS_NEGATIVE:
        return logit - 20.0F;
    case LOGITS_EQUAL:
        return 1.5F;
    case LOGITS_WIDE:
        return 12.0F * logit;
    default:
        return logit;
    }
}

static void fill_logits(const Author *author, int sample)
{
    Trial *trial = author->trial;
    float *logits = trial->inputs[0].values + (size_t)sample * author->vocabulary;
    for (int token = 0; token < author->vocabulary; token++) {
        logits[token] = 1.5F * trial_normal(trial);
    }
    /* Together the favourites then hold most of the probability. */
    for (int i = 0; i < FAVOURITES; i++) {
        logits[author->favourites[i]] = logf((float)author->vocabulary) + trial_normal(trial);
    }
    for (int token = 0; token < author->vocabulary; token++) {
        logits[token] = shape_logit(sample % LOGITS_KIND_COUNT, logits[token], &trial->random);
    }
}

static void add_sample(const Author *author, int position, int32_t target)
{
    static const int top_counts[] = {STEP_MAX_TOP_LOGPROBS, 0, 5, 1, STEP_NO_LOGPROBS};
    Trial *trial = author->trial;
    int index = trial->sample_count++;
    StepSample sample = author->setting->sample;
    sample.seed = random_next(&trial->random);
    sample.target = target;
    sample.top_logprobs =
        author->setting->logprobs ? top_counts[index % COUNT_OF(top_counts)] : STEP_NO_LOGPROBS;
    sample.top_p = sample.top_p > 0.0F ? sample.top_p : 1.0F;
    sample.repetition_penalty = sample.repetition_penalty > 0.0F ? sample.repetition_penalty : 1.0F;
    sample.prompt_length = author->sequence->prompt_rows * 2 / 3;
    sample.first_bias = index * FAVOURITES;
    sample.bias_count = author->setting->biases ? FAVOURITES - index % 3 : 0;
    for (int i = 0; i < sample.bias_count; i++) {
        float bias = random_below(&trial->random, 3) == 0 ? -INFINITY : 2.0F * trial_normal(trial);
        trial->biases[sample.first_bias + i] = (StepBias){author->favourites[i], bias};
    }
    sample.mask = author->setting->masks && index % 4 != 3; /* see draw_mask() in rig.c */
    trial->samples[index] = sample;
    trial->rows[author->sequence->first_row + position].sample = index;
    fill_logits(author, index);
}

static void write_sequence(Author *author)
{
    int prompt_rows = author->sequence->prompt_rows;
    TrialRow *rows = &author->trial->rows[author->sequence->first_row];
    choose_favourites(author);
    for (int position = 0; position < prompt_rows + GENERATED_ROWS; position++) {
        rows[position].token = choose_token(author);
    }
    add_sample(author, prompt_rows - 1, STEP_NO_TARGET);
    rows[prompt_rows].token = STEP_TOKEN_IN_SLOT;
    add_sample(author, prompt_rows, STEP_NO_TARGET);
    if (author->setting->targets) {
        add_sample(author, prompt_rows + 1, choose_token(author));
        add_sample(author, prompt_rows + 2, choose_token(author));
    }
    rows[prompt_rows + 3].token = STEP_TOKEN_IN_SLOT;
}

static void build(Trial *trial)
{
    static const int prompt_lengths[] = {9, 1, 64, 30, 3, 150};
    const TokenCase *recipe = trial->recipe;
    TrialSequence *sequences = arena_new(&trial->arena, recipe->sequences, sizeof *sequences);
    for (int i = 0; i < recipe->sequences; i++) {
        sequences[i].prompt_rows = prompt_lengths[i % COUNT_OF(prompt_lengths)];
        sequences[i].generated_rows = GENERATED_ROWS;
    }
    trial_set_sequences(trial, sequences, recipe->sequences);

    size_t room = (size_t)recipe->sequences * MAX_SAMPLES;
    trial->samples = arena_new(&trial->arena, room, sizeof *trial->samples);
    trial->biases = arena_new(&trial->arena, room * FAVOURITES, sizeof *trial->biases);
    trial->inputs[0] = (TrialRows){.width = recipe->vocabulary, .float32 = true, .by_sample = true};
    trial->inputs[0].values = arena_new(&trial->arena, room * recipe->vocabulary, sizeof(float));
    for (int i = 0; i < recipe->sequences; i++) {
        size_t setting = recipe->each_setting ? (size_t)trial->variant : i % COUNT_OF(settings);
        write_sequence(
            &(Author){trial, &trial->sequences[i], &settings[setting], recipe->vocabulary, {0}});
    }

    MatrixShape table = {recipe->format, 1, recipe->width, 1, {recipe->vocabulary}, .gated = false};
    trial->matrices[0] = trial_matrix(trial, table, 1.0F, 0);
    trial->outputs[0] = (TrialRows){.width = recipe->width, .float32 = true};
    trial->state_sizes = trial_token_log_sizes;
    trial->run = run;
    trial->has_outcomes = true;
    /* A GPU keeps every table in BF16. */
    trial->tolerance =
        (Tolerance){.float32 = 2e-5, .rounded = recipe->format == FORMAT_BF16 ? 2e-5 : 4e-3};
}

const Suite sample_suite = {describe, build};
