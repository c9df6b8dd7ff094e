/** A host for process.test.ts: loads a model, prints the driver's pid, and never closes it. */

import { rejects, strictEqual } from "node:assert";
import { load } from "../src/index.js";

const [folder = "", mode] = process.argv.slice(2);
const model = await load(folder);

if (mode === "idle") {
  await model.chat("hi", { max_tokens: 2 });
  console.log(model.pid);
} else if (mode === "stuck") {
  process.kill(model.pid ?? Number.NaN, "SIGSTOP");
  await rejects(model.chat("hi", { signal: AbortSignal.timeout(50) }), { code: "aborted" });
  console.log(model.pid);
} else if (mode === "interrupt") {
  const { pid } = model;
  const stream = model.stream("hi", { temperature: 0 });
  process.on("SIGINT", () => stream.cancel());
  console.log(pid);
  await stream.result;
  const again = await model.chat("again", { temperature: 0, max_tokens: 1000, speculate: false });
  strictEqual(again.finish_reason, "length");
  strictEqual(model.pid, pid);
} else {
  await model.stream("hi", { temperature: 0 })[Symbol.asyncIterator]().next();
  console.log(model.pid);
  if (mode === "exit") process.exit();
  setInterval(() => {}, 1000);
}
