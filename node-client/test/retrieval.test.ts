import { join } from "node:path";
import { createProviderRegistry, embedMany, rerank } from "ai";
import { expect, test } from "vitest";
import { client, python } from "../scripts/checkout.js";
import { createMlx, mlx } from "../src/ai-sdk/index.js";
import { eventually, failure, greedy, llama, newFolder, script, shared } from "./support.js";

const log: string[] = [];
const standIn = {
  python: script(newFolder(), "python", `exec '${python}' '${join(client, "test/stand_in.py")}'`),
  onLog: (line: string) => log.push(line),
};
const model = shared("none", standIn);
const lastRequest = () => eventually(() => JSON.parse(log.at(-1) ?? "{}"));

test("embed and rerank send their options, and give the driver's results", async () => {
  const options = { prompt_name: "query", dimensions: 8, truncate: true };
  expect(await model().embed("abc", options)).toEqual({ embeddings: [[3]], prompt_tokens: 1 });
  await lastRequest().toMatchObject({ method: "embed", input: "abc", ...options });
  expect((await model().rerank("q", ["a", "bcd"], { truncate: true })).scores).toEqual([1, 3]);
  await lastRequest().toMatchObject({ query: "q", documents: ["a", "bcd"], truncate: true });
  const misspelt = await failure(model().embed("a", { promptName: "query" } as never));
  expect(misspelt.message).toBe("unknown option promptName");
});

test("score takes text or ids as they are, and messages under the template", async () => {
  const { scores } = await model().score("2+2=", ["4", [5, 6]]);
  expect(scores.map(({ token_count }) => token_count)).toEqual([1, 2]);
  await lastRequest().toMatchObject({ prompt: "2+2=", messages: null });
  await model().score([7, 8], ["a"]);
  await lastRequest().toMatchObject({ prompt: [7, 8], continuations: ["a"] });
  const messages = [{ role: "user", content: "Hi" }] as const;
  await model().score(messages, ["a"], { template_args: { x: 1 } });
  await lastRequest().toMatchObject({
    prompt: null,
    messages,
    options: { template_args: { x: 1 } },
  });
});

test("a call that the driver ends without a result is a failure", async () => {
  expect((await failure(model().embed("cut"))).code).toBe("crashed");
});

test("the AI SDK embeds any number of texts in order, by a model's name", async () => {
  await using local = createMlx(standIn);
  const values = Array.from({ length: 5000 }, (_, n) => "x".repeat(n % 7));
  const { embeddings, usage } = await embedMany({
    model: createProviderRegistry({ local }).embeddingModel("local:none"),
    values,
    providerOptions: { mlx: { prompt_name: "document" } },
  });
  expect(embeddings).toEqual(values.map(({ length }) => [length]));
  expect(usage.tokens).toBe(5000);
  await lastRequest().toMatchObject({ prompt_name: "document" });
});

test("the AI SDK reranks texts and objects, best first", async () => {
  const call = { model: mlx.rerankingModel(model()), query: "q" };
  const texts = await rerank({ ...call, documents: ["bb", "a", "ccc"], topN: 2 });
  expect(texts.rerankedDocuments).toEqual(["ccc", "bb"]);
  const objects = await rerank({ ...call, documents: [{ n: 1 }, { n: 100 }] });
  expect(objects.rerankedDocuments).toEqual([{ n: 100 }, { n: 1 }]);
});

const language = shared(llama);

test("a language model has no rerank", async () => {
  expect((await failure(language().rerank("q", ["a"]))).code).toBe("unsupported");
});

test("real models embed, rerank and score, also through the AI SDK", async () => {
  await using local = createMlx();
  const query = "How many people live in Berlin?";
  const documents = ["Berlin is well known for its museums.", "Berlin has 3.5 million people."];
  const { embeddings } = await embedMany({
    model: local.embeddingModel("sentence-transformers/all-MiniLM-L6-v2"),
    values: ["This is an example sentence", query],
  });
  expect(embeddings.map(({ length }) => length)).toEqual([384, 384]);
  expect(embeddings[0]?.[0]).toBeCloseTo(0.06766, 3);
  const reranker = local.rerankingModel("cross-encoder/ms-marco-MiniLM-L6-v2");
  const { ranking } = await rerank({ model: reranker, query, documents });
  expect(ranking.map(({ originalIndex }) => originalIndex)).toEqual([1, 0]);
  expect(ranking[1]?.score).toBeCloseTo(-4.32, 1);
  const { text } = await language().complete("abc", greedy(3));
  const { scores } = await language().score("abc", [text, "\n"]);
  expect(scores.map((each) => each.greedy)).toEqual([true, false]);
});
