// Draws the form, and turns what is done to it into edits.

import { $, children, element, enable, fromTemplate, show } from "./dom.js";
import { PRESETS } from "./presets.js";
import { edit, form, redo, state, undo, update } from "./state.js";

const QUESTION_FIELDS = ["type", "instructions", "id", "options"];
const HINTS = {
  choice: "Options, one per line: a name, or name: description",
  score: "Levels, one per line, lowest first",
};

const cards = () => [...$("#questions").children];
const isUntouched = () => JSON.stringify(form()) === JSON.stringify(PRESETS[state.draft.tab]);

// The element that a problem is about.
export function fieldOf({ field, question }) {
  if (field === "questions") return $("[data-add]");
  return $(`[name="${field}"]`, question === undefined ? document : cards()[question]);
}

export function drawForm(problems) {
  const { state: text, isJson, questions } = form();
  const messages = (belongs) => problems.filter(belongs).map(({ message }) => message).join("\n");
  for (const tab of $("#tabs").children) tab.setAttribute("aria-pressed", tab.textContent === state.draft.tab);
  enable($("#undo"), state.past.length);
  enable($("#redo"), state.future.length);
  enable($("#reset"), !isUntouched());
  $("#unsaved").hidden = state.saved;
  $("#is-json").checked = isJson;
  setValue($("#state"), text);
  show($("#state-problem"), messages(({ field }) => field === "state"));
  show($("#questions-problem"), messages(({ field }) => field === "questions"));

  children($("#questions"), questions.length, () => fromTemplate("#question-template")).forEach((card, index) => {
    const hint = HINTS[questions[index].type];
    for (const name of QUESTION_FIELDS) setValue($(`[name="${name}"]`, card), questions[index][name]);
    $(".options", card).hidden = !hint;
    show($(".options span", card), hint);
    show($(".problem", card), messages(({ question }) => question === index));
    enable($('[data-move="-1"]', card), index > 0);
    enable($('[data-move="1"]', card), index < questions.length - 1);
  });
  const faulty = problems.map(fieldOf);
  for (const field of $("#request").querySelectorAll("[name]")) field.setAttribute("aria-invalid", faulty.includes(field));
  fitTextAreas();
}

// Assigning the same text would move the caret.
function setValue(field, value) {
  if (field.value !== value) field.value = value;
}

function fitTextAreas() {
  const { scrollY } = window;
  for (const area of document.querySelectorAll("textarea")) {
    const { scrollTop } = area;
    area.style.height = "auto";
    area.style.height = `${area.scrollHeight + area.offsetHeight - area.clientHeight}px`;
    area.scrollTop = scrollTop;
  }
  window.scrollTo({ top: scrollY });
}

function addQuestion(type) {
  const taken = form().questions.map(({ id }) => id);
  let number = taken.length + 1;
  while (taken.includes(`q${number}`)) number += 1;
  update({ checked: false });
  edit((draft) => form(draft).questions.push({ id: `q${number}`, type, instructions: "", options: "" }));
  $('[name="instructions"]', cards().at(-1)).focus();
}

function removeQuestion(index) {
  edit((draft) => form(draft).questions.splice(index, 1));
  const neighbour = cards()[index] ?? cards().at(-1);
  (neighbour ? $('[name="instructions"]', neighbour) : $("[data-add]")).focus();
}

function moveQuestion(index, step) {
  if (!cards()[index + step]) return;
  edit((draft) => form(draft).questions.splice(index + step, 0, ...form(draft).questions.splice(index, 1)));
  $(`[data-move="${step}"]`, cards()[index + step]).focus();
}

function openTab(tab) {
  if (tab === state.draft.tab) return;
  state.asking?.controller.abort();
  update({ checked: false, asking: null, answer: null, error: null });
  edit((draft) => (draft.tab = tab));
}

export function listenToForm() {
  for (const tab of Object.keys(PRESETS)) {
    $("#tabs").append(element("button", { type: "button", textContent: tab, onclick: () => openTab(tab) }));
  }
  for (const button of document.querySelectorAll("[data-add]")) button.onclick = () => addQuestion(button.dataset.add);
  $("#undo").onclick = undo;
  $("#redo").onclick = redo;
  $("#reset").onclick = () => isUntouched() || edit((draft) => (draft.forms[draft.tab] = PRESETS[draft.tab]));
  $("#request").oninput = ({ target }) => {
    const index = cards().indexOf(target.closest(".question"));
    const value = target.type === "checkbox" ? target.checked : target.value;
    edit((draft) => ((form(draft).questions[index] ?? form(draft))[target.name] = value), target);
  };
  $("#questions").onclick = ({ target, detail }) => {
    if (detail > 1) return; // the second half of a double click lands on whichever question has moved under the pointer
    const index = cards().indexOf(target.closest(".question"));
    if (target.matches(".remove")) removeQuestion(index);
    else if (target.dataset.move) moveQuestion(index, Number(target.dataset.move));
  };
  addEventListener("resize", fitTextAreas);
  addEventListener("keydown", (event) => {
    if (event.key?.toLowerCase() !== "z" || !(event.metaKey || event.ctrlKey) || event.target === $("#key")) return;
    event.preventDefault();
    (event.shiftKey ? redo : undo)();
  });
}
