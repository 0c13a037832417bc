// The chat: sending, stopping, errors and the API key.

import { checkKey, KeyRefused, setKey, streamChat } from "./api.js";
import { attachments, setAttachments, startAttachments } from "./attachments.js";
import { addChunk, isUnanswered, messagesOf, newTurn, withoutImages } from "./conversation.js";
import { byId, submitOnEnter } from "./dom.js";
import { readSettings } from "./settings.js";
import { recall, remember, tryToRemember } from "./storage.js";
import { TurnView } from "./turn_view.js";

const FOLLOW_PIXELS = 40; // a reader who has scrolled up further than this is left there

const transcript = byId("turns");
const draft = byId("draft");

let views = [];
let stream = null; // the AbortController of the answer under way
let frame = 0;

function addTurn(turn) {
  views.push(new TurnView(turn, () => ask("", [])));
  transcript.append(views.at(-1).node);
}

// Only the last two turns can change.
function redraw(changed = views.slice(-2)) {
  const below = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight;
  for (const view of changed) {
    const isLast = view === views.at(-1);
    view.update({ isLast, isStreaming: isLast && stream !== null });
  }
  byId("send").hidden = stream !== null;
  byId("stop").hidden = stream === null;
  if (below < FOLLOW_PIXELS) {
    transcript.scrollTop = transcript.scrollHeight;
  }
}

function redrawSoon() {
  cancelAnimationFrame(frame);
  frame = requestAnimationFrame(() => redraw());
}

function askForKey() {
  byId("key-form").hidden = false;
  byId("key").select();
  byId("key").focus();
}

// Null clears it.
function showError(error) {
  byId("error").textContent = error?.message ?? "";
  byId("error").hidden = !error;
  if (error instanceof KeyRefused) {
    askForKey();
  }
}

async function receive(turn, { system, ...fields }, signal) {
  const messages = messagesOf(system, views.map((view) => view.turn));
  const start = performance.now();
  try {
    for await (const chunk of streamChat({ ...fields, messages }, signal)) {
      addChunk(turn, chunk, (performance.now() - start) / 1000);
      redrawSoon();
    }
    return true;
  } catch (error) {
    turn.finish = signal.aborted ? "stopped" : "failed";
    showError(signal.aborted ? null : error);
    return false;
  }
}

function joinDrafts(...texts) {
  return texts.filter(Boolean).join("\n");
}

async function answer(turn, fields) {
  stream = new AbortController();
  addTurn(turn);
  redraw();
  transcript.scrollTop = transcript.scrollHeight;
  const isComplete = await receive(turn, fields, stream.signal);
  stream = null;
  // A question that got nothing goes back to be edited, unless a new chat has been started.
  if (!isComplete && isUnanswered(turn) && views.at(-1)?.turn === turn) {
    views.pop().node.remove();
    draft.value = joinDrafts(turn.question, draft.value);
    setAttachments([...turn.images, ...attachments()]);
  }
  redraw();
  if (document.activeElement === draft && !draft.value) {
    views.at(-1)?.awaitedField?.focus();
  }
}

// With no question and no images, it sends the results of the last turn's calls.
function ask(question, images) {
  let fields;
  try {
    fields = readSettings();
  } catch (error) {
    showError(error);
    return;
  }
  showError(null);
  if (question || images.length > 0) {
    draft.value = "";
    setAttachments([]);
  }
  draft.focus();
  answer(newTurn(question, images), fields);
}

function stopAnswer() {
  if (stream) {
    stream.abort();
    draft.focus();
  }
}

function clearChat() {
  stopAnswer();
  views = [];
  transcript.replaceChildren();
  showError(null);
  draft.focus();
}

async function submitKey(event) {
  event.preventDefault();
  setKey(byId("key").value.trim());
  try {
    await checkKey();
    showError(null);
    byId("key-form").hidden = true;
    draft.focus();
  } catch (error) {
    showError(error);
  }
}

// A browser keeps a few megabytes. The oldest images go first, and the text stays.
function saveTurns(turns) {
  while (!tryToRemember("conversation", turns)) {
    const oldest = turns.findIndex((turn) => turn.images.length > 0);
    if (oldest < 0) {
      return;
    }
    turns[oldest] = withoutImages(turns[oldest]);
  }
}

function saveChat() {
  const turns = views.map((view) => ({ ...view.turn, finish: view.turn.finish ?? "stopped" }));
  const waiting = stream && turns.length > 0 && isUnanswered(turns.at(-1)) ? turns.pop() : null;
  tryToRemember("attachments", []); // which leaves their room to the conversation
  remember("draft", joinDrafts(waiting?.question, draft.value));
  saveTurns(turns);
  tryToRemember("attachments", [...waiting?.images ?? [], ...attachments()]);
}

export function startChat() {
  draft.value = recall("draft", "");
  setAttachments(recall("attachments", []));
  recall("conversation", []).forEach((turn) => addTurn({ images: [], ...turn }));
  redraw(views);
  transcript.scrollTop = transcript.scrollHeight;
  addEventListener("pagehide", saveChat);

  startAttachments(showError);
  submitOnEnter(draft);
  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    if (!stream && (draft.value.trim() || attachments().length > 0)) {
      ask(draft.value, attachments());
    }
  });
  byId("stop").addEventListener("click", stopAnswer);
  addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing) {
      stopAnswer();
    }
  });
  byId("new").addEventListener("click", clearChat);
  byId("key-form").addEventListener("submit", submitKey);
  draft.focus(); // autofocus would wait for the first paint, and so race the request for the key
  checkKey().catch((error) => error instanceof KeyRefused ? askForKey() : showError(error));
}
