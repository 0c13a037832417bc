/* One request whose text a thread pulls, piece by piece: the engine's events turned inside out, for
 * callers that have no event loop. The engine never waits for the reader. */
#pragma once

#include "engine/runtime.h"
#include "text/chat/reply.h"

typedef struct Answer Answer;

/* Gives a request the prompt's tokens, borrowed, and its boundaries. */
void request_set_prompt(Request *request, const Prompt *prompt);

/* `prompt` is the request's. The runtime must have a tokenizer, and must outlive the answer. Of a
 * chat's answer in Harmony, the text is the content alone: its other messages could not be told
 * from that, nor be sent back with it. */
Answer *answer_start(const Runtime *runtime, const Request *request, const Prompt *prompt,
                     const ReplyOptions *options, Error *error);

/* Waits for one more token, or for the end, and appends the text that follows from it, which may be
 * nothing. Returns FINISH_NONE while more may come. After any other result, do not read again. */
FinishReason answer_read(Answer *answer, Buffer *text);

/* Whether answer_read() would return at once, after waiting up to `seconds` for that. */
bool answer_ready(Answer *answer, double seconds);

/* What went wrong, after FINISH_ERROR. */
const Error *answer_error(const Answer *answer);

/* For any thread. The reader still gets the tokens that were made. */
void answer_cancel(Answer *answer);

/* Cancels, and waits until the engine has let go. Takes NULL. */
void answer_close(Answer *answer);
