// A small plot of the last minute.

import { h, svg } from "./dom.js";

export const WINDOW = 60; // seconds
const GAP = 8; // seconds between two points that no line joins
const [WIDTH, HEIGHT] = [600, 100]; // stretched to fit

/**
 * Each of `series` is {color, points}, and a point is [time, value].
 * `marks` are the times of failovers.
 */
export function plot({ title, value, format, series, marks, now, filled }) {
  const top = roundUp(Math.max(0, ...series.flatMap(({ points }) => points.map(([, each]) => each))));
  const x = (time) => (WIDTH * (1 - (now - time) / WINDOW)).toFixed(1);
  const y = (each) => (HEIGHT * (1 - each / (top || 1))).toFixed(1);
  const shapes = series.flatMap(({ color, points }) =>
    runs(points).map((run) => {
      const line = `M${run.map(([time, each]) => `${x(time)} ${y(each)}`).join("L")}`;
      const area = filled && svg("path", { class: "area", d: `${line}V${HEIGHT}H${x(run[0][0])}z` });
      return svg("g", { "--color": color }, area, svg("path", { class: run[1] ? "line" : "dot", d: `${line}h0` }));
    }),
  );
  const grid = svg("path", { class: "grid", d: [0, HEIGHT / 2, HEIGHT].map((at) => `M0 ${at}H${WIDTH}`).join("") });
  const failovers = marks.map((time) => svg("path", { class: "mark", d: `M${x(time)} 0V${HEIGHT}` }));
  const frame = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": "true" };
  return h(
    "figure",
    { class: "card plot" },
    h("figcaption", {}, h("span", {}, title), h("strong", {}, value === null ? "–" : format(value))),
    svg("svg", frame, grid, shapes, failovers),
    h("div", { class: "axis" }, h("span", {}, "Last minute"), h("span", {}, top > 0 && `0 to ${format(top)}`)),
  );
}

/** The stretches between gaps. */
function runs(points) {
  const all = [];
  points.forEach((point, index) => {
    if (!index || point[0] - points[index - 1][0] > GAP) all.push([]);
    all.at(-1).push(point);
  });
  return all;
}

function roundUp(number) {
  const unit = 10 ** Math.floor(Math.log10(number));
  return number && unit * [1, 1.5, 2, 3, 4, 5, 6, 8, 10].find((step) => step * unit >= number * 0.999);
}
