// The workers, the links between them, and the frontends.

import { amount, byId, bytes, count, el, fill, percent, plural, segment, titled } from "./dom.js";
import { held } from "./inputs.js";
import { acceptance } from "./speculation.js";

const MOODS = { ready: "good", starting: "note", draining: "warn", lost: "bad" };
const NO_WORKERS = { prefill: "None. Decode workers compute their own prompts.", decode: "None." };

const serves = (worker) => ["ready", "draining"].includes(worker.state) && worker.kv_blocks.total > 0;
const speed = (link) => `${amount(link.gb_per_s)} GB/s`;

function chip(member) {
  const words = member.next_role ? `${member.state} → ${member.next_role}` : member.state;
  return member.state !== "ready" && el("span", `chip ${MOODS[member.state]}`, words);
}

const problem = (member) => member.problem && el("span", "problem bad", member.problem);

function load(worker) {
  const { total, pinned, cached } = worker.kv_blocks;
  const bar = el("div", "bar", segment("pinned", pinned / total), segment("cached", cached / total));
  const words = el(
    "div",
    "kv-words",
    el("span", "", el("b", "", percent(pinned / total)), " KV in use"),
    el("span", "", `${percent(cached / total)} prefix cache`),
  );
  return [
    titled(`${count(pinned)} pinned and ${count(cached)} cached, of ${count(total)} blocks`, el("div", "kv", words, bar)),
    el("div", "tally", el("b", "", count(worker.running)), "running"),
    el("div", "tally", el("b", "", count(worker.waiting)), "waiting"),
  ];
}

function row(worker) {
  const device = worker.devices > 1 ? `${worker.device} ×${worker.devices}` : worker.device;
  const restarts = worker.restarts > 0 && el("span", "chip", plural(worker.restarts, "restart"));
  const dot = titled(worker.state, el("span", `dot ${MOODS[worker.state]}`));
  const name = el("div", "name", dot, el("b", "", worker.id), chip(worker), restarts);
  const place = el("div", "quiet", [worker.node, device].filter(Boolean).join(" · "));
  const ranks = serves(worker) ? worker.data_parallel_ranks : [];
  const spread = ranks.length > 0 && el("div", "quiet", `Running by rank: ${ranks.map((it) => it.running).join(" ")}`);
  const tiers = ["host", "disk"].filter((name) => serves(worker) && worker.cache[name]);
  const filled = (tier) => `${percent(tier.used_blocks / tier.total_blocks)} of ${bytes(tier.total_bytes)}`;
  const uses = tiers.map((name) => `${name} ${filled(worker.cache[name])}`);
  const lower = uses.length > 0 && el("div", "quiet tiers", uses.join(" · "));
  const progress = worker.progress && el("div", "quiet", worker.progress);
  const drafts = serves(worker) && acceptance(worker.speculation);
  const who = el("div", "who", name, place, spread, lower, drafts, serves(worker) && held(worker), progress, problem(worker));
  return el("div", "worker", who, ...(serves(worker) ? load(worker) : []));
}

export function showPools({ workers, links }) {
  for (const role of ["prefill", "decode"]) {
    const pool = workers.filter((worker) => worker.role === role);
    const ready = pool.filter((worker) => worker.state === "ready");
    const rows = pool.length ? pool.map(row) : [el("p", "empty", NO_WORKERS[role])];
    fill(byId(role).querySelector(".summary"), pool.length > 0 && `${ready.length} of ${pool.length} ready`);
    fill(byId(role).querySelector(".workers"), ...rows);
  }
  const slowest = [...links].sort((a, b) => a.gb_per_s - b.gb_per_s)[0];
  byId("relay").className = links.some((link) => link.problem) ? "slow" : "";
  fill(
    byId("relay"),
    el("span", "quiet", slowest ? `KV by ${slowest.transport}` : "KV"),
    el("span", "arrow"),
    slowest && titled("The slowest link that was measured", el("b", "", speed(slowest))),
  );
}

export function showOthers({ frontends, links }) {
  const item = (mood, ...words) => el("span", "item", el("span", `dot ${mood}`), ...words);
  const line = (heading, items) => items.length > 0 && el("p", "", el("b", "", heading), ...items);
  const frontend = (it) => item(MOODS[it.state], `${it.id} on ${it.node}`, chip(it), problem(it));
  const link = (it) => {
    const words = `${it.source} → ${it.target} ${speed(it)} by ${it.transport}`;
    return it.problem ? item("bad", `${words}: ${it.problem}`) : item("good", words);
  };
  fill(byId("others"), line("Frontends", frontends.map(frontend)), line("Links", links.map(link)));
}
