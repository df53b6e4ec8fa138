// The box that sends a prompt, and streams its reply.

import { imageParts, offerImages } from "./attachments.js";
import { sources } from "./cache.js";
import { byId, count, duration, el, fill, plural } from "./dom.js";
import { STAGES, path } from "./requests.js";
import { call } from "./server.js";

let running = null; // The AbortController of the reply that is streaming.

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
  throw new Error("The connection broke off before the reply ended.");
}

// A chosen adapter that has been removed stays in the list, so that no prompt goes to the base model in its place.
export function showChoices({ adapter_names: adapters, takes_images: takesImages }) {
  const select = byId("adapter");
  const chosen = select.value;
  const names = [...new Set(["", ...adapters, chosen])];
  fill(select, ...names.map((name) => new Option(name || "The base model", name)));
  if (select.value !== chosen) select.value = chosen;
  select.hidden = names.length === 1;
  offerImages(takesImages);
}

function body(images) {
  const prompt = byId("prompt").value;
  const content = images.length ? [...images, { type: "text", text: prompt }] : prompt;
  return JSON.stringify({
    model: byId("adapter").value || undefined,
    ...(byId("api").value === "completions" ? { prompt } : { messages: [{ role: "user", content }] }),
    max_tokens: byId("max-tokens").valueAsNumber,
    stream: true,
    stream_options: { include_usage: true },
  });
}

function showTiming(timing, usage) {
  const stage = (name) => el("span", `key ${name}`, name, el("b", "", duration(timing[`${name}_ms`])));
  const tokens = `${plural(usage.prompt_tokens, "token")} in, ${count(usage.completion_tokens)} out`;
  const words = [path(timing), tokens, sources(timing.cached_from)].filter(Boolean).join(" · ");
  fill(byId("timing"), el("p", "quiet", words), ...STAGES.map(stage));
}

async function ask(signal) {
  const reply = byId("reply");
  let timing = null;
  const request = { method: "POST", body: body(await imageParts()), signal };
  for await (const chunk of chunks(await call(`v1/${byId("api").value}`, request))) {
    if (chunk.error) throw new Error(chunk.error.message);
    const { text, delta } = chunk.choices[0] ?? {};
    const follows = reply.scrollHeight - reply.scrollTop - reply.clientHeight < 24;
    if (delta?.reasoning) byId("reasoning").append(delta.reasoning);
    if (text || delta?.content) byId("text").append(text || delta.content);
    timing = chunk.kvrelay ?? timing;
    if (chunk.usage) showTiming(timing, chunk.usage); // This takes room from the reply.
    if (follows) reply.scrollTop = reply.scrollHeight;
  }
}

byId("try").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return;
  running = new AbortController();
  for (const id of ["reasoning", "text", "timing"]) byId(id).replaceChildren();
  byId("send").textContent = "Stop";
  try {
    await ask(running.signal);
  } catch (error) {
    fill(byId("timing"), running.signal.aborted ? el("p", "quiet", "Stopped.") : el("p", "bad", error.message));
  }
  running = null;
  byId("send").textContent = "Send";
});

byId("send").addEventListener("click", (event) => {
  if (!running) return;
  event.preventDefault(); // Or it would send the prompt again.
  running.abort();
});

byId("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("try").requestSubmit();
});
