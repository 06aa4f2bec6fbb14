// Calls the servers of test_clients.py through the official SDK, and prints what came back as JSON.

import { writeFileSync } from "node:fs";
import { box, choice, image, noul, score, TypeSafeClient } from "@typesafe-ai/sdk";

const { state, keyed, rigged, hold } = JSON.parse(process.argv[2]);
const questions = {
  team: choice("Which team?", { billing: "Money", shipping: null }),
  urgent: noul("Is it urgent?", { true: "Today" }),
  mood: score("How upset?", ["calm", { level: "angry" }]),
};
const ticket = { state: "A ticket.", questions };
const png = image(new Uint8Array([0x89, 0x50, 0x4e, 0x47, 0x0d, 0x0a, 0x1a, 0x0a, 0, 0]));
const errorOf = (call) => call.then(() => "none", (error) => error.constructor.name);
const damaging = (url, options) => fetch(url, { ...options, body: new Uint8Array([0xff]) });

const client = new TypeSafeClient();
const impatient = new TypeSafeClient({ baseURL: rigged, retry: { maxRetries: 0 } });

// Of four long requests to a server whose passes are held, the one that comes back found the queue full.
async function overfill() {
  writeFileSync(hold, "");
  const leave = new AbortController();
  const calls = [..."abcd"].map((letter) => {
    return errorOf(impatient.systemOne({ state: letter + "7".repeat(4000), questions }, { signal: leave.signal }));
  });
  const first = await Promise.race(calls);
  leave.abort();
  return first;
}

const report = {
  answers: (await client.systemOne({ state, questions })).answers,
  models: (await client.models.list()).map(({ name }) => name),
  errors: {
    damaged: await errorOf(new TypeSafeClient({ fetch: damaging }).systemOne(ticket)),
    key: await errorOf(new TypeSafeClient({ baseURL: keyed }).systemOne(ticket)),
    origin: await errorOf(client.systemOne(ticket, { headers: { origin: "https://example.com" } })),
    release: await errorOf(client.systemOne({ ...ticket, model: "kev-27b" })),
    box: await errorOf(client.systemOne({ ...ticket, questions: { dog: box("Where?") } })),
    image: await errorOf(client.systemOne({ state: { png }, questions })),
    memory: await errorOf(impatient.systemOne(ticket)),
    busy: await overfill(),
  },
};
console.log(JSON.stringify(report));
