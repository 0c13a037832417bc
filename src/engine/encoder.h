/* The scheduler's books of the vision tower: whose images it works on, and how far it has got.
 *
 * Features lie in a ring by their position in the prompt. So the tower serves one sequence, its
 * owner, from the start of an image until every row whose feature is there has been planned.
 * A more urgent sequence takes it at any time, and the owner then encodes its image again. */
#pragma once

#include "engine/sequence.h"

typedef struct {
    ImageRules rules;
    int features;     /* in the ring */
    int piece_tokens; /* the most */

    const Sequence *owner; /* or NULL */
    int ready_end;         /* of the owner's last image that is encoded */
    int stage;             /* where its next image stands */
    int token;
} Encoder;

Encoder encoder_new(const ImageRules *rules, StepCounts limits);

/* The sequence's first image that has rows to come, and no features for them; or NULL. */
const SequenceImage *encoder_next_image(const Encoder *encoder, const Sequence *sequence);

/* How far its prompt rows can go before that image must be encoded. */
int encoder_row_limit(const Encoder *encoder, const Sequence *sequence);

/* Whether that image is decoded, and the tower has room for it. */
bool encoder_can_take(const Encoder *encoder, const Sequence *sequence);

/* Whether the tower is within one of its images. */
bool encoder_is_amid(const Encoder *encoder, const Sequence *sequence);

typedef struct {
    StepPiece piece;
    const uint8_t *pixels;
    int pixel_bytes;
    double work;     /* 1 is a token's pass through a stage without attention */
    bool is_limited; /* by the work that was allowed */
    bool is_last;
} PlannedPiece;

/* The next piece of an image that it can take, of about so much work at most. */
PlannedPiece encoder_advance(Encoder *encoder, const Sequence *sequence, double work);

/* For a sequence that stops running. */
void encoder_forget(Encoder *encoder, const Sequence *sequence);
