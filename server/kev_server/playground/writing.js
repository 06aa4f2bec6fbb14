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

export function asCurl(request, root, needsKey) {
  const word = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  return [
    `curl ${word(`${root}/v1/systemone`)}`,
    ...(needsKey ? ['-H "Authorization: Bearer $KEV_API_KEY"'] : []),
    "-H 'Content-Type: application/json'",
    `-d ${word(asJson(request))}`,
  ].join(" \\\n  ");
}

export function asPython({ model, state, isJson, questions }, root, needsKey) {
  const imports = [isJson && "import json\n", needsKey && "import os\n"].filter(Boolean).join("");
  const value = isJson ? `json.loads(r"""\n${state.trim()}\n""")` : quoted(state); // JSON never holds three quotes in a row
  return `${imports}from typesafe_sdk import TypeSafeClient  # pip install typesafe-sdk

client = TypeSafeClient(base_url=${quoted(root)}, api_key=${needsKey ? 'os.environ["KEV_API_KEY"]' : '"unused"'})
response = client.system_one(
    model=${quoted(model)},
    state=${value},
    questions=${questionsText(questions, "    ", "None")},
)
print(response.model_dump_json(indent=2))
`;
}
