// A conversation is a list of turns, which are plain data.

// With no question and no images, the turn answers the results of the last turn's calls.
export function newTurn(question, images) {
  return {
    question,
    images, // data URLs
    reasoning: "",
    content: "",
    calls: [], // each is { id, name, arguments, result }
    finish: null, // a finish_reason, "stopped" or "failed"
    usage: null,
    firstSeconds: null, // from the request to the first chunk,
    lastSeconds: null, // and to the latest
  };
}

export function addChunk(turn, chunk, seconds) {
  turn.usage = chunk.usage ?? turn.usage;
  const [choice] = chunk.choices;
  if (!choice) {
    return;
  }
  turn.firstSeconds ??= seconds;
  turn.lastSeconds = seconds;
  turn.finish = choice.finish_reason ?? turn.finish;
  turn.reasoning += choice.delta.reasoning ?? "";
  turn.content += choice.delta.content ?? "";
  for (const { index, id, function: part } of choice.delta.tool_calls ?? []) {
    turn.calls[index] ??= { id, name: part.name, arguments: "", result: "" };
    turn.calls[index].arguments += part.arguments ?? "";
  }
}

export function isUnanswered(turn) {
  return !turn.reasoning && !turn.content && turn.calls.length === 0;
}

// A call that was cut short or malformed has arguments that do not parse.
export function isWhole(call) {
  try {
    JSON.parse(call.arguments);
    return true;
  } catch {
    return false;
  }
}

// The reasoning goes back too, so that the next turn resumes from the cache.
function answerMessages({ reasoning, content, calls }) {
  const whole = calls.filter(isWhole);
  const toolCalls = whole.map(({ id, name, arguments: text }) => (
    { id, type: "function", function: { name, arguments: text } }
  ));
  return [
    {
      role: "assistant",
      content,
      ...(reasoning && { reasoning }),
      ...(whole.length > 0 && { tool_calls: toolCalls }),
    },
    ...whole.map((call) => ({ role: "tool", tool_call_id: call.id, content: call.result })),
  ];
}

export function withoutImages(turn) {
  const note = "[The images here were too large to outlive a reload.]";
  return { ...turn, images: [], question: `${note}\n${turn.question}`.trimEnd() };
}

function questionContent({ question, images }) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return parts.length > 0 ? [...parts, { type: "text", text: question }] : question;
}

// The messages that ask for the last turn's answer.
export function messagesOf(system, turns) {
  const messages = system.trim() ? [{ role: "system", content: system }] : [];
  for (const turn of turns) {
    if (turn.question || turn.images.length > 0) {
      messages.push({ role: "user", content: questionContent(turn) });
    }
    if (turn !== turns.at(-1)) {
      messages.push(...answerMessages(turn));
    }
  }
  return messages;
}
