import { execFile } from "node:child_process";
import { mkdtempSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import { afterAll, beforeAll, expect, inject } from "vitest";
import { root } from "../scripts/checkout.js";
import { DriverError, type LoadOptions, load, type Model } from "../src/index.js";

export const { llama, vlm } = inject("folders");
export const PICTURE = join(root, "examples/circle.png");
/** A tiny model's greedy reply depends on the whole prompt, and ends only at max_tokens. */
export const greedy = (max_tokens: number) => ({ temperature: 0, max_tokens });
/** Long enough that no test can see it end by itself. */
export const ENDLESS = greedy(30_000);
/** Under a grammar a model may reason first, and a tiny one would never stop. */
export const BRIEF = { max_reasoning_tokens: 0, max_tokens: 200 };

export const run = promisify(execFile);
export const newFolder = () => mkdtempSync(join(inject("folders").scratch, "folder "));

/** One driver for a file or a describe block. */
export function shared(name: string, options?: LoadOptions): () => Model {
  let model: Model;
  beforeAll(async () => {
    model = await load(name, options);
  });
  afterAll(() => model?.close());
  return () => model;
}

export function script(folder: string, name: string, body: string): string {
  const path = join(folder, name);
  writeFileSync(path, `#!/bin/sh\n${body}\n`, { mode: 0o755 });
  return path;
}

export async function failure(work: Promise<unknown>): Promise<DriverError> {
  const error = await work.then(
    () => "no error",
    (reason) => reason,
  );
  expect(error).toBeInstanceOf(DriverError);
  return error;
}

export async function collect<T>(items: AsyncIterable<T>): Promise<T[]> {
  const all: T[] = [];
  for await (const item of items) all.push(item);
  return all;
}

export const eventually = <T>(read: () => T) => expect.poll(read, { timeout: 30_000 });

export const untilIdle = (model: Model) =>
  eventually(async () => (await model.stats()).queue).toEqual({ running: 0, waiting: 0 });

/** A zombie is dead too: a container's first process may never reap an orphan. */
export const isRunning = (pid: number | undefined) =>
  run("ps", ["-o", "stat=", "-p", String(pid)]).then(
    ({ stdout }) => !stdout.trim().startsWith("Z"),
    (error) => (error.code === 1 && !error.stderr ? false : Promise.reject(error)),
  );
