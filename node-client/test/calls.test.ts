import { copyFileSync, existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { describe, expect, onTestFinished, test } from "vitest";
import { type GenerateOptions, load, type Message, type Progress } from "../src/index.js";
import { collect, failure, greedy, llama, newFolder, PICTURE, shared, vlm } from "./support.js";

const model = shared(llama);

test("stream, its result and chat give the same reply", async () => {
  const stream = model().stream("hello", greedy(24));
  const text = (await collect(stream)).join("");
  expect(text).toHaveLength(24);
  expect(await stream.result).toMatchObject({ text, finish_reason: "length" });
  expect(await model().chat([{ role: "user", content: "hello" }], greedy(24))).toMatchObject({
    text,
    message: { role: "assistant", content: text },
    usage: { generation_tokens: 24 },
  });
});

test("a reply appended to the history is reused by the next turn", async () => {
  const history: Message[] = [{ role: "user", content: "first question" }];
  const { message, usage } = await model().chat(history, greedy(20));
  history.push(message, { role: "user", content: "second" });
  const next = await model().chat(history, greedy(4));
  expect(next.usage.cached_tokens).toBeGreaterThanOrEqual(usage.prompt_tokens + 19);
});

test("changing the history after a call does not change the call", async () => {
  const history: Message[] = [{ role: "user", content: "hello" }];
  const reply = model().chat(history, greedy(12));
  history.push({ role: "user", content: "too late" });
  expect((await reply).text).toBe((await model().chat("hello", greedy(12))).text);
});

test("complete takes text or its token ids, and applies no template", async () => {
  const ids = await model().tokenize("abc");
  expect(ids).toEqual([97, 98, 99]);
  const fromText = await model().complete("abc", greedy(8));
  expect(fromText.usage.prompt_tokens).toBe(3);
  expect((await collect(model().streamCompletion(ids, greedy(8)))).join("")).toBe(fromText.text);
});

test("a primer opens the reply, and so the message", async () => {
  const { message } = await model().chat("hi", { ...greedy(3), primer: "It is" });
  expect(message.content).toMatch(/^It is.{3}$/);
});

test("the stop string that ended a reply is reported", async () => {
  const { text } = await model().chat("hi", greedy(6));
  const stop = text.slice(3);
  expect((await model().chat("hi", { ...greedy(9), stop })).stop_sequence).toBe(stop);
});

test("the reported seed repeats a sampled reply", async () => {
  const first = await model().chat("hi", { max_tokens: 30 });
  expect((await model().chat("hi", { max_tokens: 30, seed: first.seed })).text).toBe(first.text);
});

test("reasoning is kept apart from the text", async () => {
  const options = { ...greedy(12), primer: "<think>", max_reasoning_tokens: 4 };
  const stream = model().stream("hi", options);
  const text = (await collect(stream)).join("");
  const { reasoning, message } = await stream.result;
  expect(reasoning).not.toBe("");
  expect(text).not.toBe("");
  expect(reasoning + text).not.toContain("think>");
  expect(message).toEqual({ role: "assistant", content: text, reasoning_content: reasoning });
});

test("candidates come best first, and logprobs cover every token", async () => {
  const { text, candidates } = await model().chat("hi", { ...greedy(6), num_beams: 4, n: 3 });
  expect(candidates).toHaveLength(3);
  expect(candidates?.[0]?.text).toBe(text);
  const { logprobs } = await model().chat("hi", { ...greedy(6), logprobs: 2 });
  expect(logprobs?.map(({ top }) => top.length)).toEqual([2, 2, 2, 2, 2, 2]);
});

test("a prefilled file serves another process, and both steps report progress", async () => {
  const cache_path = join(newFolder(), "system.cache");
  const system: Message = { role: "system", content: "Be brief. ".repeat(200) };
  const seen: Progress[] = [];
  const onProgress = (progress: Progress) => seen.push(progress);
  const { token_count } = await model().prefill([system], { cache_path, onProgress });
  expect(token_count).toBe((await model().tokenize([system])).length);
  expect(existsSync(cache_path)).toBe(true);
  expect(seen[0]).toMatchObject({ stage: "prefill", total: token_count });

  await using other = await load(llama, { onProgress });
  expect(seen.at(-1)?.stage).toBe("load");
  const question = [system, { role: "user", content: "Why?" } as const];
  const { usage } = await other.chat(question, { ...greedy(2), cache_path });
  expect(usage.cached_tokens).toBe(token_count);
});

test("a prefill with no path warms memory", async () => {
  const system: Message = { role: "system", content: "Be warm. ".repeat(50) };
  const { token_count } = await model().prefill([system]);
  const { usage } = await model().chat([system, { role: "user", content: "Why?" }], greedy(1));
  expect(usage.cached_tokens).toBeGreaterThanOrEqual(token_count - 1);
  expect(token_count).toBeGreaterThan(450);
});

test("a talk past the context fails with both counts, or drops its oldest turns", async () => {
  const history: Message[] = [
    { role: "user", content: "x".repeat(33_000) },
    { role: "assistant", content: "I see." },
    { role: "user", content: "And now?" },
  ];
  const { prompt_tokens, context_length } = await failure(model().chat(history));
  expect(context_length).toBe(32_768);
  expect(prompt_tokens).toBeGreaterThanOrEqual(32_768);
  const reply = await model().chat(history, { ...greedy(4), overflow: "drop_oldest" });
  expect(reply.dropped_messages).toBe(2);
  expect(reply.text).toBe((await model().chat("And now?", greedy(4))).text);
});

test("a suffix reaches the driver from complete, and chat has none", async () => {
  const error = await failure(model().complete("def f(", { suffix: "): pass", ...greedy(1) }));
  expect(error).toMatchObject({ code: "unsupported", message: expect.stringContaining("suffix") });
  const options = { suffix: "x" } as GenerateOptions;
  expect((await failure(model().chat("hi", options))).message).toBe("unknown option suffix");
});

describe("a bad call fails alone", () => {
  const cycle: Record<string, unknown> = {};
  cycle.self = cycle;
  const cases: [string, unknown, unknown, string][] = [
    ["max_tokens", "hi", { max_tokens: 0 }, "invalid_request"],
    ["maxTokens", "hi", { maxTokens: 5 }, "invalid_request"],
    ["temperature", "hi", { temperature: Number.NaN }, "invalid_request"],
    ["seed", "hi", { seed: 1n }, "invalid_request"],
    ["messages", undefined, {}, "invalid_request"],
    ["role", [{ role: "wizard", content: "hi" }], {}, "invalid_request"],
    ["image", [{ role: "user", content: [{ type: "image" }] }], {}, "invalid_request"],
    ["context length exceeded", "x".repeat(40_000), {}, "context_overflow"],
    ["limits.nesting", "hi", { template_args: cycle }, "limit_exceeded"],
    ["limits.request_bytes", "é".repeat(33 << 20), {}, "limit_exceeded"],
    ["limits.beams", "hi", { num_beams: 1000 }, "limit_exceeded"],
  ];
  test.each(cases)("naming %s", async (cause, input, options, code) => {
    const { pid } = model();
    const error = await failure(model().chat(input as string, options as GenerateOptions));
    expect(error.message).toContain(cause);
    expect(error.code).toBe(code);
    expect((await model().chat("hi", greedy(2))).text).toHaveLength(2);
    expect(model().pid).toBe(pid);
  });

  test("and the deepest request that the client lets through is one the driver reads", async () => {
    const { nesting = 0 } = (await model().capabilities()).limits;
    // The request, its options and template_args are three levels.
    const nested = (depth: number) => ({
      ...greedy(1),
      template_args: { deep: JSON.parse("[".repeat(depth - 3) + "]".repeat(depth - 3)) },
    });
    expect((await model().chat("hi", nested(nesting))).text).toHaveLength(1);
    expect((await failure(model().chat("hi", nested(nesting + 1)))).code).toBe("limit_exceeded");
  });
});

describe("images", () => {
  const vision = shared(vlm);
  const ask = async (options: GenerateOptions) =>
    (await vision().chat("What is it?", { ...greedy(16), ...options })).text;

  test("a path, a file URL, bytes and a message part are the same image", async () => {
    const expected = await ask({ images: [PICTURE] });
    expect(expected).not.toBe(await ask({}));
    const view = Buffer.concat([Buffer.alloc(7), readFileSync(PICTURE)]).subarray(7);
    expect(await ask({ images: [view] })).toBe(expected);
    expect(await ask({ images: [pathToFileURL(PICTURE)] })).toBe(expected);
    const content = [
      { type: "image", image: PICTURE },
      { type: "text", text: "What is it?" },
    ] as const;
    expect((await vision().chat([{ role: "user", content }], greedy(16))).text).toBe(expected);
  });

  test("MCP's and OpenAI's image parts are that image too", async () => {
    const data = readFileSync(PICTURE).toString("base64");
    const image_url = { url: `data:image/png;base64,${data}` };
    for (const part of [
      { type: "image", data, mimeType: "image/png" },
      { type: "image_url", image_url },
    ]) {
      const content = [part, { type: "text", text: "What is it?" }] as Message["content"];
      const { text } = await vision().chat([{ role: "user", content }], greedy(16));
      expect(text).toBe(await ask({ images: [PICTURE] }));
    }
  });

  test("a relative path starts from the caller's present folder", async () => {
    const before = process.cwd();
    onTestFinished(() => process.chdir(before));
    process.chdir(newFolder());
    copyFileSync(PICTURE, "here.png");
    expect(await ask({ images: ["here.png"] })).toBe(await ask({ images: [PICTURE] }));
  });

  test("a missing image is named", async () => {
    expect((await failure(ask({ images: ["missing.png"] }))).message).toContain("missing.png");
  });
});
