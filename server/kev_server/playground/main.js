// Draws the page from its state, and does what the buttons ask.

import { drawAnswers } from "./answers.js";
import { $, children, element, show } from "./dom.js";
import { drawForm, fieldOf, listenToForm } from "./form.js";
import { placeProblems, readForm } from "./request.js";
import { ROOT, call, checkServer } from "./server.js";
import { KEY_NOTE, asCurl, asJson, asPython } from "./snippets.js";
import { chosenCard, drawWith, edit, form, state, update } from "./state.js";

const STATUS_INTERVAL_MS = 2000;
const ORDERS = 24; // every order of four options

const currentForm = () => readForm(form(), chosenCard()?.run ?? "kev-latest");
const isCurrent = (request) => asJson(request) === asJson(currentForm().request);

function draw() {
  const { asking, answer, snippet } = state;
  const error = state.error && isCurrent(state.error.request) ? state.error : null;
  drawServer();
  drawForm([...(state.checked ? currentForm().problems : []), ...(error?.problems ?? [])]);
  drawAnswers(answer, answer && whyOld(answer), checkOrder);
  drawProgress();
  show($("#error"), error?.message);
  $("#empty").hidden = Boolean(answer || asking || error);
  $("#snippet").hidden = !snippet;
  show($("#snippet pre"), snippet?.code);
  show($("#snippet figcaption"), snippet?.caption);
}

function drawServer() {
  const { status, message, keyRefused, cards } = state.server;
  const wasLocked = !$("#unlock").hidden;
  $("#status").className = status;
  show($("#status"), { connecting: "Connecting…", ready: chosenCard()?.where, locked: "Locked", down: message }[status]);
  children($("#model"), cards.length, () => element("option")).forEach((option, index) => {
    option.value = option.textContent = cards[index].run;
  });
  $("#model").hidden = !cards.length;
  $("#model").value = chosenCard()?.run;
  show($("#demo"), chosenCard()?.warning);
  show($("#wrong-key"), status === "locked" && keyRefused && "That key was not accepted.");
  if (wasLocked && status === "ready" && $("#unlock").contains(document.activeElement)) $("#state").focus();
  $("#unlock").hidden = status !== "locked";
  if (!wasLocked && status === "locked") $("#key").focus();
}

function drawProgress() {
  const { asking } = state;
  $("#results").setAttribute("aria-busy", Boolean(asking));
  $("#working").hidden = !asking;
  show($("#elapsed"), asking && `Asking… ${Math.floor((performance.now() - asking.began) / 1000)} s`);
}

function whyOld({ request, card }) {
  const now = chosenCard() ?? card;
  if (now.run !== card.run) return `they are from ${card.run}, not ${now.run}. Ask again.`;
  if (now.fingerprint !== card.fingerprint) return `${card.run} has been changed since. Ask again.`;
  return isCurrent({ ...request, model: currentForm().request.model }) ? "" : "the form has changed since. Ask again.";
}

// The form's request, or null once its first problem has the focus.
function checkedRequest() {
  const { request, problems } = currentForm();
  update({ checked: problems.length > 0 });
  if (problems.length) fieldOf(problems[0]).focus();
  return problems.length ? null : request;
}

// The card of the model that gave this response, which the page may not have heard of yet.
async function answeringCard(headers) {
  const run = decodeURIComponent(headers.get("x-kev-model"));
  const fingerprint = headers.get("x-kev-fingerprint");
  const find = () => state.server.cards.find((card) => card.run === run && card.fingerprint === fingerprint);
  if (!find()) await checkServer();
  return find() ?? { run, fingerprint, warning: "" };
}

async function ask() {
  const request = checkedRequest();
  if (!request) return;
  state.asking?.controller.abort();
  const asking = { began: performance.now(), controller: new AbortController() };
  update({ asking, error: null });
  let outcome;
  try {
    const { body, headers } = await call("/v1/systemone", { body: asJson(request), signal: asking.controller.signal });
    const facts = { cachedTokens: Number(headers.get("x-kev-cached-tokens")), totalMs: performance.now() - asking.began };
    outcome = { answer: { request, response: body, card: await answeringCard(headers), orderChecks: new Map(), ...facts } };
  } catch ({ message, details = [] }) {
    outcome = { answer: null, error: { request, message, problems: placeProblems(details, request) } };
    checkServer();
  }
  if (state.asking !== asking) return;
  update({ asking: null, ...outcome });
  const { top, bottom } = ($(".answer") ?? $("#error")).getBoundingClientRect();
  if (top < 0 || bottom > innerHeight) $("#results").scrollIntoView();
}

function cancel() {
  state.asking?.controller.abort();
  update({ asking: null });
}

async function checkOrder(id) {
  const { request, card, orderChecks } = state.answer;
  const body = `{"request": ${asJson(request)}, "question": ${JSON.stringify(id)}, "n_perm": ${ORDERS}, "distinct": true}`;
  orderChecks.set(id, {});
  update();
  try {
    const response = await call("/v1/systemone/permute", { body });
    const sameModel = response.headers.get("x-kev-fingerprint") === card.fingerprint;
    orderChecks.set(id, sameModel ? response.body : { error: "The model has been changed since this answer. Ask again." });
  } catch (error) {
    orderChecks.set(id, { error: error.message });
  }
  update();
}

async function copy(language) {
  const request = checkedRequest();
  if (!request) return;
  const needsKey = Boolean(state.key) || state.server.status === "locked";
  const code = { curl: asCurl, Python: asPython }[language](request, ROOT, needsKey);
  let copied = true;
  try {
    await navigator.clipboard.writeText(code);
  } catch {
    copied = false; // a page on plain HTTP has the clipboard only on localhost
  }
  const caption = `${copied ? `Copied as ${language}` : "Selected, for you to copy"}. ${needsKey ? KEY_NOTE : ""}`;
  update({ snippet: { code, caption } });
  $("#snippet").scrollIntoView({ block: "nearest" });
  if (!copied) getSelection().selectAllChildren($("#snippet pre"));
}

async function unlock() {
  if (!$("#unlock").reportValidity()) return;
  update({ key: $("#key").value.trim(), error: null });
  await checkServer();
  if (state.server.status === "locked") $("#key").select();
}

async function watchServer() {
  if (!document.hidden) await checkServer();
  setTimeout(watchServer, STATUS_INTERVAL_MS);
}

function onSubmit(selector, action) {
  $(selector).onsubmit = (event) => {
    event.preventDefault();
    action();
  };
}

listenToForm();
onSubmit("#request", ask);
onSubmit("#unlock", unlock);
for (const button of document.querySelectorAll("[data-copy]")) button.onclick = () => copy(button.dataset.copy);
$("#cancel").onclick = cancel;
$("#model").onchange = ({ target }) => edit((draft) => (draft.model = target.value));
addEventListener("keydown", async (event) => {
  if (event.key !== "Enter" || !(event.metaKey || event.ctrlKey)) return;
  event.preventDefault();
  if (state.server.status === "locked") await unlock();
  if (state.server.status !== "locked") ask();
});
addEventListener("pageshow", draw); // after Back, a browser may put its own idea of the form into the fields
document.addEventListener("visibilitychange", checkServer);
if (navigator.userAgent.includes("Mac")) $("#shortcut").textContent = "⌘ ↵";

drawWith(draw);
setInterval(() => state.asking && drawProgress(), 250);
watchServer();
