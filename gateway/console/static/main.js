// The page: its views, its theme, and the reading of /status that feeds them.

import { getStatus, hasKey, onKeyChange } from "./api.js";
import { showStatus } from "./chat.js";
import { $, setText, stored } from "./dom.js";
import { clearFleet, showFleet, showStaleFleet } from "./fleet.js";
import { summary } from "./health.js";
import { showRefusal } from "./key.js";
import "./list.js";
import { watchUsage } from "./usage.js";

const INTERVAL = 1000;
const REFUSED_INTERVAL = 4000; // each refusal is a line in the server's log

let timer = 0;
let readings = 0;

function showView() {
  const view = ["fleet", "usage"].find((name) => location.hash === `#${name}`) ?? "chat";
  document.body.dataset.view = view;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#${view}` ? "page" : null;
  watchUsage();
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

/** The first click of a double click can bring up another button, such as a dialog's, which the second must not press. */
function guardDoubleClicks() {
  let first = null;
  const guard = (event) => {
    const control = event.target.closest("button, dialog");
    if (event.detail < 2) first = control;
    else if (control && control !== first) {
      event.preventDefault();
      event.stopPropagation();
    }
  };
  addEventListener("click", guard, { capture: true });
}

function showHealth(state, text) {
  $("#health").dataset.state = state;
  setText($("#health"), text);
}

function show(status) {
  showRefusal(false);
  showHealth(...summary(status));
  showStatus(status, null);
  showFleet(status);
}

function showError(error) {
  if (error.status === 401) {
    const cause = hasKey() ? "The server no longer takes this key." : "This server needs an API key.";
    error.message = `${cause} Choose Key to enter one.`;
    showRefusal(true);
    showHealth("down", "No key");
    clearFleet(error.message);
  } else {
    showHealth("down", error.status ? "Error" : "Offline");
    showStaleFleet(error.message);
  }
  showStatus(null, error);
}

/** Read /status now, and again after each interval, whatever dialog is open. */
async function watch() {
  clearTimeout(timer);
  if (document.hidden) return;
  const reading = ++readings;
  const [status, error] = await getStatus().then((each) => [each], (each) => [null, each]);
  if (reading !== readings) return; // a later one has begun, perhaps with another key
  timer = setTimeout(watch, error?.status === 401 ? REFUSED_INTERVAL : INTERVAL);
  if (error) showError(error);
  else show(status);
}

addEventListener("hashchange", showView);
document.addEventListener("visibilitychange", watch);
document.addEventListener("visibilitychange", watchUsage);
onKeyChange(watch);
showView();
setUpTheme();
guardDoubleClicks();
watch();
