import { readFileSync } from "node:fs";
import { pathToFileURL } from "node:url";
import { createProviderRegistry, generateText, Output, stepCountIs, streamText, tool } from "ai";
import { expect, test } from "vitest";
import { z } from "zod";
import { createMlx, mlx } from "../src/ai-sdk/index.js";
import type { GenerateOptions, Model, StreamEvent } from "../src/index.js";
import {
  BRIEF,
  collect,
  ENDLESS,
  failure,
  greedy,
  llama,
  PICTURE,
  shared,
  untilIdle,
  vlm,
} from "./support.js";

const model = shared(llama);
const settings = (maxOutputTokens: number) => ({
  model: mlx(model()),
  temperature: 0,
  maxOutputTokens,
  providerOptions: { mlx: { max_reasoning_tokens: BRIEF.max_reasoning_tokens } },
});
const City = z.object({ city: z.enum(["Oslo", "Lima"]) });

test("generateText and streamText give the client's own reply, with cached-token usage", async () => {
  const { text, usage } = await model().chat("hello", greedy(16));
  const generated = await generateText({ ...settings(16), prompt: "hello" });
  expect(generated).toMatchObject({ text, finishReason: "length" });

  const streamed = streamText({ ...settings(16), prompt: "hello" });
  expect((await collect(streamed.textStream)).join("")).toBe(text);
  const { inputTokens, outputTokens, inputTokenDetails } = await streamed.usage;
  expect([inputTokens, outputTokens]).toEqual([usage.prompt_tokens, 16]);
  expect(inputTokenDetails.cacheReadTokens).toBeGreaterThanOrEqual(usage.prompt_tokens - 1);
});

test("structured output is a valid object", async () => {
  const output = Output.object({ schema: City });
  const result = await generateText({ ...settings(99), prompt: "Where?", output });
  expect(["Oslo", "Lima"]).toContain(result.output.city);
});

test("a tool's input streams in pieces that join to the call", async () => {
  const tools = { weather: tool({ inputSchema: City }) };
  const result = streamText({ ...settings(120), prompt: "Cold?", tools, toolChoice: "required" });
  const parts = (await collect(result.fullStream)).filter(({ type }) => type.startsWith("tool-"));
  const [call] = await result.toolCalls;
  const id = call?.toolCallId;
  expect(parts[0]).toMatchObject({ type: "tool-input-start", id, toolName: "weather" });
  expect(parts.slice(-2).map(({ type }) => type)).toEqual(["tool-input-end", "tool-call"]);
  const pieces = parts.flatMap((part) => (part.type === "tool-input-delta" ? [part.delta] : []));
  expect(pieces.length).toBeGreaterThan(1);
  expect(JSON.parse(pieces.join(""))).toEqual(call?.input);
});

test.each([generateText, streamText])("a tool loop runs to its answer: %o", async (call) => {
  const asked: string[] = [];
  const execute = ({ city }: z.infer<typeof City>) => {
    asked.push(city);
    return { celsius: 3 };
  };
  const result = await call({
    ...settings(120),
    prompt: "Is it cold?",
    tools: { weather: tool({ inputSchema: City, execute }) },
    prepareStep: ({ stepNumber }) => ({
      toolChoice: stepNumber === 0 ? { type: "tool", toolName: "weather" } : "auto",
    }),
    stopWhen: stepCountIs(3),
  });
  const [first, second] = await result.steps;
  expect(asked).toHaveLength(1);
  expect(first?.finishReason).toBe("tool-calls");

  // The answer depends on every byte of the prompt, so this checks the converted history.
  const weather = { name: "weather", arguments: { city: asked[0] } };
  const parameters = z.toJSONSchema(City, { target: "draft-7" });
  const direct = await model().chat(
    [
      { role: "user", content: "Is it cold?" },
      { role: "assistant", content: "", tool_calls: [{ function: weather }] },
      { role: "tool", content: '{"celsius":3}' },
    ],
    { ...greedy(120), tools: [{ name: "weather", parameters }] },
  );
  expect(second?.text).toBe(direct.text);
});

