// From the form to a request, or to the problems that stand in the way.

const MAX_OPTIONS = 255;
const MAX_ID_LENGTH = 1024;

// Returns {request, problems}. A problem is {message, field, question}, where `question` is an index.
export function readForm({ state, isJson, questions }, model) {
  const problems = [];
  if (isJson) {
    try {
      JSON.parse(state);
    } catch (error) {
      problems.push({ field: "state", message: `The state is not valid JSON. ${error.message}` });
    }
  }
  if (!questions.length) problems.push({ field: "questions", message: "Add a question first." });
  const ids = questions.map(({ id }) => id.trim());
  const read = questions.map(({ type, instructions, options }, question) => {
    const refuse = (field, message) => problems.push({ field, question, message });
    const id = ids[question];
    if (type === "noul" && !instructions.trim()) refuse("instructions", "Write the question.");
    if (!id || ids.indexOf(id) < question) refuse("id", "Each question needs an id of its own.");
    if (id.length > MAX_ID_LENGTH) refuse("id", `An id can have ${MAX_ID_LENGTH.toLocaleString("en")} characters at most.`);
    const criteria = type === "noul" ? undefined : readOptions(type, options, (message) => refuse("options", message));
    return { id, type, instructions: instructions.trim(), criteria };
  });
  return { request: { model, state, isJson, questions: read }, problems };
}

// A score's levels as an array, or a choice's options as a Map from name to description.
function readOptions(type, text, refuse) {
  const lines = text.split("\n").map((line) => line.trim()).filter(Boolean);
  const entries = lines.map((line) => (type === "score" ? [line] : splitOption(line)));
  const noun = type === "score" ? "level" : "option";
  const alike = entries.map(([name]) => name.normalize().toLowerCase().replace(/\s+/g, " "));
  const repeated = alike.findIndex((name, index) => alike.indexOf(name) < index);
  if (alike.includes("")) refuse(`“${lines[alike.indexOf("")]}” has no name before its colon.`);
  else if (lines.length < 2) refuse(`Write at least two ${noun}s, each on a line of its own.`);
  else if (lines.length > MAX_OPTIONS) refuse(`There are ${lines.length} ${noun}s, and Kev takes ${MAX_OPTIONS} at most.`);
  else if (repeated >= 0) refuse(`The ${noun} “${entries[repeated][0]}” is there twice.`);
  return type === "score" ? lines : new Map(entries);
}

// The colon needs a space or the line's end beside it, so that "10:30" is a name.
function splitOption(line) {
  const colon = line.search(/^:|\s:|:\s|:$/);
  if (colon < 0) return [line, null];
  return [line.slice(0, colon).trim(), line.slice(line.indexOf(":", colon) + 1).trim() || null];
}

// The server's refusals, each by its field where it has one.
export function placeProblems(details, request) {
  return details.map(({ loc: [, part, id], msg: message }) => {
    const question = part === "questions" ? request.questions.findIndex((each) => each.id === id) : -1;
    if (question >= 0) return { field: "instructions", question, message };
    return { field: part === "state" ? "state" : "questions", message };
  });
}
