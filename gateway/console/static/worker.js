// One worker's card.

import { h } from "./dom.js";
import { count, duration, percent, rate, size } from "./format.js";

export function workerCard(worker, color, tokensPerSecond) {
  const live = worker.state === "ready" || worker.state === "draining";
  const asleep = worker.state === "sleeping" || worker.state === "waking";
  const restarts = worker.restarts > 0 && count(worker.restarts, "restart");
  const about = [worker.model, worker.quantization ?? worker.dtype, restarts];
  const adapters = worker.adapters ?? [];
  const warnings = [worker, ...adapters].flatMap((each) => each.warnings ?? []);
  const figures = [
    figure(worker.running, "running"),
    figure(worker.waiting, "queued"),
    worker.task === "generate" && figure(rate(tokensPerSecond), "tokens/s"),
  ];
  return h(
    "article",
    { class: "card worker", "data-state": worker.state, "--color": color },
    h("header", {}, h("h3", {}, worker.id), h("span", { class: "state", "data-state": worker.state }, worker.state)),
    h("p", { class: "about" }, about.filter(Boolean).join(" · ")),
    adapters.length > 0 && h("p", { class: "about" }, `Adapters: ${adapters.map(({ name }) => name).join(", ")}`),
    worker.reason && h("p", { class: "reason" }, worker.reason),
    live && h("div", { class: "load" }, figures),
    asleep && worker.waiting > 0 && h("div", { class: "load" }, figure(worker.waiting, "queued")),
    devices(worker, live, asleep),
    live && worker.kv_tokens > 0 && cache(worker),
    live && worker.idle_timeout > 0 && h("p", { class: "about" }, `Sleeps after ${duration(worker.idle_timeout)} idle`),
    warnings.map((warning) => h("p", { class: "warning" }, warning)),
  );
}

const figure = (value, label) => h("span", {}, h("strong", {}, String(value)), ` ${label}`);

function meter(label, value, share, note) {
  const bar = share !== null && h("div", { class: "bar", "--share": Math.min(share, 1) });
  const head = h("div", {}, h("b", {}, label), h("span", {}, value));
  return h("div", { class: "meter" }, head, bar, note && h("small", {}, note));
}

const cache = ({ kv_usage: share, kv_tokens: tokens }) =>
  meter("KV cache", `${percent(share)} of ${count(tokens, "token")}`, share);

/** Each device: how full and how busy it is, and which layers it holds. */
function devices(worker, live, asleep) {
  const [shares, uses] = [worker.placement ?? [], live ? worker.device_use : []];
  const known = [...shares, ...uses].map((each) => each.device);
  const names = known.length ? known : (worker.devices?.split("+") ?? Object.values(worker.device_map ?? {}));
  return [...new Set(names)].map((name) => {
    const share = shares.find((each) => each.device === name);
    const { used_bytes: used, total_bytes: total, utilization } = uses.find((each) => each.device === name) ?? {};
    const memory = used && (total ? `${size(used)} of ${size(total)}` : size(used));
    const value = [utilization != null && `${percent(utilization)} busy`, memory].filter(Boolean).join(" · ");
    const modules = share?.modules === "all" ? "All layers" : share?.modules;
    const layers = share && `${modules} · ${size(share.weight_bytes)} of weights${asleep ? " when awake" : ""}`;
    return meter(name, value, used && total ? used / total : null, layers);
  });
}
