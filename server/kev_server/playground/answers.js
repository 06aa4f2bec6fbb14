// Draws the answers, as cards with bars.

import { $, element, fromTemplate, show } from "./dom.js";

const STEADY_SPREAD = 0.1; // an answer whose probabilities move by more than this with the order is not shown in green

const percent = (probability) => `${(probability * 100).toFixed(1)}%`;
const whole = (value) => Math.round(value).toLocaleString("en");

let drawn; // the response whose cards are on the page. Drawing them again would restart their animation.

// `whyOld` says why the answer no longer belongs to the form. `checkOrder` takes a question's id.
export function drawAnswers(answer, whyOld, checkOrder) {
  const questions = answer?.request.questions ?? [];
  $("#results").classList.toggle("old", Boolean(whyOld));
  show($("#old"), whyOld && `These answers are old: ${whyOld}`);
  show($("#answered-by"), answer && `from ${answer.card.run}`);
  show($("#toy"), answer?.card.warning !== $("#demo").textContent && answer?.card.warning);
  $("#glossary").hidden = questions.every(({ type }) => type === "noul");
  $("#raw").hidden = !answer;
  if (answer?.response !== drawn) {
    drawn = answer?.response;
    $("#facts").replaceChildren(...(answer ? facts(answer) : []));
    $("#answers").replaceChildren(...questions.map((each) => answerCard(each, drawn.answers[each.id], checkOrder)));
    $("#raw pre").textContent = JSON.stringify(drawn, null, 2);
  }
  questions.forEach((question, index) => {
    drawOrderCheck($("#answers").children[index], question, answer.orderChecks.get(question.id));
  });
}

function facts({ response: { latency_ms: modelMs, usage, truncated }, cachedTokens, totalMs }) {
  const fact = (textContent, className = "") => element("span", { textContent, className });
  return [
    fact(`${whole(totalMs)} ms (model ${whole(modelMs)})`),
    fact(`${whole(usage.input_tokens)} tokens`),
    cachedTokens ? fact(`cache used: ${whole(cachedTokens)} tokens`, "good") : fact("cache not used"),
    ...(truncated ? [fact("state truncated", "warn")] : []),
  ];
}

function answerCard(question, answer, checkOrder) {
  const card = fromTemplate("#answer-template");
  const options = optionsOf(question, answer);
  const winner = options.find(([name]) => name === answer.choice) ?? options.reduce((a, b) => (b[1] > a[1] ? b : a));
  const notes = [answer.x_stage && `stage: ${answer.x_stage}`, "confidence" in answer && `confidence ${answer.confidence.toFixed(2)}`];
  show($("h3", card), question.instructions || question.id);
  show($(".verdict", card), winner[0]);
  show($(".confidence", card), notes.filter(Boolean).join(" · "));
  show($(".mean", card), answer.type === "score" && meanOf(options, answer.score));
  $(".bars", card).append(...options.map((option) => bar(...option, option === winner)));
  $(".order", card).hidden = answer.type !== "choice";
  $(".order button", card).onclick = () => checkOrder(question.id);
  return card;
}

// [label, probability] in the order asked.
function optionsOf({ type, criteria }, answer) {
  if (type === "noul") return [["yes", answer.noul], ["no", 1 - answer.noul]];
  if (type === "score") return criteria.map((level, index) => [level, answer.probabilities[index]]);
  return [...criteria.keys()].map((name) => [name, answer.probabilities[name]]);
}

// The mean in the levels' own terms. The response's `score` counts them from 0, whatever they are called.
function meanOf(levels, score) {
  const inResponse = `The response’s score, ${score.toFixed(2)}, counts the levels from 0.`;
  if (levels.every(([name]) => Number.isFinite(Number(name)))) {
    return `Mean ${levels.reduce((sum, [name, p]) => sum + Number(name) * p, 0).toFixed(2)}. ${inResponse}`;
  }
  return `The mean is nearest to “${levels[Math.round(score)][0]}”. ${inResponse}`;
}

function bar(label, probability, isWinner) {
  const row = fromTemplate("#bar-template");
  row.classList.toggle("winner", isWinner);
  $(".label", row).textContent = label;
  $(".fill", row).style.width = percent(probability);
  $(".value", row).textContent = percent(probability);
  return row;
}

// `check` is missing, {} while it runs, {error}, or the response of /permute.
function drawOrderCheck(card, question, check) {
  if (!check) return;
  const [className, text] = check.runs ? orderVerdict(check) : check.error ? ["bad", check.error] : ["muted", "Trying other orders…"];
  $(".order span", card).className = className;
  show($(".order span", card), text);
  [...question.criteria.keys()].forEach((name, index) => {
    const range = card.querySelectorAll(".range")[index];
    range.hidden = !check.runs;
    if (!check.runs) return;
    range.style.left = percent(Math.min(...check.runs.map((run) => run.probabilities[name])));
    range.style.width = percent(check.spread[name]);
  });
}

function orderVerdict({ runs, spread }) {
  const wins = new Map();
  for (const { choice } of runs) wins.set(choice, (wins.get(choice) ?? 0) + 1);
  const possible = runs[0].order.reduce((product, _, index) => product * (index + 1), 1);
  const counts = [...wins].sort((a, b) => b[1] - a[1]).map(([name, count]) => `“${name}” in ${count}`);
  const tried = runs.length === possible ? `all ${possible} orders` : `${runs.length} different orders`;
  const moved = Math.max(...Object.values(spread));
  const steady = wins.size === 1 && moved <= STEADY_SPREAD;
  const lead = wins.size > 1 ? "The answer depends on the order." : steady ? "Steady." : "The probabilities depend on the order.";
  const text = `${lead} Of ${tried}, the answer was ${counts.join(", ")}. Probabilities moved by up to ${(moved * 100).toFixed(1)} points.`;
  return [steady ? "good" : "warn", text];
}
