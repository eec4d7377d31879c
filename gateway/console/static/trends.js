// Rates and means, from the differences between one reading of /status and the next.

import { WINDOW } from "./plot.js";

const MAX_GAP = 15; // seconds; a hidden tab takes no readings

export const samples = [];
let previous = null;

export function record(status) {
  const seconds = previous ? status.time - previous.time : 0;
  if (seconds > 0 && seconds < MAX_GAP) samples.push(compare(previous, status, seconds));
  previous = status;
  while (samples.length && samples[0].time < status.time - WINDOW) samples.shift();
}

function compare(before, after, seconds) {
  const tokens = (worker) => {
    const old = before.workers.find((each) => each.id === worker.id);
    // A worker that was down reported zero, though it may have been only cut off.
    return old && old.state !== "down" ? Math.max(0, worker.generation_tokens - old.generation_tokens) : 0;
  };
  const mean = (name) => {
    const count = after.latency[name].count - before.latency[name].count;
    const sum = after.latency[name].seconds - before.latency[name].seconds;
    return count > 0 && sum >= 0 ? sum / count : null;
  };
  return {
    time: after.time,
    rates: new Map(after.workers.map((worker) => [worker.id, tokens(worker) / seconds])),
    firstToken: mean("first_token"),
    betweenTokens: mean("between_tokens"),
  };
}
