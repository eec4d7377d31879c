// The fleet view: plots, workers and failovers.

import { $, h, patch, setText } from "./dom.js";
import { count, duration, rate } from "./format.js";
import { plot, WINDOW } from "./plot.js";
import { record, samples } from "./trends.js";
import { workerCard } from "./worker.js";

const COLORS = 8; // --series-0 and on, in base.css
const color = (index) => `var(--series-${index % COLORS})`;

let lastStatus = null;

/** With no reading, a card says only which worker it was. */
export function showStaleFleet(problem) {
  showProblem(problem);
  const unknown = ({ id, model }, index) => workerCard({ id, model, state: "unknown" }, color(index));
  patch($("#workers"), lastStatus?.workers.map(unknown) ?? []);
  for (const figure of document.querySelectorAll(".plot strong")) setText(figure, "–");
}

/** Nothing that a key could see stays once it is gone. */
export function clearFleet(problem) {
  showProblem(problem);
  lastStatus = null;
  for (const part of ["#plots", "#workers", "#failovers"]) patch($(part), []);
}

function showProblem(problem) {
  setText($("#fleet-problem"), problem);
  if (problem) $("#database-out").hidden = true; // with no reading, that is unknown too
  $("#fleet-view").classList.toggle("stale", Boolean(problem));
}

export function showFleet(status) {
  showProblem("");
  $("#database-out").hidden = !status.database_out;
  lastStatus = status;
  record(status);
  const events = grouped(status.failovers);
  const rates = samples.at(-1)?.rates ?? new Map();
  const cards = status.workers.map((worker, index) => workerCard(worker, color(index), rates.get(worker.id) ?? 0));
  patch($("#plots"), plots(status, events, rates));
  patch($("#workers"), cards.length ? cards : [h("p", { class: "empty" }, "No worker has started yet.")]);
  const none = h("li", { class: "empty" }, "None so far. When a worker is lost, its answers go on at another.");
  patch($("#failovers"), events.length ? events.map(failover) : [none]); // oldest first; the style reverses them
}

function plots({ time: now, workers }, events, rates) {
  const marks = events.map(([first]) => first.time).filter((time) => time > now - WINDOW);
  const latency = (title, name) => {
    const points = samples.map((sample) => [sample.time, sample[name]]).filter(([, each]) => each !== null);
    const value = points.at(-1)?.[1] ?? null;
    return plot({ title, value, format: duration, series: [{ color: "var(--muted)", points }], marks, now });
  };
  const series = workers.map((worker, index) => ({
    color: color(index),
    points: samples.filter(({ rates }) => rates.has(worker.id)).map(({ time, rates }) => [time, rates.get(worker.id)]),
  }));
  const value = [...rates.values()].reduce((sum, each) => sum + each, 0);
  const format = (each) => `${rate(each)} tokens/s`;
  return [
    plot({ title: "Throughput, by worker", value, format, series, marks, now, filled: true }),
    latency("First token", "firstToken"),
    latency("Between tokens", "betweenTokens"),
  ];
}

/** A lost worker hands over all its answers at once, which is one event. */
function grouped(failovers) {
  const events = [];
  for (const each of failovers) {
    const event = events.findLast(([first]) => first.worker === each.worker && each.time - first.time < 2);
    if (event) event.push(each);
    else events.push([each]);
  }
  return events;
}

function failover(answers) {
  const [{ time, worker, reason }] = answers;
  const tokens = answers.reduce((sum, each) => sum + each.tokens, 0);
  const summary = [`${count(answers.length, "answer")} left `, h("b", {}, worker), `, keeping ${count(tokens, "token")}`];
  const clock = h("time", {}, new Date(time * 1000).toLocaleTimeString([], { hourCycle: "h23" }));
  return h("li", { class: "card" }, h("span", {}, summary), clock, h("small", {}, reason));
}
