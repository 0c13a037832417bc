// Reading /metrics, and turning its counters into rates and latencies.

const SAMPLE = /^([\w:]+)(?:\{(.*)\})? (\S+)$/s;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/g;

function parseLabels(text) {
  const unescape = (value) => value.replace(/\\(.)/g, (_, next) => next === "n" ? "\n" : next);
  return Object.fromEntries(
    [...text.matchAll(LABEL)].map(([, name, value]) => [name, unescape(value)]),
  );
}

// The metrics at one time, which is in seconds.
export class Scrape {
  #samples = [];

  constructor(text, time) {
    this.time = time;
    for (const line of text.split("\n")) {
      const [, name, labels = "", value] = SAMPLE.exec(line) ?? [];
      if (name) {
        this.#samples.push({ name, labels: parseLabels(labels), value: Number(value) });
      }
    }
  }

  select(name, labels = {}) {
    const matches = (sample) => Object.keys(labels).every((k) => sample.labels[k] === labels[k]);
    return this.#samples.filter((sample) => sample.name === name && matches(sample));
  }

  // The sum over the engines, or NaN if there is no such sample.
  value(name, labels) {
    const samples = this.select(name, labels);
    return samples.length > 0 ? samples.reduce((sum, { value }) => sum + value, 0) : NaN;
  }

  // False if the server has started again in between. Its start is given in whole seconds.
  continues(earlier) {
    const start = "process_start_time_seconds";
    const steps = "vllm:iteration_tokens_total_count";
    return this.value(start) === earlier.value(start) && this.value(steps) >= earlier.value(steps);
  }
}

// What happened between two scrapes of one run of the server. NaN stands for nothing to show.
export class Interval {
  constructor(first, last) {
    this.first = first;
    this.last = last;
  }

  #increase(name, labels) {
    return this.last.value(name, labels) - this.first.value(name, labels);
  }

  rate(name, labels) {
    return this.#increase(name, labels) / (this.last.time - this.first.time);
  }

  mean(histogram) {
    return this.#increase(`${histogram}_sum`) / this.#increase(`${histogram}_count`);
  }

  // Interpolated within its bucket, but never above the sum, which helps where values are few.
  quantile(histogram, share) {
    const rank = share * this.#increase(`${histogram}_count`);
    let below = { bound: 0, count: 0 };
    const buckets = this.last.select(`${histogram}_bucket`);
    for (const le of new Set(buckets.map(({ labels }) => labels.le))) {
      const bound = le === "+Inf" ? below.bound : Number(le);
      const count = this.#increase(`${histogram}_bucket`, { le });
      if (count >= rank) {
        const part = (rank - below.count) / (count - below.count);
        const estimate = below.bound + part * (bound - below.bound);
        return Math.min(estimate, this.#increase(`${histogram}_sum`));
      }
      below = { bound, count };
    }
    return NaN;
  }
}
