/* Takes a request's body through all of the server that has no socket or thread, with made-up
 * events in place of the engine. For the property test and the fuzzer. */
#pragma once

#include "server/routes.h"

typedef struct {
    RequestRules rules;
    Service service;
} RequestRig;

/* A tokenizer of the 256 bytes and one end token, and a small chat template. Answers are in
 * Harmony, or else have <think> and Hermes's calls. */
void request_rig_open(RequestRig *rig, bool in_harmony);
void request_rig_close(RequestRig *rig);

/* Returns whether the route accepted the body. Aborts unless an error is a client's error, all that
 * is written is JSON in UTF-8, and a stream's spans add up to the whole answer. */
bool request_rig_run(const RequestRig *rig, const char *path, const char *body, size_t size);
