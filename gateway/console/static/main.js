// The page: its two views, its theme, and the reading of /status that feeds both.

import { getStatus } from "./api.js";
import { showModels } from "./chat.js";
import { $, setText, stored } from "./dom.js";
import { showFleet } from "./fleet.js";
import { count } from "./format.js";
import { waitForKey } from "./key.js";

const INTERVAL = 1000;

function showView() {
  const view = location.hash === "#fleet" ? "fleet" : "chat";
  document.body.dataset.view = view;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${view}` ? "page" : null;
}

function setUpTheme() {
  const [saved, root] = [stored("localStorage", "theme"), document.documentElement];
  const apply = (theme) => (root.style.colorScheme = theme ?? "");
  apply(saved.get());
  $("#theme").onclick = () => {
    // Two clicks lead back to following the system.
    const opposite = matchMedia("(prefers-color-scheme: dark)").matches ? "light" : "dark";
    const theme = root.style.colorScheme === opposite ? null : opposite;
    saved.set(theme);
    apply(theme);
  };
}

function showHealth(state, text, problem) {
  $("#health").dataset.state = state;
  setText($("#health"), text);
  $("#fleet-view").classList.toggle("stale", Boolean(problem));
  if (problem) setText($("#notice"), problem);
}

async function refresh() {
  let status;
  try {
    status = await getStatus();
  } catch (error) {
    if (error.status !== 401) return showHealth("down", error.status ? "Error" : "Offline", error.message);
    showHealth("down", "No key", "This server needs an API key. Choose Key to enter one.");
    await waitForKey();
    return refresh();
  }
  const [all, ready] = [status.workers.length, status.workers.filter((worker) => worker.state === "ready").length];
  if (all && ready === all) showHealth("ready", `${count(all, "worker")} ready`);
  else showHealth(ready || status.status === "Loading" ? "loading" : "down", all ? `${ready} of ${all} ready` : "Starting");
  showModels(status);
  showFleet(status);
}

async function watch() {
  try {
    if (!document.hidden) await refresh();
  } finally {
    setTimeout(watch, INTERVAL);
  }
}

addEventListener("hashchange", showView);
showView();
setUpTheme();
watch();
