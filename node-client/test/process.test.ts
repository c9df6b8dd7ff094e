import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdirSync, readFileSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, onTestFinished, test } from "vitest";
import { client, python } from "../scripts/checkout.js";
import { Backoff } from "../src/backoff.js";
import { type LoadOptions, load } from "../src/index.js";
import {
  collect,
  ENDLESS,
  eventually,
  failure,
  greedy,
  isRunning,
  llama,
  newFolder,
  run,
  script,
} from "./support.js";

describe("starting", () => {
  test("a failed load reports the driver's own message", async () => {
    const missing = join(newFolder(), "no-such-model");
    const error = await failure(load(missing));
    expect(error.code).toBe("load_failed");
    expect(error.message).toContain(missing);
  });

  test.each([
    ["--cache-memory", { cache_memory: "plenty" }, "load_failed"],
    ["/no/such/python", { python: "/no/such/python" }, "load_failed"],
    ["cacheDir", { cacheDir: "x" }, "invalid_request"],
  ])("a bad option is named: %s", async (name, options, code) => {
    const error = await failure(load(llama, options as LoadOptions));
    expect(error.message).toContain(name);
    expect(error.code).toBe(code);
  });

  test("flags reach the driver, and the working folder cannot confuse it", async () => {
    const before = process.cwd();
    onTestFinished(() => process.chdir(before));
    process.chdir(newFolder());
    writeFileSync("msgspec.py", "raise SystemExit('imported from the working folder')");
    symlinkSync(llama, "run");
    await using model = await load("run", { cache_memory: "3M", text_only: true, adapter: null });
    expect((await model.stats()).cache.memory.limit).toBe(3 << 20);
  });

  test("Python comes from the option, the variable, a venv with the driver, then uv", async () => {
    const folder = newFolder();
    const announce = (name: string) => script(folder, name, `echo I am ${name} >&2; exit 1`);
    const venv = (name: string, probeStatus: number) => {
      mkdirSync(join(folder, name, "bin"), { recursive: true });
      const body = `[ $# = 2 ] && exit ${probeStatus}; echo I am ${name} >&2; exit 1`;
      script(join(folder, name, "bin"), "python", body);
      return join(folder, name);
    };
    const chosen = async (options: LoadOptions) => (await failure(load(llama, options))).message;
    const env = { MLX_DRIVER_PYTHON: announce("variable"), VIRTUAL_ENV: venv("venv", 0) };

    expect(await chosen({ env, python: announce("option") })).toContain("I am option");
    expect(await chosen({ env })).toContain("I am variable");
    expect(await chosen({ env: { ...env, MLX_DRIVER_PYTHON: undefined } })).toContain("I am venv");
    const foreign = { MLX_DRIVER_PYTHON: undefined, VIRTUAL_ENV: venv("other", 1), PATH: folder };
    expect(await chosen({ env: foreign })).toContain("set MLX_DRIVER_PYTHON");
  });

  test("an aborted load leaves no driver behind", async () => {
    const folder = newFolder();
    const wrapper = script(folder, "python", `echo $$ >'${folder}/pid'; exec '${python}' "$@"`);
    const controller = new AbortController();
    const options = { signal: controller.signal, onProgress: () => controller.abort() };
    expect((await failure(load(llama, { ...options, python: wrapper }))).code).toBe("aborted");
    await eventually(() => isRunning(Number(readFileSync(join(folder, "pid"))))).toBe(false);
  });
});

