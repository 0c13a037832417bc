// One turn on the page: the question, and the answer's reasoning, text, calls and usage.

import { isWhole } from "./conversation.js";
import { html, setText, submitOnEnter } from "./dom.js";
import { formatNumber, formatSeconds } from "./format.js";
import { MarkdownView } from "./markdown.js";

// An answer that comes in one burst, as through a proxy that buffers, tells nothing of the speed.
const LEAST_TIMED_SECONDS = 0.05;
const ENDINGS = { length: "Cut at the token limit", stopped: "Stopped", failed: "Incomplete" };

function describeUsage({ usage, firstSeconds, lastSeconds, finish }) {
  const parts = [ENDINGS[finish]];
  if (usage) {
    const cached = usage.prompt_tokens_details?.cached_tokens ?? 0;
    const seconds = lastSeconds - firstSeconds;
    const rate = (usage.completion_tokens - 1) / seconds;
    parts.push(
      `${formatNumber(usage.prompt_tokens)} prompt tokens (${formatNumber(cached)} cached)`,
      `${formatNumber(usage.completion_tokens)} generated`,
      seconds >= LEAST_TIMED_SECONDS && `${formatNumber(rate)} tok/s`,
      `first token in ${formatSeconds(firstSeconds)}`,
    );
  }
  return parts.filter(Boolean).join(" · ");
}

class CallView {
  #call;
  #arguments = html("pre");
  #result = html("textarea", { class: "code", rows: 1, spellcheck: false });
  #label = html("label", {}, "Result", this.#result);
  #unfinished = html("p", { class: "note" }, "This call is unfinished, and is not sent back.");

  constructor(call) {
    this.#call = call;
    this.#result.value = call.result;
    this.#result.addEventListener("input", () => call.result = this.#result.value);
    submitOnEnter(this.#result);
    const legend = html("legend", {}, "Tool call ", html("code", {}, call.name));
    const parts = [legend, this.#arguments, this.#label, this.#unfinished];
    this.node = html("fieldset", { class: "call" }, ...parts);
  }

  update({ isStreaming, isLast }) {
    setText(this.#arguments, this.#call.arguments);
    this.#label.hidden = isStreaming || !isWhole(this.#call);
    this.#unfinished.hidden = isStreaming || isWhole(this.#call);
    this.#result.readOnly = !isLast;
  }
}

export class TurnView {
  #reasoning = new MarkdownView();
  #summary = html("summary", {}, "Reasoning");
  #details = html("details", { class: "reasoning" }, this.#summary, this.#reasoning.node);
  #userFolds = false;
  #content = new MarkdownView();
  #calls = [];
  #sendResults = html("button", { class: "primary" }, "Send results");
  #form = html("form", { class: "calls" }, this.#sendResults);
  #usage = html("p", { class: "usage note" });

  constructor(turn, sendResults) {
    this.turn = turn;
    this.#summary.addEventListener("click", () => this.#userFolds = true);
    this.#form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (!this.#sendResults.hidden) {
        sendResults();
      }
    });
    this.#content.node.classList.add("content");
    const question = turn.question ? [html("p", { class: "question" }, turn.question)] : [];
    if (turn.images.length > 0) {
      const images = turn.images.map((src) => html("img", { src, alt: "Attached image" }));
      question.unshift(html("div", { class: "images" }, ...images));
    }
    const answer = [this.#details, this.#content.node, this.#form, this.#usage];
    this.node = html("article", {}, ...question, ...answer);
  }

  #updateCalls(state) {
    const { calls } = this.turn;
    for (const call of calls.slice(this.#calls.length)) {
      this.#calls.push(new CallView(call));
      this.#sendResults.before(this.#calls.at(-1).node);
    }
    this.#calls.forEach((view) => view.update(state));
    this.#form.hidden = calls.length === 0;
    this.#sendResults.hidden = state.isStreaming || !state.isLast || !calls.some(isWhole);
  }

  update(state) {
    const { reasoning, content, calls } = this.turn;
    this.node.setAttribute("aria-busy", state.isStreaming);
    this.#reasoning.show(reasoning);
    this.#details.hidden = !reasoning.trim();
    // The reasoning is open until the answer begins, unless the user has chosen.
    if (!this.#userFolds) {
      this.#details.open = !content.trim() && calls.length === 0;
    }
    this.#content.show(content);
    this.#updateCalls(state);
    setText(this.#usage, describeUsage(this.turn) || "Waiting for the first token");
  }

  // The field for the first result, if the turn waits for one.
  get awaitedField() {
    return this.#sendResults.hidden ? null : this.#form.querySelector(":not([hidden]) > textarea");
  }
}
