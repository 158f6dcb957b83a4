// Turns the server's running totals into rates and latencies.
import { adminPath, call } from "./server.js";

const COUNTERS = ["successes", "failures", "seconds", "queue_seconds", "generated_tokens"];

const sum = (list, of) => list.reduce((total, each) => total + (of(each) ?? 0), 0);

export class TrafficMeter {
  #path;
  #time = null;
  #totals = new Map();
  // The upper bounds of the latency histogram's buckets, but for the last, in seconds.
  bounds = [];

  // Of one model, or of all.
  constructor(name = "") {
    this.#path = name ? `${adminPath(name)}/traffic` : "onnxd/v1/traffic";
  }

  // For each model that has had a request: its `total`, and the `change` in the `elapsed` seconds
  // since the last reading. Versions are subtracted one by one, since they come and go.
  async read() {
    const { versions, latency_bounds } = await call(this.#path);
    const [now, isFirst] = [performance.now() / 1000, this.#time === null];
    const keyOf = (entry) => `${entry.version} ${entry.name}`;
    const changeOf = (entry, of) => {
      const before = isFirst ? entry : this.#totals.get(keyOf(entry));
      return Math.max(of(entry) - (before ? of(before) : 0), 0);
    };
    const models = new Map();
    for (const [name, entries] of Map.groupBy(versions, (entry) => entry.name)) {
      const counts = (read) => ({
        ...Object.fromEntries(
          COUNTERS.map((key) => [key, sum(entries, (e) => read(e, (from) => from[key] ?? 0))]),
        ),
        buckets: (entries[0].latency_counts ?? []).map((_, i) =>
          sum(entries, (e) => read(e, (from) => from.latency_counts[i])),
        ),
      });
      models.set(name, {
        total: counts((entry, of) => of(entry)),
        change: counts(changeOf),
        waiting: sum(entries, (e) => e.waiting),
      });
    }
    const elapsed = isFirst ? Infinity : now - this.#time;
    [this.#time, this.#totals, this.bounds] = [
      now,
      new Map(versions.map((e) => [keyOf(e), e])),
      latency_bounds,
    ];
    return { models, elapsed };
  }
}

// The sum of several readings' counts.
export const added = (list) => ({
  ...Object.fromEntries(COUNTERS.map((key) => [key, sum(list, (each) => each[key])])),
  buckets: (list.at(-1)?.buckets ?? []).map((_, i) => sum(list, (each) => each.buckets[i])),
});

// NaN if there was no success.
export const meanSeconds = (counts) => counts.seconds / counts.successes;
