/**
 * Token throughput through the client, against a reader that only looks for the end of the reply.
 * The model is tiny, so that the client's share of the work is as large as it gets. Two processes
 * of the same driver differ by a few percent, so the comparison is repeated on fresh pairs.
 *
 *     npm run bench -- [PAIRS]
 */

import { type ChildProcessWithoutNullStreams, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { buildTinyModel, python } from "../scripts/checkout.js";
import { load, type Model } from "../src/index.js";

const PAIRS = Number(process.argv[2] ?? 9);
const WARM_UP_ROUNDS = 5;
const ROUNDS = 25;
const TARGET = 0.97;
const WORKLOADS = [
  { streams: 1, max_tokens: 256 },
  { streams: 8, max_tokens: 48 },
];

type Options = { temperature: number; max_tokens: number; speculate: boolean };
type Driver = ChildProcessWithoutNullStreams;

function throughPipe(driver: Driver, prompts: string[], options: Options): Promise<void> {
  return new Promise((resolve) => {
    let open = prompts.length;
    let unfinished = "";
    const read = (chunk: Buffer) => {
      const frames = (unfinished + chunk.toString("latin1")).split("\0");
      unfinished = frames.pop() ?? "";
      open -= frames.filter((frame) => frame.includes('"finish_reason":"length"')).length;
      if (open > 0) return;
      driver.stdout.off("data", read);
      resolve();
    };
    driver.stdout.on("data", read);
    for (const [id, content] of prompts.entries()) {
      const messages = [{ role: "user", content }];
      driver.stdin.write(`${JSON.stringify({ id, method: "chat", messages, options })}\n`);
    }
  });
}

async function throughClient(model: Model, prompts: string[], options: Options): Promise<void> {
  await Promise.all(
    prompts.map(async (prompt) => {
      let length = 0;
      for await (const text of model.stream(prompt, options)) length += text.length;
      if (length !== options.max_tokens) throw new Error(`got ${length} tokens`);
    }),
  );
}

const median = (values: number[]) =>
  values.toSorted((a, b) => a - b)[values.length >> 1] ?? Number.NaN;

async function compare(driver: Driver, model: Model, streams: number, max_tokens: number) {
  const options = { temperature: 0, max_tokens, speculate: false };
  const prompts = Array.from({ length: streams }, (_, n) => `prompt ${n}`);
  const pipe = { run: () => throughPipe(driver, prompts, options), rates: [] as number[] };
  const client = { run: () => throughClient(model, prompts, options), rates: [] as number[] };
  for (let round = -WARM_UP_ROUNDS; round < ROUNDS; round++) {
    // The order alternates, so that neither always follows the other.
    for (const { run, rates } of round % 2 ? [pipe, client] : [client, pipe]) {
      const start = performance.now();
      await run();
      if (round >= 0) rates.push((1000 * streams * max_tokens) / (performance.now() - start));
    }
  }
  const ratios = client.rates.map((rate, round) => rate / (pipe.rates[round] ?? Number.NaN));
  return { streams, pipe: median(pipe.rates), client: median(client.rates), ratio: median(ratios) };
}

const scratch = mkdtempSync(join(tmpdir(), "mlx-driver-bench-"));
const folder = buildTinyModel("llama", scratch);
const results: Awaited<ReturnType<typeof compare>>[] = [];
for (let pair = 0; pair < PAIRS; pair++) {
  const driver = spawn(python, ["-m", "mlx_driver", folder]);
  driver.stderr.resume();
  await using model = await load(folder, { python });
  for (const { streams, max_tokens } of WORKLOADS) {
    results.push(await compare(driver, model, streams, max_tokens));
  }
  driver.stdin.end();
  await once(driver, "exit");
}
rmSync(scratch, { recursive: true });

console.table(
  WORKLOADS.map(({ streams }) => {
    const pairs = results.filter((result) => result.streams === streams);
    const ratios = pairs.map(({ ratio }) => ratio);
    if (!(median(ratios) >= TARGET)) process.exitCode = 1;
    return {
      streams,
      "pipe tok/s": Math.round(median(pairs.map(({ pipe }) => pipe))),
      "client tok/s": Math.round(median(pairs.map(({ client }) => client))),
      "median ratio": median(ratios).toFixed(3),
      "each pair": ratios.map((ratio) => ratio.toFixed(3)).join(" "),
    };
  }),
);
