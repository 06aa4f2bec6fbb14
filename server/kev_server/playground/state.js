// The page's one state. Every change goes through `update` or `edit`, which draw the page from it.

import { PRESETS } from "./presets.js";

const STORAGE_KEY = "kev-mlx-playground-1";
const UNDO_STEPS = 100;
const TYPING_PAUSE_MS = 1000;

export const state = {
  // What the user has written: a form for each tab. It is saved, and changes to it can be undone.
  draft: restore() ?? { tab: Object.keys(PRESETS)[0], forms: structuredClone(PRESETS), model: "" },
  past: [],
  future: [],
  saved: true,
  server: { status: "connecting", cards: [] },
  key: "", // never saved
  checked: false, // whether to show the form's problems, which an unfinished form is full of
  asking: null, // {began, controller}
  answer: null, // {request, response, card, cachedTokens, totalMs, orderChecks}
  error: null, // {message, problems, request}
  snippet: null, // {code, caption}
};

let draw;
let lastEdit = {};

export const form = (draft = state.draft) => draft.forms[draft.tab];

// The card of the model that would answer now.
export const chosenCard = () => state.server.cards.find(({ run }) => run === state.draft.model) ?? state.server.cards[0];

export function drawWith(drawPage) {
  draw = drawPage;
  draw();
}

export function update(changes = {}) {
  Object.assign(state, changes);
  draw();
}

// `change` gets a copy of the draft to alter. Keystrokes in one `field` are undone together.
export function edit(change, field) {
  const draft = copyOf(state.draft);
  change(draft);
  const stillTyping = field && field === lastEdit.field && performance.now() - lastEdit.time < TYPING_PAUSE_MS;
  lastEdit = { field, time: performance.now() };
  setDraft(draft, stillTyping ? state.past : [...state.past, state.draft].slice(-UNDO_STEPS), []);
}

export function undo() {
  lastEdit = {};
  if (state.past.length) setDraft(state.past.at(-1), state.past.slice(0, -1), [...state.future, state.draft]);
}

export function redo() {
  lastEdit = {};
  if (state.future.length) setDraft(state.future.at(-1), [...state.past, state.draft], state.future.slice(0, -1));
}

// Copies share their strings, so that a hundred steps of a long state cost little.
function copyOf(value) {
  if (Array.isArray(value)) return value.map(copyOf);
  if (typeof value !== "object") return value;
  return Object.fromEntries(Object.entries(value).map(([name, item]) => [name, copyOf(item)]));
}

function setDraft(draft, past, future) {
  update({ draft, past, future, saved: save(draft), snippet: null });
}

// Session storage ends with the tab, so a pasted text is not left for the next program that uses this port.
function save(draft) {
  try {
    sessionStorage.removeItem(STORAGE_KEY); // if the new one is too large, an older one must not come back in its place
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify(draft));
    return true;
  } catch {
    return false;
  }
}

function restore() {
  try {
    return JSON.parse(sessionStorage.getItem(STORAGE_KEY));
  } catch {
    return null; // storage is switched off
  }
}