describe("ending", () => {
  test("close rejects pending and later calls, and waits for the driver", async () => {
    const model = await load(llama);
    const { pid } = model;
    expect(await isRunning(pid)).toBe(true);
    const stream = model.stream("hi", ENDLESS);
    await stream.events().next();
    await Promise.all([model.close(), model.close()]);
    expect(await isRunning(pid)).toBe(false);
    expect((await failure(stream.result)).code).toBe("closed");
    expect((await failure(model.stats())).code).toBe("closed");
  });

  test("kill -9 rejects every pending call with the stderr tail, and the next call restarts", async () => {
    const noisy = script(newFolder(), "python", `echo last words >&2; exec '${python}' "$@"`);
    const log: string[] = [];
    await using model = await load(llama, { python: noisy, onLog: (line) => log.push(line) });
    const { pid = Number.NaN } = model;
    const waiting = failure(model.chat("other", ENDLESS));
    const stream = model.stream("hi", ENDLESS);
    const first = await stream[Symbol.asyncIterator]().next();
    const looping = failure(collect(model.stream("third", ENDLESS)));
    process.kill(pid, "SIGKILL");

    const cut = await failure(stream.result);
    for (const error of [cut, await waiting, await looping]) {
      expect(error.code).toBe("crashed");
      expect(error.message).toMatch(/SIGKILL\n.*last words/s);
    }
    expect(cut.partial?.text.startsWith(first.value ?? "\0")).toBe(true);

    const [again] = await Promise.all([model.chat("hi", greedy(1)), model.stats()]);
    expect(again.text).toBe(cut.partial?.text[0]);
    expect(model.pid).not.toBe(pid);
    expect(log.filter((line) => line === "last words")).toHaveLength(2);
  });

  test("a restart that fails is reported, and a later call tries again", async () => {
    const folder = newFolder();
    const working = `exec '${python}' "$@"`;
    await using model = await load(llama, { python: script(folder, "python", working) });
    script(folder, "python", "echo out of order >&2; exit 3");
    process.kill(model.pid ?? Number.NaN, "SIGKILL");
    await eventually(() => model.pid).toBeUndefined();
    expect((await failure(model.stats())).message).toContain("out of order");
    script(folder, "python", working);
    expect((await model.chat("hi", greedy(2))).text).toHaveLength(2);
  });

  test("the wait before a restart doubles up to a cap, until a driver lives long", () => {
    const backoff = new Backoff();
    expect(backoff.wait(0)).toBe(0);
    const waits = [...Array(9).fill(10), 3_600_000].map((uptime) => {
      backoff.record(uptime, 0);
      return backoff.wait(0);
    });
    expect(waits).toEqual([250, 500, 1000, 2000, 4000, 8000, 16_000, 30_000, 30_000, 250]);
    expect(backoff.wait(200)).toBe(50);
  });
});

describe("no driver outlives its parent", () => {
  async function startParent(mode: string) {
    const args = ["--import", "tsx", "test/parent.ts", llama, mode];
    const stdio = ["ignore", "pipe", "inherit"] as ["ignore", "pipe", "inherit"];
    const parent = spawn(process.execPath, args, { cwd: client, stdio, detached: true });
    onTestFinished(() => void parent.kill("SIGKILL"));
    const exit = once(parent, "exit");
    const [line] = await once(parent.stdout, "data");
    return { parent, exit, driver: Number.parseInt(line, 10) };
  }

  test.each(["idle", "exit"])("one that ends by itself: %s", async (mode) => {
    const { exit, driver } = await startParent(mode);
    expect(await exit).toEqual([0, null]);
    await eventually(() => isRunning(driver)).toBe(false);
  });

  test("one whose only call to a stuck driver was aborted", async () => {
    const { exit, driver } = await startParent("stuck");
    expect(await exit).toEqual([0, null]);
    // The system may have woken it already, as a stopped orphan.
    await run("kill", ["-CONT", String(driver)]).catch(() => {});
    await eventually(() => isRunning(driver)).toBe(false);
  });

  test("one that is killed in mid-stream", async () => {
    const { parent, driver } = await startParent("wait");
    expect(await isRunning(driver)).toBe(true);
    parent.kill("SIGKILL");
    await eventually(() => isRunning(driver)).toBe(false);
  });

  test("but a Ctrl-C that the parent handles does not reach the driver", async () => {
    const { parent, exit } = await startParent("interrupt");
    process.kill(-(parent.pid ?? Number.NaN), "SIGINT");
    expect(await exit).toEqual([0, null]);
  });
});
