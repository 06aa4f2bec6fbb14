// Connects the form, the server and the answers.

import { answerCard } from "./answers.js";
import * as editor from "./editor.js";
import { PRESETS } from "./presets.js";
import { asCurl, asJson, asPython } from "./writing.js";

const $ = (selector) => document.querySelector(selector);
const ROOT = new URL(".", location.href).href.slice(0, -1);
const RECONNECT_MS = 1000;
const ORDERS = 8;

let key = ""; // kept in this page's memory only
let cards = [];
let asking = new AbortController();
let reconnecting;

async function call(path, options = {}) {
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(ROOT + path, { headers, ...options }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  const body = await response.json().catch(() => ({ detail: { message: `The server answered ${response.status}.` } }));
  if (response.ok) return { body, headers: response.headers };
  if (response.status === 401) askForKey();
  const problems = [body.detail].flat().map(({ loc = [], msg, message }) => {
    return message ?? [loc.slice(1).join("."), msg].filter(Boolean).join(": ");
  });
  throw Object.assign(new Error(problems.join("\n")), { status: response.status });
}

function askForKey() {
  $("#unlock").hidden = false;
  $("#wrong-key").textContent = key ? "That key was not accepted." : "";
  $("#key").focus();
  $("#key").select();
}

async function connect() {
  clearTimeout(reconnecting);
  try {
    const { models } = (await call("/v1/models")).body;
    cards = [...new Map(models.map((card) => [card.run, card])).values()];
    $("#model").replaceChildren(...cards.map(({ run }) => new Option(run, run)));
    $("#model").hidden = false;
    if ($("#unlock").contains(document.activeElement)) $("#state").focus();
    $("#unlock").hidden = true;
    showModel();
  } catch (error) {
    $("#status").textContent = { 401: "Locked", 503: "Loading the model…" }[error.status] ?? error.message;
    if (error.status !== 401) reconnecting = setTimeout(connect, RECONNECT_MS);
  }
}

function showModel() {
  const { demo, description, bits, dtype, device } = cards[$("#model").selectedIndex];
  $("#status").className = "ready";
  $("#status").textContent = `${bits ? `${bits}-bit` : dtype} on the ${device === "cpu" ? "CPU" : "GPU"}`;
  $("#demo").hidden = !demo;
  $("#demo").textContent = description;
}

const readRequest = () => ({ model: $("#model").value || "kev-latest", ...editor.read() });

function showError(error) {
  $("#error").hidden = !error;
  $("#error").textContent = error?.message;
  if (error && error.status !== 401) $("#error").scrollIntoView({ block: "nearest" });
}

async function ask() {
  asking.abort();
  const { signal } = (asking = new AbortController());
  $("#results").ariaBusy = "true";
  showError(null);
  try {
    const request = readRequest();
    const began = performance.now();
    const { body, headers } = await call("/v1/systemone", { method: "POST", body: asJson(request), signal });
    if (signal.aborted) return;
    showFacts(body, Number(headers.get("x-kev-cached-tokens")), performance.now() - began);
    showAnswers(request, body);
  } catch (error) {
    if (signal.aborted) return;
    clearAnswers();
    showError(error);
  }
  $("#results").ariaBusy = "false";
}

function showFacts({ latency_ms: modelMs, usage, truncated }, cachedTokens, totalMs) {
  const number = (value) => Math.round(value).toLocaleString("en");
  const fact = (textContent, className = "") => Object.assign(document.createElement("span"), { textContent, className });
  $("#facts").replaceChildren(
    fact(`${number(totalMs)} ms (model ${number(modelMs)})`),
    fact(`${number(usage.input_tokens)} tokens`),
    cachedTokens ? fact(`cache used: ${number(cachedTokens)} tokens`, "good") : fact("cache not used"),
    ...(truncated ? [fact("state truncated", "warn")] : []),
  );
}

function showAnswers(request, response) {
  const permute = (id) => async () => {
    const body = `{"request": ${asJson(request)}, "question": ${JSON.stringify(id)}, "n_perm": ${ORDERS}}`;
    return (await call("/v1/systemone/permute", { method: "POST", body })).body;
  };
  const answers = request.questions.map((question) => {
    return answerCard(question, response.answers[question.id], permute(question.id));
  });
  $("#answers").replaceChildren(...answers);
  $("#results").classList.remove("stale");
  $("#raw").hidden = false;
  $("#raw pre").textContent = JSON.stringify(response, null, 2);
  const { top, bottom } = answers[0].getBoundingClientRect();
  if (top < 0 || bottom > innerHeight) $("#results").scrollIntoView();
}

function clearAnswers() {
  $("#answers").replaceChildren();
  $("#facts").replaceChildren();
  $("#raw").hidden = true;
}

async function copy(language) {
  let code;
  try {
    code = { curl: asCurl, Python: asPython }[language](readRequest(), ROOT, key || !$("#unlock").hidden);
  } catch (error) {
    return showError(error);
  }
  showError(null);
  $("#snippet").hidden = false;
  $("#snippet pre").textContent = code;
  $("#snippet").scrollIntoView({ block: "nearest" });
  try {
    await navigator.clipboard.writeText(code);
    $("#snippet figcaption").textContent = `Copied as ${language}`;
  } catch {
    getSelection().selectAllChildren($("#snippet pre")); // a page on plain HTTP has the clipboard only on localhost
    $("#snippet figcaption").textContent = "Selected, for you to copy";
  }
}

function edited(presetButton) {
  for (const button of $("#presets").querySelectorAll("button")) button.ariaPressed = button === presetButton;
  $("#results").classList.add("stale");
  $("#snippet").hidden = true;
  editor.refresh();
}

for (const preset of PRESETS) {
  const button = Object.assign(document.createElement("button"), { type: "button", textContent: preset.name });
  button.onclick = () => {
    asking.abort();
    $("#results").ariaBusy = "false";
    editor.fill(preset);
    edited(button);
    clearAnswers();
    showError(null);
  };
  $("#presets").append(button);
}
for (const button of document.querySelectorAll("[data-add]")) button.onclick = () => editor.addBlankQuestion(button.dataset.add);
for (const button of document.querySelectorAll("[data-copy]")) button.onclick = () => copy(button.dataset.copy);
$("#request").oninput = () => edited();
$("#request").onsubmit = (event) => {
  event.preventDefault();
  ask();
};
$("#unlock").onsubmit = (event) => {
  event.preventDefault();
  key = $("#key").value.trim();
  showError(null);
  connect();
};
$("#model").onchange = () => {
  showModel();
  edited();
};
addEventListener("resize", editor.refresh);
addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !(event.metaKey || event.ctrlKey)) return;
  event.preventDefault();
  ask();
});
if (navigator.userAgent.includes("Mac")) $("#shortcut").textContent = "⌘ ↵";

$("#presets button").click();
connect();
