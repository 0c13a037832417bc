/* A prompt's turn may go to a piece of one of its images, in place of rows. */
#include "engine/scheduler_internal.h"

enum {
    PIECE_TOKENS = 2048, /* enough to fill a GPU, and a screenshot of 1920 by 1080 */
    IMAGES_CUT_AHEAD = 2,
};

StepCounts scheduler_limits_with_images(StepCounts limits, const ImageRules *rules)
{
    limits.image_tokens = MIN(rules->max_tokens, limits.positions);
    limits.piece_tokens = MIN(MIN(limits.image_tokens, limits.rows), PIECE_TOKENS);
    limits.pixel_bytes = limits.piece_tokens * rules->token_bytes;
    return limits;
}

static bool is_at_image(const Scheduler *scheduler, const Sequence *sequence)
{
    return encoder_next_image(&scheduler->encoder, sequence) &&
           encoder_row_limit(&scheduler->encoder, sequence) <= sequence->planned;
}

bool scheduler_awaits_image(const Scheduler *scheduler, const Sequence *sequence)
{
    return is_at_image(scheduler, sequence) && !encoder_can_take(&scheduler->encoder, sequence);
}

static bool is_tower_wanted(const Scheduler *scheduler)
{
    const Sequence *sequence = NULL;
    TAILQ_FOREACH (sequence, &scheduler->running, link) {
        if (is_at_image(scheduler, sequence)) {
            return true;
        }
    }
    return false;
}

/* An image that one step could reach is encoded first, so that the step need not stop short of it.
 * But that would keep the tower from a prompt that cannot go on without it. */
bool scheduler_encodes_next(const Scheduler *scheduler, const Sequence *sequence)
{
    const Encoder *encoder = &scheduler->encoder;
    if (!encoder_can_take(encoder, sequence)) {
        return false;
    }
    bool is_near =
        encoder_row_limit(encoder, sequence) < sequence->planned + scheduler->limits.rows;
    return encoder_is_amid(encoder, sequence) || is_at_image(scheduler, sequence) ||
           (is_near && !is_tower_wanted(scheduler));
}

void scheduler_add_piece(Scheduler *scheduler, Plan *plan, Sequence *sequence)
{
    double work = pacer_tower_work(&scheduler->pacer, plan->counts.generated_rows > 0);
    plan->tower = encoder_advance(&scheduler->encoder, sequence, work);
    plan->counts.pixel_bytes = plan->tower.pixel_bytes;
    plan->is_full = plan->tower.is_limited;
    sequence->turn = ++scheduler->turns;
    scheduler->statistics.encoded_images += plan->tower.is_last;
}

PromptImage *scheduler_image_to_cut(const Scheduler *scheduler)
{
    for (int ahead = 0; scheduler->limits.image_tokens > 0 && ahead < IMAGES_CUT_AHEAD; ahead++) {
        const Sequence *sequence = NULL;
        TAILQ_FOREACH (sequence, &scheduler->running, link) {
            const SequenceImages *images = &sequence->images;
            const SequenceImage *next = encoder_next_image(&scheduler->encoder, sequence);
            if (next && !sequence->has_ended && ahead < images->items + images->count - next &&
                !prompt_image_patches(next[ahead].image)) {
                return next[ahead].image;
            }
        }
    }
    return NULL;
}

static bool has_image(const Sequence *sequence, const PromptImage *image)
{
    for (int i = 0; i < sequence->images.count; i++) {
        if (sequence->images.items[i].image == image) {
            return true;
        }
    }
    return false;
}

void scheduler_fail_image(Scheduler *scheduler, const PromptImage *image, const Error *error)
{
    Sequence *next = NULL;
    for (Sequence *sequence = TAILQ_FIRST(&scheduler->running); sequence; sequence = next) {
        next = TAILQ_NEXT(sequence, link);
        if (!sequence->has_ended && has_image(sequence, image)) {
            scheduler_end(scheduler, sequence, FINISH_ERROR, error);
        }
    }
}
