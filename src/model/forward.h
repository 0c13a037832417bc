/* The forward pass, and the pieces of it that a drafter runs too. */
#pragma once

#include "model/family.h"

/* Logs the rows' tokens, and starts the residual with their embeddings. */
void forward_embed(const Blueprint *blueprint, const Pass *pass);

static inline Branch residual_open(const Residual *residual, const Pass *pass)
{
    return residual->methods->open(residual, pass);
}

/* A layer's two halves, each on a branch that is open. Among ranks, the output is whole after it.
 */
void forward_mix(const Layer *layer, const Pass *pass, Branch branch);
void forward_feed(const Layer *layer, const Pass *pass, Branch branch);

/* Both, for a layer with no injector. */
void forward_layer(const Layer *layer, const Pass *pass);

/* Has a layer's attention keep what later rows will read of these, and do nothing else. */
void forward_context(const Layer *layer, const Pass *pass, Input input);

/* Writes the samples' logits, and returns what the output head has read. */
Input forward_head(const Blueprint *blueprint, const Pass *pass);

void forward_sample(const Pass *pass);

/* A whole step. `tower` and `drafter` may be NULL. */
void forward_step(const Blueprint *blueprint, const Tower *tower, const Drafter *drafter,
                  const Pass *pass);
