import { delimiter, dirname, join } from "node:path";
import { expect, test } from "vitest";
import { client, python, root } from "../scripts/checkout.js";
import { run } from "./support.js";

const examples = join(root, "examples");
const env = { ...process.env, PATH: dirname(python) + delimiter + process.env.PATH };
const output = async (command: string, ...args: string[]) =>
  (await run(command, args, { cwd: client, env })).stdout;
const typescript = (name: string) => output("npm", "run", "-s", "example", join(examples, name));

test("the agent calls its tool and answers from the result", async () => {
  const [call, ...answer] = (await typescript("agent.mts")).split("\n");
  expect(call).toMatch(/^temperature.*Oslo/);
  expect(JSON.parse(answer.join(""))).toEqual({ celsius: 14 });
});

test("extraction finds the facts in the note", async () => {
  expect(JSON.parse(await typescript("extract.mts"))).toMatchObject({ city: "Lisbon", nights: 3 });
});

test("the image question is answered from the image", async () => {
  expect(await typescript("image.mts")).toMatch(/red/i);
});

test("the shell pipe prints an answer", async () => {
  expect(await output("sh", join(examples, "pipe.sh"))).toContain("Paris");
});

test("Python's standard library is enough for a client", async () => {
  expect(await output(python, "-S", join(examples, "stdlib_client.py"))).toContain("Paris");
});
