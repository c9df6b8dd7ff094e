import { toStandardJsonSchema } from "@valibot/to-json-schema";
import * as v from "valibot";
import { expect, expectTypeOf, test } from "vitest";
import { z } from "zod";
import type { Message } from "../src/index.js";
import { BRIEF, failure, llama, shared } from "./support.js";

const model = shared(llama);
const City = z.object({ city: z.enum(["Oslo", "Lima"]) });
const aCity = { city: expect.stringMatching(/^(Oslo|Lima)$/) };

test("a zod schema gives a typed object, with no keys but its own at any depth", async () => {
  const schema = z.object({ trips: z.array(City).length(2) });
  for (let seed = 0; seed < 5; seed++) {
    const { object, text } = await model().chat("Where?", { schema, seed, ...BRIEF });
    expectTypeOf(object).toEqualTypeOf<{ trips: { city: "Oslo" | "Lima" }[] }>();
    expect(object).toEqual({ trips: [aCity, aCity] });
    expect(JSON.parse(text)).toEqual(object);
  }
});

test("the model writes a schema's input, and the caller gets its output", async () => {
  const schema = City.transform(({ city }) => city.length);
  expect((await model().chat("Where?", { schema, ...BRIEF })).object).toBe(4);
});

test("valibot and plain JSON Schema constrain the reply too", async () => {
  const valibot = toStandardJsonSchema(v.object({ city: v.picklist(["Oslo", "Lima"]) }));
  const plain = JSON.parse(JSON.stringify(z.toJSONSchema(City)));
  for (const schema of [valibot, plain, z.toJSONSchema(City)]) {
    expect((await model().chat("Where?", { schema, ...BRIEF })).object).toEqual(aCity);
  }
});

test("a validator with no JSON Schema checks a reply that response_format constrains", async () => {
  const schema = v.object({ n: v.number() });
  const response_format = { type: "regex", pattern: '\\{"n":7\\}' } as const;
  const { object } = await model().chat("?", { schema, response_format, ...BRIEF });
  expectTypeOf(object).toEqualTypeOf<{ n: number }>();
  expect(object).toEqual({ n: 7 });
});

test("a reply that the validator refuses throws, with the reply attached", async () => {
  const schema = z.object({ city: City.shape.city.refine(async () => false, "too cold") });
  const error = await failure(model().chat("Where?", { schema, ...BRIEF }));
  expect(error.code).toBe("invalid_output");
  expect(error.message).toContain("city: too cold");
  expect(JSON.parse(error.partial?.text ?? "")).toEqual(aCity);
});

test("a reply cut short throws, even where the fragment would parse", async () => {
  const schema = { type: "integer", minimum: 100_000 };
  const error = await failure(model().chat("How many?", { schema, ...BRIEF, max_tokens: 3 }));
  expect(error).toMatchObject({ code: "incomplete_output", partial: { finish_reason: "length" } });
  expect(error.partial?.text).toMatch(/^\s*\d+$/);
});

test("a schema that JSON cannot express is refused", async () => {
  const error = await failure(model().chat("When?", { schema: z.date() }));
  expect(error.code).toBe("invalid_request");
});

test("a tool call comes back as data, in a message that the driver accepts as history", async () => {
  const tools = [{ name: "weather", parameters: City }];
  const history: Message[] = [{ role: "user", content: "Is it cold?" }];
  const reply = await model().chat(history, { tools, tool_choice: "required", ...BRIEF });
  expect(reply).toMatchObject({ finish_reason: "tool_calls", text: "" });
  expect(reply.tool_calls[0]).toEqual({
    id: expect.any(String),
    name: "weather",
    arguments: aCity,
  });

  history.push(reply.message, {
    role: "tool",
    tool_call_id: reply.tool_calls[0]?.id,
    content: "3",
  });
  const prompt = Buffer.from(await model().tokenize(history, { tools })).toString();
  expect(prompt).toContain(`"arguments": {"city": "${reply.tool_calls[0]?.arguments.city}"}`);
});
