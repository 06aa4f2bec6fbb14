// Answers as cards with bars. Text only ever goes in through textContent.

const copyOf = (template) => document.querySelector(template).content.firstElementChild.cloneNode(true);
const percent = (probability) => `${(probability * 100).toFixed(1)}%`;

// `permute` asks the server for this question in several option orders.
export function answerCard(question, answer, permute) {
  const card = copyOf("#answer-template");
  const options = optionsOf(question, answer);
  const winner = options.find(([name]) => name === answer.choice) ?? options.reduce((a, b) => (b[1] > a[1] ? b : a));
  const notes = [];
  if (answer.type === "score") notes.push(`score ${answer.score.toFixed(2)} of ${options.length - 1}`);
  if (answer.type !== "noul") notes.push(`confidence ${answer.confidence.toFixed(2)}`);

  card.querySelector("h3").textContent = question.instructions || question.id;
  card.querySelector(".verdict").textContent = winner[0];
  card.querySelector(".confidence").textContent = notes.join(" · ");
  card.querySelector(".bars").append(...options.map((option) => bar(...option, option === winner)));
  if (answer.type === "choice" && options.length > 1) {
    card.querySelector(".order").hidden = false;
    card.querySelector(".order button").onclick = () => checkOrder(card, options, permute);
  }
  return card;
}

// [label, probability] in the order asked.
function optionsOf({ type, criteria }, answer) {
  if (type === "noul") return [["yes", answer.noul], ["no", 1 - answer.noul]];
  if (type === "score") return criteria.map((level, index) => [level, answer.probabilities[index]]);
  return [...criteria.keys()].map((name) => [name, answer.probabilities[name]]);
}

function bar(label, probability, isWinner) {
  const row = copyOf("#bar-template");
  row.classList.toggle("winner", isWinner);
  row.querySelector(".label").textContent = label;
  row.querySelector(".fill").style.width = percent(probability);
  row.querySelector(".value").textContent = percent(probability);
  return row;
}

async function checkOrder(card, options, permute) {
  const note = card.querySelector(".order span");
  const say = (className, textContent) => Object.assign(note, { className, textContent });
  say("muted", "Shuffling…");
  try {
    const { runs, spread, argmax_stable: stable } = await permute();
    card.querySelectorAll(".range").forEach((range, index) => {
      const [name] = options[index];
      range.hidden = false;
      range.style.left = percent(Math.min(...runs.map((run) => run.probabilities[name])));
      range.style.width = percent(spread[name]);
    });
    const moved = `Probabilities moved by up to ${(Math.max(...Object.values(spread)) * 100).toFixed(1)} points.`;
    const winners = [...new Set(runs.map((run) => run.choice))].join(", ");
    if (stable) say("good", `The same answer in ${runs.length} shuffles. ${moved}`);
    else say("warn", `The answer depends on the order: ${winners}. ${moved}`);
  } catch (error) {
    say("bad", error.message);
  }
}
