/* What an answer with tool calls says, whichever way it is written. A client gets a call as a name
 * and JSON, and the template writes those out again in its own way, so the text that comes back is
 * seldom the text that was sampled. */
#pragma once

#include "base/digest.h"
#include "text/chat/parser.h"

/* Equal for answers that differ only in the white space round their reasoning and content, in where
 * the content stands among the calls, and in the spelling and order of the arguments' JSON. In
 * Harmony, a preamble counts as the end of the reasoning, where the template has it. `tags` are
 * those that the parts were read with. */
Digest meaning_of(const Parts *parts, const ThinkTags *tags);

/* The same for the answer at the start of a text, which ends with its first run of calls. Returns
 * the size of that answer, or 0 if the text has no call. */
size_t meaning_read(const ParserOptions *options, const char *text, size_t size, Digest *meaning);
