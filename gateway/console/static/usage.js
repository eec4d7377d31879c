// The usage view: this key's rows, or with the admin key everyone's, and the budgets.

import { get, onKeyChange } from "./api.js";
import { $, download, h, patch, setText } from "./dom.js";
import { count } from "./format.js";

const GROUPS = { day: "Day", key: "Key", model: "Model" };
const COUNTS = { requests: "Requests", prompt_tokens: "Prompt tokens", cached_tokens: "Of those, cached", completion_tokens: "Completion tokens" };
const MOST_ROWS = 1000;
const INTERVAL = 10_000;

const [query, admin] = [$("#usage-query"), $("#usage-admin")];
let adminKey = null; // never stored, so a reload forgets it
let timer = 0;
let readings = 0;

function ask(format) {
  const given = [...new FormData(query)].filter(([, value]) => value);
  const search = new URLSearchParams([...given, ["format", format]]);
  return adminKey ? get(`admin/usage?${search}`, adminKey) : get(`v1/usage?${search}`);
}

/** Read the usage now, and again after each interval while it is in view. */
export async function watchUsage() {
  clearTimeout(timer);
  const reading = ++readings;
  if (document.hidden || document.body.dataset.view !== "usage") return;
  const [report, error] = await ask("json").then((reply) => reply.json()).then((each) => [each], (each) => [null, each]);
  if (reading !== readings) return;
  timer = setTimeout(watchUsage, INTERVAL);
  if (error && adminKey && [401, 403].includes(error.status)) {
    setAdminKey(null);
    return setText($("#admin-problem"), error.status === 401 ? "The server refused that admin key." : error.message);
  }
  setText($("#usage-problem"), error?.status === 401 ? "This server needs an API key. Choose Key to enter one." : (error?.message ?? ""));
  show(report);
}

/** With no report, nothing stays that could pass for the answer to this query, or for this key's. */
function show(report) {
  setText($("#usage-warning"), report?.warning ?? "");
  patch($("#budgets"), report?.budgets.map(budget) ?? []);
  patch($("#usage-rows"), report ? rows(report) : []);
  $("#usage-csv").disabled = !report?.rows.length;
}

function rows({ since, until, rows: all, total }) {
  const period = `${since} to ${until}, in UTC`;
  if (!all.length) return [h("p", { class: "empty" }, `Nothing was used from ${period}.`)];
  const groups = Object.keys(GROUPS).filter((name) => name in all[0]);
  const numbers = (row) => Object.entries(COUNTS).map(([name, title]) => h("td", { class: "number", "data-title": title }, row[name].toLocaleString("en")));
  const names = (row) => groups.map((name) => h("td", { class: name }, row[name] || "No key"));
  const newestFirst = all.toSorted((a, b) => (b.day ?? "").localeCompare(a.day ?? "")).slice(0, MOST_ROWS);
  const cut = all.length > MOST_ROWS && `. These are ${MOST_ROWS} of ${count(all.length, "row")}; the total and the CSV have all.`;
  const heads = [groups.map((name) => h("th", {}, GROUPS[name])), Object.values(COUNTS).map((title) => h("th", { class: "number" }, title))];
  const table = h(
    "table",
    {},
    h("caption", {}, period, cut),
    h("thead", {}, h("tr", {}, heads)),
    h("tbody", {}, newestFirst.map((row) => h("tr", {}, names(row), numbers(row)))),
    h("tfoot", {}, h("tr", {}, h("th", { colspan: groups.length, scope: "row" }, "Total"), numbers(total))),
  );
  return [h("div", { class: "card", tabindex: 0, role: "region", "aria-label": "Rows" }, table)];
}

function budget({ key, period, limit, used, remaining, resets_at: resets }) {
  const when = new Date(resets * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  return h(
    "div",
    { class: "card meter", "--color": remaining ? "var(--series-0)" : "var(--bad)" },
    h("div", {}, h("b", {}, key), h("span", {}, `${used.toLocaleString("en")} of ${count(limit, "token")} a ${period}`)),
    h("div", { class: "bar", "--share": Math.min(used / limit, 1) }),
    h("small", {}, `${remaining ? "Renewed" : "Spent, until it is renewed"} on ${when}`),
  );
}

function setAdminKey(key) {
  adminKey = key;
  admin.reset();
  for (const part of admin.querySelectorAll("label, .primary")) part.hidden = Boolean(key);
  $("#leave-admin").hidden = !key;
  setText($("#usage-title"), key ? "Every key's usage" : "Your usage");
  setText($("#admin-problem"), "");
  show(null);
  watchUsage();
}

query.onchange = watchUsage;
query.onsubmit = (event) => event.preventDefault();
admin.onsubmit = (event) => {
  event.preventDefault();
  setAdminKey(admin.elements.admin.value.trim());
};
$("#leave-admin").onclick = () => setAdminKey(null);
onKeyChange(() => setAdminKey(null));

// The server writes the file, since it knows what a spreadsheet would take for a formula.
$("#usage-csv").onclick = async () => {
  try {
    const reply = await ask("csv");
    download(/filename="(.*)"/.exec(reply.headers.get("content-disposition"))?.[1] ?? "usage.csv", await reply.blob());
  } catch (error) {
    setText($("#usage-problem"), error.message);
  }
};
