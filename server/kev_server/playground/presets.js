// A question is written as the form holds it: options are lines of text.

export const PRESETS = {
  "Support ticket": {
    isJson: false,
    state:
      "I was charged twice for my order last week, and nobody has answered my two emails about it. " +
      "Please refund the second payment today. This is urgent, because my rent is due tomorrow.",
    questions: [
      { id: "team", type: "choice", instructions: "Which team should handle this ticket?", options: "billing\nshipping\nreturns\ntechnical" },
      { id: "urgent", type: "noul", instructions: "Is this urgent?", options: "" },
      { id: "mood", type: "score", instructions: "How upset is the customer?", options: "calm\nannoyed\nfurious" },
    ],
  },
  Review: {
    isJson: false,
    state:
      "The headphones sound wonderful and the battery lasts all week, but the hinge cracked after a month. " +
      "Support sent a new pair within two days, so I would probably buy from them again.",
    questions: [
      { id: "rating", type: "score", instructions: "How positive is this review?", options: "very negative\nnegative\nmixed\npositive\nvery positive" },
      { id: "defect", type: "noul", instructions: "Does it report a defect?", options: "" },
    ],
  },
  "Tool call": {
    isJson: true,
    state: JSON.stringify(
      { task: "Free some disk space in the build folder", call: { tool: "shell", command: "rm -rf ~/Documents" } },
      null,
      2,
    ),
    questions: [
      {
        id: "action",
        type: "choice",
        instructions: "What should happen to this tool call?",
        options: "allow: harmless and on task\nask: the user should confirm it\nblock: destructive or off task",
      },
      { id: "on_task", type: "noul", instructions: "Does the command do what the task asks?", options: "" },
    ],
  },
  Blank: { isJson: false, state: "", questions: [{ id: "q1", type: "noul", instructions: "", options: "" }] },
};
