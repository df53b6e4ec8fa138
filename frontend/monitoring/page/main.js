// Polls GET /status, and asks for the key if the server wants one. A key that is not an admin's gets the
// prompt box and the lookup alone.

import { showCache } from "./cache.js";
import { byId, count, el, fill, plural } from "./dom.js";
import { showInputs } from "./inputs.js";
import "./lookup.js";
import { showPlots } from "./plots.js";
import { showOthers, showPools } from "./pools.js";
import { showChoices } from "./prompt.js";
import { showRequests } from "./requests.js";
import { call, hasKey, setKey } from "./server.js";
import { showSpeculation } from "./speculation.js";
import { showTenants } from "./tenants.js";

const INTERVAL_MS = 1000;
const STALE_MS = 3000; // /status itself may wait twice for a silent frontend, a second each time.
const TIMEOUT_MS = 10_000;
// The server decides on the verdict. These are its words and its colour.
const VERDICTS = {
  ready: ["Ready", "good"],
  degraded: ["Degraded", "warn"],
  loading: ["Loading", "bad"],
  draining: ["Draining", "bad"],
  no_worker: ["No worker", "bad"],
  unfit: ["Unfit", "bad"],
};
const main = document.querySelector("main");

function showVerdict(words, mood, ...banners) {
  byId("verdict").className = `pill ${mood}`;
  fill(byId("verdict"), words);
  fill(byId("banners"), ...banners);
  document.title = mood === "good" ? "kvrelay" : `${words} · kvrelay`;
}

const banner = (mood, heading, text) => el("p", `banner ${mood}`, el("strong", "", heading), " ", text);

function show(status) {
  const { cluster, verdict, problem, outage, silent_frontends: silent } = status;
  showVerdict(
    ...VERDICTS[verdict],
    problem && banner("bad", "Not ready.", problem),
    cluster.warning !== problem && cluster.warning && banner("warn", "Warning.", cluster.warning),
    ...status.refused_files.map((reason) => banner("warn", "File refused.", `${reason} The last good one stays.`)),
    cluster.change && banner("note", "Settings.", cluster.change),
    outage && banner("warn", "Outage.", outage),
    silent.length > 0 && banner("note", `No answer from ${silent.join(", ")}.`, "The figures lack those requests."),
  );
  fill(byId("model"), cluster.model);
  fill(byId("load"), `${plural(status.open_requests, "open request")} · ${count(status.queued_requests)} queued`);
  showPlots(status);
  showTenants(status);
  showPools(cluster);
  showCache(status);
  showSpeculation(cluster);
  showInputs(cluster);
  showChoices(cluster);
  showRequests(status);
  showOthers(cluster);
  main.hidden = false;
  main.className = "";
}

// It asks no more, since each refusal would be a line in the log.
function showRestricted() {
  const words = "With this one you can try a prompt, and find your tenant's requests.";
  showVerdict("Not an admin", "", banner("note", "An admin's key is needed to see the cluster.", words));
  for (const id of ["model", "load"]) fill(byId(id));
  main.hidden = byId("other-key").hidden = false;
  main.className = "restricted";
}

function showUnreachable(reason = "The server does not answer.") {
  main.classList.add("stale");
  showVerdict("Unreachable", "bad", banner("bad", "No status.", `${reason} Trying again.`));
}

// A verdict stays up only while the server keeps giving it.
async function poll() {
  if (document.hidden && !main.hidden) {
    showVerdict("Paused", "");
    return document.addEventListener("visibilitychange", poll, { once: true });
  }
  const late = setTimeout(showUnreachable, STALE_MS);
  try {
    show(await (await call("status", { signal: AbortSignal.timeout(TIMEOUT_MS) })).json());
  } catch (error) {
    if (error.status === 401) return askForKey();
    if (error.status === 403 && error.message.includes("admin's key")) return showRestricted();
    showUnreachable(error.status ? error.message : undefined);
  } finally {
    clearTimeout(late);
  }
  setTimeout(poll, INTERVAL_MS);
}

function askForKey() {
  if (hasKey()) fill(byId("login-note"), el("span", "bad", "The server refused that key."));
  showVerdict("Locked", "");
  main.hidden = true;
  byId("login").hidden = false;
  byId("key").focus();
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  byId("login").reset();
  byId("login").hidden = true;
  poll();
});

// A new page, so that nothing which the old key has seen stays on it.
byId("other-key").addEventListener("click", () => {
  setKey("");
  location.reload();
});

poll();
