/** The Node client as a peer: PYTHON MODEL [CACHE_DIR]. Asks on stdin, answers on stdout. */

import { createInterface } from "node:readline";
import { load, type Model } from "../../node-client/src/index.js";

type Ask = Parameters<Model["stream"]>;

const [python, name = "", cache_dir] = process.argv.slice(2);
let model = await load(name, { python, cache_dir });

async function answer(ask: Ask) {
  const start = performance.now();
  const seconds = () => (performance.now() - start) / 1000;
  const stream = model.stream(...ask);
  let first: number | undefined;
  for await (const _ of stream) first ??= seconds();
  const { text, usage } = await stream.result;
  const last = seconds();
  const { prompt_tokens, cached_tokens, generation_tokens: generated } = usage;
  return { text, first: first ?? last, last, prompt_tokens, cached_tokens, generated };
}

process.stdout.write("\0");
for await (const line of createInterface({ input: process.stdin })) {
  const request: Ask[] | "restart" = JSON.parse(line);
  if (request === "restart") {
    await model.close();
    model = await load(name, { python, cache_dir });
  }
  const answers = request === "restart" ? [] : await Promise.all(request.map(answer));
  process.stdout.write(`${JSON.stringify(answers)}\0`);
}
await model.close();
