// A request as JSON, as a curl command and as a Python program.
//
// The text is put together by hand because JavaScript objects move keys such as "2" to the front, and its numbers
// lose the ".0" of 1.0. Either would change what the model reads.

const quoted = JSON.stringify;

function criteriaText(criteria, nothing) {
  if (Array.isArray(criteria)) return `[${criteria.map((level) => quoted(level)).join(", ")}]`;
  return `{${[...criteria].map(([name, text]) => `${quoted(name)}: ${text ? quoted(text) : nothing}`).join(", ")}}`;
}

// One line a question. It is Python as well as JSON, but for the word for nothing.
function questionsText(questions, indent, nothing) {
  const lines = questions.map(({ id, type, instructions, criteria }) => {
    const options = criteria ? `, "criteria": ${criteriaText(criteria, nothing)}` : "";
    return `${indent}${indent}${quoted(id)}: {"type": "${type}", "instructions": ${quoted(instructions)}${options}}`;
  });
  return `{\n${lines.join(",\n")}\n${indent}}`;
}

export function asJson({ model, state, isJson, questions }) {
  return `{
  "model": ${quoted(model)},
  "state": ${isJson ? state.trim() : quoted(state)},
  "questions": ${questionsText(questions, "  ", "null")}
}`;
}

export const KEY_NOTE = "Set KEV_API_KEY to the key of this server first.";

// The body goes in on standard input, since an argument's length is limited. No line of JSON is a bare word.
export function asCurl(request, root, needsKey) {
  const command = [
    `curl '${root.replaceAll("'", "%27")}/v1/systemone'`,
    // An interactive zsh reads no comments, so the note is the shell's message for a variable that is not set.
    ...(needsKey ? [`-H "Authorization: Bearer \${KEV_API_KEY:?${KEY_NOTE}}"`] : []),
    "-H 'Content-Type: application/json'",
    "--data-binary @- <<'REQUEST'",
  ];
  return `${command.join(" \\\n  ")}\n${asJson(request)}\nREQUEST\n`;
}

// The SDK takes no null, number or boolean as a state. This sends the text that Kev would read for each.
function pythonState(state, isJson) {
  if (!isJson) return quoted(state);
  const value = JSON.parse(state);
  const loaded = `json.loads(r"""\n${state.trim()}\n""")`; // JSON never holds three quotes in a row
  if (value === null) return '""';
  return ["number", "boolean"].includes(typeof value) ? `str(${loaded})` : loaded;
}

export function asPython({ model, state, isJson, questions }, root, needsKey) {
  const imports = [isJson && "import json\n", needsKey && "import os\n"].filter(Boolean).join("");
  return `${imports}from typesafe_sdk import TypeSafeClient  # pip install typesafe-sdk

${needsKey ? `# ${KEY_NOTE}\n` : ""}client = TypeSafeClient(
    base_url=${quoted(root)},
    api_key=${needsKey ? 'os.environ["KEV_API_KEY"]' : '"unused"'},
    timeout=600,  # a long state needs more than the default 10 s
)
response = client.system_one(
    model=${quoted(model)},
    state=${pythonState(state, isJson)},
    questions=${questionsText(questions, "    ", "None")},
)
print(response.model_dump_json(indent=2))
`;
}
