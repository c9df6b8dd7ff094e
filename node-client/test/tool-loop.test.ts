import { expect, expectTypeOf, test } from "vitest";
import { z } from "zod";
import type { GenerateOptions, Message, RunnableTool, ToolCall } from "../src/index.js";
import { ResultBuilder } from "../src/result.js";
import { runTools } from "../src/tool-loop.js";
import { BRIEF, failure, llama, shared } from "./support.js";

const model = shared(llama);
const City = z.object({ city: z.enum(["Oslo", "Lima"]) });
const forced = { ...BRIEF, temperature: 0, tool_choice: { function: { name: "weather" } } };
const weather = (execute: RunnableTool["execute"]) => [
  { name: "weather", parameters: City, execute },
];

test("the answer is the reply to the whole history, whose start is reused", async () => {
  const history: Message[] = [{ role: "user", content: "Is it cold?" }];
  const { text, messages, steps, usage } = await model().runTools(history, {
    ...forced,
    tools: [
      { name: "clock", execute: () => "noon" },
      {
        name: "weather",
        parameters: City.transform(({ city }) => city.length),
        execute(letters) {
          expectTypeOf(letters).toEqualTypeOf<number>();
          return { letters };
        },
      },
    ],
  });
  expect(history).toHaveLength(1);
  expect(messages.map(({ role }) => role)).toEqual(["user", "assistant", "tool", "assistant"]);
  const tool_call_id = steps[0]?.tool_calls[0]?.id;
  expect(messages[2]).toMatchObject({ tool_call_id, name: "weather", content: '{"letters":4}' });
  expect(usage.cached_tokens).toBeGreaterThan((steps[0]?.usage.prompt_tokens ?? 0) - 20);
  const tools = [{ name: "clock" }, { name: "weather", parameters: City }];
  const direct = await model().chat(messages.slice(0, 3), { ...BRIEF, temperature: 0, tools });
  expect(text).toBe(direct.text);
});

test("at the step limit the model answers, in its schema", async () => {
  const tools = weather(() => "cold");
  const schema = z.object({ cold: z.boolean() });
  const { object, steps } = await model().runTools("?", { ...forced, tools, schema, max_steps: 2 });
  expectTypeOf(object).toEqualTypeOf<{ cold: boolean }>();
  expect(object).toEqual({ cold: expect.any(Boolean) });
  expect(steps.map(({ finish_reason }) => finish_reason)).toEqual(["tool_calls", "stop"]);
});

test("an abort does not wait for a tool, and leaves a history that can be sent", async () => {
  const controller = new AbortController();
  const tools = weather(() => new Promise(() => controller.abort()));
  const { signal } = controller;
  const { code, messages = [] } = await failure(
    model().runTools("?", { ...forced, tools, signal }),
  );
  expect(code).toBe("aborted");
  expect(messages.at(-1)).toMatchObject({ role: "tool", content: "Error: the call was aborted" });
  expect((await model().chat(messages, { tools, max_tokens: 2 })).usage.generation_tokens).toBe(2);
});

test.each([
  ["max_steps", { tools: [], max_steps: 0 }],
  ["execute", { tools: [{ name: "idle" }] }],
  ["tools", {}],
])("a bad %s is named", async (name, options) => {
  expect((await failure(model().runTools("?", options as never))).message).toContain(name);
});

/** Stands for a model that makes these calls whenever it may, which no tiny one does. */
function insisting(calls: Omit<ToolCall, "id">[]) {
  const choices: GenerateOptions["tool_choice"][] = [];
  const chat = async (_: Message[], { tool_choice }: GenerateOptions) => {
    choices.push(tool_choice);
    const builder = new ResultBuilder();
    for (const [n, call] of (tool_choice === "none" ? [] : calls).entries()) {
      builder.add({ type: "tool_call", call_id: String(n), ...call });
    }
    return builder.finish({} as never);
  };
  return { chat, choices };
}

test("calls run in order, and each failure goes back to the model", async () => {
  const { chat, choices } = insisting([
    { name: "weather", arguments: { city: "Oslo" } },
    { name: "weather", arguments: { city: "Rome" } },
    { name: "wether", arguments: {} },
    { name: "forget", arguments: { what: "all" } },
  ]);
  const tools: RunnableTool[] = [
    ...weather(() => Promise.reject(new Error("no signal"))),
    { name: "forget", execute: (args) => void delete args.what },
  ];
  const { messages } = await runTools(chat, "?", { tools, tool_choice: "required", max_steps: 3 });
  expect(choices).toEqual(["required", undefined, "none"]);
  expect(messages.slice(2, 6).map(({ content }) => content)).toEqual([
    "Error: no signal",
    expect.stringMatching(/^Error: the call does not fit the schema: city/),
    "Error: there is no tool named wether",
    "null",
  ]);
  expect(messages[1]?.tool_calls?.[3]?.function.arguments).toEqual({ what: "all" });
});

test("attached images stay with their own message in the history", async () => {
  const { messages } = await runTools(insisting([]).chat, "?", { tools: [], images: ["a.png"] });
  expect(messages[0]?.content).toEqual([
    { type: "image", image: "a.png" },
    { type: "text", text: "?" },
  ]);
});
