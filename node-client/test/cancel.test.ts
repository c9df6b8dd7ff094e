import { getEventListeners } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import { expect, test } from "vitest";
import { z } from "zod";
import { BRIEF, collect, ENDLESS, failure, greedy, llama, shared, untilIdle } from "./support.js";

const model = shared(llama);

test("leaving the loop cancels the reply, and keeps its text and usage", async () => {
  const stream = model().stream("hi", ENDLESS);
  let seen = "";
  for await (const text of stream) {
    seen += text;
    if (seen.length >= 5) break;
  }
  const { text, finish_reason, usage } = await stream.result;
  expect(finish_reason).toBe("cancelled");
  expect(text.slice(0, seen.length)).toBe(seen);
  expect(usage.generation_tokens).toBe(text.length);
});

test("a stream cancelled at once still ends with its usage", async () => {
  const stream = model().stream("hi", ENDLESS);
  stream.cancel();
  expect(await stream.result).toMatchObject({ finish_reason: "cancelled", usage: {} });
});

test("a signal that has already fired sends nothing", async () => {
  const { computed_tokens } = await model().stats();
  const signal = AbortSignal.abort("enough");
  const error = await failure(model().chat("never seen", { signal }));
  expect(error).toMatchObject({ name: "AbortError", code: "aborted", cause: "enough" });
  expect((await failure(model().tokenize("hi", { signal }))).code).toBe("aborted");
  expect((await model().stats()).computed_tokens).toBe(computed_tokens);
});

test("a signal stops a loop that lags behind a finished reply", async () => {
  const controller = new AbortController();
  const stream = model().stream("hi", { ...greedy(50), signal: controller.signal });
  const { text } = await stream.result;
  controller.abort();
  expect(await failure(collect(stream))).toMatchObject({ code: "aborted", partial: { text } });
});

test("an abort rejects at once, even when the driver is stuck", async () => {
  const { pid = Number.NaN } = model();
  const controller = new AbortController();
  const { signal } = controller;
  const stream = model().stream("hi", { ...ENDLESS, signal });
  const events = stream.events();
  while ((await events.next()).value.type !== "text");
  process.kill(pid, "SIGSTOP");
  try {
    const calls = [
      stream.result,
      collect(events),
      model().chat("more", { signal }),
      model().tokenize("more", { signal }),
    ].map(failure);
    await sleep(20);
    controller.abort();
    const errors = await Promise.all(calls);
    expect(errors.map(({ code }) => code)).toEqual(Array(4).fill("aborted"));
    expect(errors[0]?.partial?.text).toMatch(/./);
  } finally {
    process.kill(pid, "SIGCONT");
  }
  await untilIdle(model());
  expect(model().pid).toBe(pid);
});

test("an abort does not wait for a validator", async () => {
  const controller = new AbortController();
  const schema = z.boolean().refine(() => new Promise(() => controller.abort()));
  const reply = model().chat("hi", { ...BRIEF, schema, signal: controller.signal });
  expect((await failure(reply)).code).toBe("aborted");
});

test("a signal shared by many calls keeps none of their listeners", async () => {
  const { signal } = new AbortController();
  await model().chat("hi", { ...greedy(2), signal });
  await model().tokenize("hi", { signal });
  await sleep(0);
  expect(getEventListeners(signal, "abort")).toEqual([]);
});

test("a callback that throws fails and cancels its own call only", async () => {
  const bystander = model().chat("hi", greedy(40));
  const onProgress = () => {
    throw new RangeError("mine");
  };
  await expect(model().chat("y".repeat(3000), { onProgress })).rejects.toThrow(RangeError);
  expect((await bystander).text).toHaveLength(40);
  await untilIdle(model());
});

test("50 concurrent calls with random aborts each get their own text", async () => {
  let state = 20_240_229;
  const random = (below: number) => {
    state = (state * 48_271) % 2_147_483_647;
    return state % below;
  };
  const LENGTH = 40;
  const prompts = Array.from({ length: 50 }, (_, n) => `question ${n} ${"?".repeat(random(40))}`);
  const plans = prompts.map(() => ({ abortAt: random(2) ? 1 + random(LENGTH) : undefined }));

  const outcomes = await Promise.all(
    plans.map(async ({ abortAt }, n) => {
      const controller = new AbortController();
      const options = { ...(abortAt ? ENDLESS : greedy(LENGTH)), signal: controller.signal };
      const stream = model().stream(prompts[n] ?? "", options);
      let seen = "";
      const read = async () => {
        for await (const text of stream) {
          seen += text;
          if (abortAt && seen.length >= abortAt) controller.abort();
        }
        return stream.result;
      };
      if (!abortAt) return { result: await read(), seen };
      const error = await failure(read());
      expect(error.code).toBe("aborted");
      return { result: error.partial, seen };
    }),
  );

  await untilIdle(model());
  for (const [n, { result, seen }] of outcomes.entries()) {
    const alone = await model().chat(prompts[n] ?? "", greedy(seen.length));
    expect(seen).toBe(alone.text);
    expect(result?.text.startsWith(seen)).toBe(true);
  }
});

test("a slow consumer loses nothing, and may make other calls from its loop", async () => {
  const stream = model().stream("slow", greedy(600));
  let seen = "";
  for await (const text of stream) {
    if (seen === "") {
      expect((await model().chat("other", greedy(5))).text).toHaveLength(5);
      await stream.result;
    }
    await sleep(1);
    seen += text;
  }
  expect(seen).toBe((await model().chat("slow", greedy(600))).text);
  expect(seen).toHaveLength(600);
});

test("a stream is read only once", async () => {
  const stream = model().stream("hi", greedy(2));
  await collect(stream);
  expect((await failure(collect(stream))).code).toBe("invalid_request");
});
