// The request form, and the JSON that it stands for.

const list = document.querySelector("#questions");
const stateField = document.querySelector("#state");
const jsonToggle = document.querySelector("#is-json");
const HINTS = {
  choice: "Options, one per line: a name, or name: description",
  score: "Levels, one per line, lowest first",
};

const field = (card, name) => card.querySelector(`[name="${name}"]`);

export function fill({ state, isJson = false, questions }) {
  stateField.value = state;
  jsonToggle.checked = isJson;
  list.replaceChildren();
  questions.forEach(addQuestion);
  refresh();
}

export function addBlankQuestion(type) {
  const taken = [...list.children].map((card) => field(card, "id").value);
  let number = taken.length + 1;
  while (taken.includes(`q${number}`)) number += 1;
  addQuestion({ id: `q${number}`, type });
  changed();
  field(list.lastElementChild, "instructions").focus();
}

function addQuestion(question) {
  const card = document.querySelector("#question-template").content.firstElementChild.cloneNode(true);
  for (const [name, value] of Object.entries(question)) field(card, name).value = value;
  card.querySelector(".remove").onclick = () => {
    const neighbour = card.nextElementSibling ?? card.previousElementSibling;
    (neighbour ? field(neighbour, "instructions") : document.querySelector("[data-add]")).focus();
    card.remove();
    changed();
  };
  list.append(card);
}

function changed() {
  list.dispatchEvent(new Event("input", { bubbles: true }));
}

// Show the fields that each type needs, each as tall as its text.
export function refresh() {
  for (const card of list.children) {
    const hint = HINTS[field(card, "type").value];
    card.querySelector(".options").hidden = !hint;
    card.querySelector(".options span").textContent = hint;
  }
  const { scrollY } = window;
  for (const area of document.querySelectorAll("textarea")) {
    area.style.height = "auto";
    area.style.height = `${area.scrollHeight + area.offsetHeight - area.clientHeight}px`;
  }
  window.scrollTo({ top: scrollY });
}

// The form as {state, isJson, questions}. If it is not a valid request, this focuses the field at fault and throws.
export function read() {
  if (jsonToggle.checked) {
    try {
      JSON.parse(stateField.value);
    } catch (error) {
      refuse(stateField, `The state is not valid JSON. ${error.message}`);
    }
  }
  const questions = [];
  for (const card of list.children) {
    const question = readQuestion(card);
    if (!question.id || questions.some(({ id }) => id === question.id)) {
      refuse(field(card, "id"), "Each question needs an id of its own.");
    }
    questions.push(question);
  }
  if (!questions.length) refuse(document.querySelector("[data-add]"), "Add a question first.");
  return { state: stateField.value, isJson: jsonToggle.checked, questions };
}

function readQuestion(card) {
  const [id, type, instructions] = ["id", "type", "instructions"].map((name) => field(card, name).value.trim());
  const lines = field(card, "options").value.split("\n").map((line) => line.trim()).filter(Boolean);
  if (type === "noul") {
    if (!instructions) refuse(field(card, "instructions"), `Write the question for “${id}”.`);
    return { id, type, instructions };
  }
  if (!lines.length) refuse(field(card, "options"), `“${id}” needs its ${type === "score" ? "levels" : "options"}.`);
  if (type === "score") return { id, type, instructions, criteria: lines };
  const criteria = new Map();
  for (const line of lines) {
    const [name, ...description] = line.split(": ");
    if (criteria.has(name)) refuse(field(card, "options"), `“${id}” has the option “${name}” twice.`);
    criteria.set(name, description.join(": ") || null);
  }
  return { id, type, instructions, criteria };
}

function refuse(element, message) {
  element.focus();
  throw new Error(message);
}
