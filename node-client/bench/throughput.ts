/**
 * Token throughput through the client, against a reader that only looks for the end of the reply.
 * The model is tiny, so that the client's share of the work is as large as it gets.
 *
 *     npm run bench -- [ROUNDS]
 */

import { spawn } from "node:child_process";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { buildTinyModel, python } from "../scripts/checkout.js";
import { load } from "../src/index.js";

const ROUNDS = Number(process.argv[2] ?? 100);
const TARGET = 0.97;
// The quantiles that bound a median with 95% confidence, whatever the distribution.
const INTERVAL = [-0.98, 0.98].map((width) => 0.5 + width / Math.sqrt(ROUNDS));
const WORKLOADS = [
  { streams: 1, max_tokens: 48 },
  { streams: 8, max_tokens: 16 },
];

const scratch = mkdtempSync(join(tmpdir(), "mlx-driver-bench-"));
const folder = buildTinyModel("llama", scratch);
await using model = await load(folder, { python });
const raw = spawn(python, ["-m", "mlx_driver", folder], { stdio: ["pipe", "pipe", "ignore"] });

type Options = { temperature: number; max_tokens: number; speculate: boolean };

function throughPipe(prompts: string[], options: Options): Promise<void> {
  return new Promise((resolve) => {
    let open = prompts.length;
    let unfinished = "";
    const read = (chunk: Buffer) => {
      const frames = (unfinished + chunk.toString("latin1")).split("\0");
      unfinished = frames.pop() ?? "";
      open -= frames.filter((frame) => frame.includes('"finish_reason":"length"')).length;
      if (open > 0) return;
      raw.stdout.off("data", read);
      resolve();
    };
    raw.stdout.on("data", read);
    for (const [id, content] of prompts.entries()) {
      const messages = [{ role: "user", content }];
      raw.stdin.write(`${JSON.stringify({ id, method: "chat", messages, options })}\n`);
    }
  });
}

async function throughClient(prompts: string[], options: Options): Promise<void> {
  await Promise.all(
    prompts.map(async (prompt) => {
      let length = 0;
      for await (const text of model.stream(prompt, options)) length += text.length;
      if (length !== options.max_tokens) throw new Error(`got ${length} tokens`);
    }),
  );
}

const quantile = (values: number[], at: number) =>
  values.toSorted((a, b) => a - b)[Math.round(at * (values.length - 1))] ?? Number.NaN;

const table = [];
for (const { streams, max_tokens } of WORKLOADS) {
  const options = { temperature: 0, max_tokens, speculate: false };
  const prompts = Array.from({ length: streams }, (_, n) => `prompt ${n}`);
  const pipe = { run: throughPipe, rates: [] as number[] };
  const client = { run: throughClient, rates: [] as number[] };
  // Round 0 warms both up. The order alternates, so that neither always follows the other.
  for (let round = 0; round <= ROUNDS; round++) {
    for (const { run, rates } of round % 2 ? [pipe, client] : [client, pipe]) {
      const start = performance.now();
      await run(prompts, options);
      if (round > 0) rates.push((1000 * streams * max_tokens) / (performance.now() - start));
    }
  }
  const ratios = client.rates.map((rate, round) => rate / (pipe.rates[round] ?? Number.NaN));
  if (!(quantile(ratios, 0.5) >= TARGET)) process.exitCode = 1;
  table.push({
    streams,
    "pipe tok/s": Math.round(quantile(pipe.rates, 0.5)),
    "client tok/s": Math.round(quantile(client.rates, 0.5)),
    "median ratio": quantile(ratios, 0.5).toFixed(3),
    "95% interval": INTERVAL.map((at) => quantile(ratios, at).toFixed(3)).join(" to "),
  });
}
console.table(table);
raw.stdin.end();
rmSync(scratch, { recursive: true });
