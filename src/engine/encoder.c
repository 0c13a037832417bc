#include "engine/encoder.h"

/* The work of a token in a stage with attention and an MLP: this, and 1 for so many patches. */
#define MLP_WORK 3.0
#define PATCHES_A_WORK 1024.0

enum {
    LEAST_TOKENS = 16, /* in a piece, whatever that takes */
};

Encoder encoder_new(const ImageRules *rules, StepCounts limits)
{
    return (Encoder){
        .rules = *rules,
        .features = step_most_features(limits),
        .piece_tokens = limits.piece_tokens,
    };
}

const SequenceImage *encoder_next_image(const Encoder *encoder, const Sequence *sequence)
{
    int ready_end = encoder->owner == sequence ? encoder->ready_end : 0;
    return sequence_images_from(&sequence->images, MAX(sequence->planned, ready_end));
}

int encoder_row_limit(const Encoder *encoder, const Sequence *sequence)
{
    const SequenceImage *image = encoder_next_image(encoder, sequence);
    return image ? image->position / PAGE_TOKENS * PAGE_TOKENS : sequence->prompt_length;
}

bool encoder_is_amid(const Encoder *encoder, const Sequence *sequence)
{
    return encoder->owner == sequence && (encoder->stage > 0 || encoder->token > 0);
}

bool encoder_can_take(const Encoder *encoder, const Sequence *sequence)
{
    const Sequence *owner = encoder->owner;
    const SequenceImage *image = encoder_next_image(encoder, sequence);
    bool is_free = !owner || owner == sequence || sequence->priority < owner->priority ||
                   (owner->planned >= encoder->ready_end && !encoder_is_amid(encoder, owner));
    return image && is_free && prompt_image_patches(image->image) &&
           image->end - sequence->planned <= encoder->features;
}

static double token_work(const ImagePlan *plan, int stage)
{
    return stage % 2 == 0 ? 1 : MLP_WORK + plan->rows * plan->columns / PATCHES_A_WORK;
}

/* As many whole stages as the work allows, or else some tokens of one. The last stage writes
 * features, and stops at the ring's end. */
static void size_piece(const Encoder *encoder, const ImagePlan *plan, double work,
                       PlannedPiece *planned)
{
    StepPiece *piece = &planned->piece;
    int last = encoder->rules.stages - 1;
    int before_wrap = encoder->features - piece->first_feature;
    int most = MIN(plan->tokens - piece->first_token, encoder->piece_tokens);
    most = piece->first_stage == last ? MIN(most, before_wrap) : most;
    double each = token_work(plan, piece->first_stage);
    piece->tokens = (int)MIN(MAX(work / each, LEAST_TOKENS), most);
    piece->stages = 1;
    planned->work = piece->tokens * each;
    planned->is_limited = piece->tokens < most;

    int end = plan->tokens <= before_wrap ? last + 1 : last;
    for (int stage = piece->first_stage + 1; piece->tokens == plan->tokens && stage < end;
         stage++) {
        double more = plan->tokens * token_work(plan, stage);
        if (planned->work + more > work) {
            planned->is_limited = true;
            return;
        }
        planned->work += more;
        piece->stages++;
    }
}

PlannedPiece encoder_advance(Encoder *encoder, const Sequence *sequence, double work)
{
    assert(encoder_can_take(encoder, sequence));
    if (encoder->owner != sequence) {
        encoder_forget(encoder, encoder->owner);
        encoder->owner = sequence;
        encoder->ready_end = 0;
    }
    const SequenceImage *image = encoder_next_image(encoder, sequence);
    const ImagePlan *plan = prompt_image_plan(image->image);
    PlannedPiece planned = {
        .piece.rows = plan->rows,
        .piece.columns = plan->columns,
        .piece.first_stage = encoder->stage,
        .piece.first_token = encoder->token,
        .piece.first_feature = (image->position + encoder->token) % encoder->features,
    };
    size_piece(encoder, plan, work, &planned);
    StepPiece *piece = &planned.piece;
    piece->patches = piece->tokens * encoder->rules.merge_size * encoder->rules.merge_size;
    if (encoder->stage == 0) {
        size_t skipped = (size_t)encoder->token * encoder->rules.token_bytes;
        planned.pixels = prompt_image_patches(image->image) + skipped;
        planned.pixel_bytes = piece->tokens * encoder->rules.token_bytes;
    }

    encoder->token = (encoder->token + piece->tokens) % plan->tokens;
    encoder->stage += encoder->token == 0 ? piece->stages : 0;
    planned.is_last = encoder->stage == encoder->rules.stages;
    if (planned.is_last) {
        encoder->stage = 0;
        encoder->ready_end = image->end;
    }
    return planned;
}

void encoder_forget(Encoder *encoder, const Sequence *sequence)
{
    if (encoder->owner == sequence) {
        encoder->owner = NULL;
        encoder->stage = 0;
        encoder->token = 0;
    }
}