test("each call's input is a block of its own, closed even when it is cut short", async () => {
  const events: StreamEvent[] = [
    { type: "text", text: "Well" },
    { type: "tool_call_delta", call_id: "a", name: "one", arguments: "" },
    { type: "tool_call_delta", call_id: "a", arguments: "{}" },
    { type: "tool_call", call_id: "a", name: "one", arguments: {} },
    { type: "tool_call_delta", call_id: "b", name: "two", arguments: '{"x' },
  ];
  const result = await model().chat("hi", greedy(1));
  const stream = (_: unknown, options: GenerateOptions) => ({
    events: () => (options.stream_tool_calls ? events : []),
    result,
  });
  const parts = await mlx({ stream } as unknown as Model).doStream({ prompt: [] });
  expect((await collect(parts.stream)).slice(3, -1)).toEqual([
    { type: "text-end", id: "0" },
    { type: "tool-input-start", id: "a", toolName: "one" },
    { type: "tool-input-delta", id: "a", delta: "{}" },
    { type: "tool-input-end", id: "a" },
    { type: "tool-call", toolCallId: "a", toolName: "one", input: "{}" },
    { type: "tool-input-start", id: "b", toolName: "two" },
    { type: "tool-input-delta", id: "b", delta: '{"x' },
    { type: "tool-input-end", id: "b" },
  ]);
});

test("provider options reach the driver, and reasoning streams as reasoning", async () => {
  const options = { primer: "<think>", max_reasoning_tokens: 4 };
  const direct = await model().chat("hi", { ...greedy(12), ...options });
  const result = streamText({ ...settings(12), prompt: "hi", providerOptions: { mlx: options } });
  expect([await result.reasoningText, await result.text]).toEqual([direct.reasoning, direct.text]);
});

test("an abort, or cancelling the stream, stops the driver's work", async () => {
  const before = (await model().stats()).computed_tokens;
  const controller = new AbortController();
  const result = streamText({
    ...settings(ENDLESS.max_tokens),
    prompt: "hi",
    abortSignal: controller.signal,
  });
  const types: string[] = [];
  for await (const { type } of result.fullStream) {
    types.push(type);
    if (type === "text-delta") controller.abort();
  }
  expect(types.at(-1)).toBe("abort");

  const prompt = [{ role: "user" as const, content: [{ type: "text" as const, text: "ho" }] }];
  await (await mlx(model()).doStream({ prompt, temperature: 0 })).stream.cancel();
  await untilIdle(model());
  expect((await model().stats()).computed_tokens - before).toBeLessThan(ENDLESS.max_tokens);
});

test("the driver's errors reach the caller with their codes", async () => {
  const call = { ...settings(1), prompt: "x".repeat(40_000) };
  expect((await failure(generateText(call))).code).toBe("context_overflow");
  const parts = await collect(streamText({ ...call, onError: () => {} }).fullStream);
  expect(parts).toContainEqual({
    type: "error",
    error: expect.objectContaining({ code: "context_overflow" }),
  });
});

test("a provider loads a named model once, and passes it images", async () => {
  let loads = 0;
  await using provider = createMlx({
    onProgress: ({ stage, done }) => void (stage === "load" && done === 0 && loads++),
  });
  const registry = createProviderRegistry({ local: provider });
  const ask = async (...images: Uint8Array[]) => {
    const parts = images.map((image) => ({ type: "image" as const, image }));
    const content = [...parts, { type: "text" as const, text: "What is it?" }];
    const call = { ...settings(16), model: registry.languageModel(`local:${vlm}`) };
    return generateText({ ...call, messages: [{ role: "user", content }] });
  };
  const [without, withImage] = [await ask(), await ask(readFileSync(PICTURE))];
  expect(withImage.usage.inputTokens).toBeGreaterThan((without.usage.inputTokens ?? 0) + 15);
  expect(loads).toBe(1);
});

test("a prompt cannot name a local file", async () => {
  const file = { type: "file" as const, mediaType: "image/png", data: pathToFileURL(PICTURE) };
  const reply = mlx(model()).doGenerate({ prompt: [{ role: "user", content: [file] }] });
  expect((await failure(Promise.resolve(reply))).message).toContain("pass its bytes");
});
