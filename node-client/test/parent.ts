/** A host for process.test.ts: loads a model, prints the driver's pid, and never closes it. */

import { load } from "../src/index.js";

const [folder = "", mode] = process.argv.slice(2);
const model = await load(folder);

if (mode === "idle") {
  await model.chat("hi", { max_tokens: 2 });
  console.log(model.pid);
} else if (mode === "interrupt") {
  process.on("SIGINT", () => {});
  console.log(model.pid);
  await model.chat("hi", { temperature: 0, max_tokens: 300 });
} else {
  await model.stream("hi", { temperature: 0 })[Symbol.asyncIterator]().next();
  console.log(model.pid);
  if (mode === "exit") process.exit();
  setInterval(() => {}, 1000);
}
