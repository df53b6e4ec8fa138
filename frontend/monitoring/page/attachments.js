// The pictures that go with the prompt. Like its text, they stay until they are removed.

import { byId, el, titled } from "./dom.js";

const box = byId("pictures");
const attached = new Map(); // For each picture's button, a promise of its data URL.
let isOffered = true; // A key that cannot read /status never learns otherwise, and gets the server's refusal.

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`Cannot read ${file.name}.`));
    reader.readAsDataURL(file);
  });
}

function attach(file) {
  const preview = Object.assign(new Image(), { alt: file.name });
  const button = titled(`Remove ${file.name}`, el("button", "attached", preview, "×"));
  const url = dataUrl(file);
  url.then((text) => (preview.src = text)).catch(() => button.classList.add("bad")); // Sending shows the error.
  button.type = "button";
  button.ariaLabel = button.title;
  button.addEventListener("click", () => {
    attached.delete(button);
    button.remove();
  });
  attached.set(button, url);
  box.append(button);
}

function refresh() {
  box.hidden = byId("api").value === "completions" || (!isOffered && attached.size === 0);
}

export function offerImages(takesImages) {
  isOffered = takesImages;
  refresh();
}

export async function imageParts() {
  const urls = await Promise.all(box.hidden ? [] : attached.values());
  return urls.map((url) => ({ type: "image_url", image_url: { url } }));
}

byId("api").addEventListener("change", refresh);
byId("attach").addEventListener("click", () => byId("chooser").click());

byId("chooser").addEventListener("change", ({ target }) => {
  [...target.files].forEach(attach);
  target.value = ""; // Or choosing the same file again would be no change.
});

// Spreadsheets copy a picture of their cells beside the text, which is the one that is meant.
byId("prompt").addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  const images = [...files].filter((file) => file.type.startsWith("image/"));
  if (box.hidden || !images.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  images.forEach(attach);
});
