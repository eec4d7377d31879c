// What a reading of /status means for the user.

import { count } from "./format.js";

const USABLE = ["ready", "sleeping", "waking"];

const served = ({ model, adapters }) => [model, ...adapters.map(({ name }) => name)];

export function chatModels({ workers, allowed_models: allowed }) {
  const names = new Set(workers.filter((worker) => worker.task === "generate").flatMap(served));
  return [...names].filter((name) => !allowed || allowed.includes(name));
}

/** The header's state and text. */
export function summary({ workers, status }) {
  const [all, ready] = [workers.length, workers.filter((worker) => USABLE.includes(worker.state)).length];
  const asleep = workers.filter((worker) => worker.state === "sleeping").length;
  const note = asleep ? ` (${asleep} asleep)` : "";
  if (all && ready === all) return ["ready", `${count(all, "worker")} ready${note}`];
  return [ready || status === "Loading" ? "loading" : "down", all ? `${ready} of ${all} ready${note}` : "Starting"];
}

/** Why this model can't answer at once, or "" if it can. `asked` is whether a request is waiting for it. */
export function delay({ workers, server_config: config }, model, asked) {
  if (!model) {
    const loading = !workers.length || workers.some((worker) => !worker.task);
    return loading ? "Waiting for a model to load." : "No model here generates text, so there is none to chat with.";
  }
  const own = workers.filter((worker) => served(worker).includes(model));
  const states = own.map((worker) => worker.state);
  if (own.length && own.every((worker) => worker.making_way)) return `${model} is making way for another model. New messages wait for its next turn.`;
  if (states.includes("ready") || (asked && states.includes("draining"))) return "";
  if (states.includes("waking")) return `${model} is waking up.`;
  if (states.includes("sleeping")) return `${model} is asleep. ${asked ? "It wakes when there is room for it." : "A message wakes it."}`;
  const cause = states.includes("loading") ? `The worker for ${model} is starting.` : `No worker for ${model} is running.`;
  return `${cause} ${asked ? "This answer" : "A message"} waits up to ${count(config.failover_timeout, "second")} for one.`;
}
