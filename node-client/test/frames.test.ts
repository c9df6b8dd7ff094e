import { expect, test } from "vitest";
import { python } from "../scripts/checkout.js";
import { FrameReader } from "../src/frames.js";
import { load } from "../src/index.js";
import { BRIEF, collect, failure, greedy, llama, newFolder, run, script } from "./support.js";

const TEXT = "é€😀 日本";
const exactly = { ...BRIEF, response_format: { type: "regex", pattern: TEXT } } as const;

/** An interpreter whose output passes through a Python filter on its way to the client. */
const filtered = (filter: string) =>
  script(
    newFolder(),
    "python",
    `exec bash -c 'exec "$0" "\${@:2}" > >("$0" -c "$1")' '${python}' '${filter}' "$@"`,
  );

test("the driver's output gives the same frames wherever it is split", async () => {
  const driver = run(python, ["-m", "mlx_driver", llama], { encoding: "buffer" });
  driver.child.stdin?.end(
    JSON.stringify({ id: 1, method: "generate", prompt: "a", options: exactly }),
  );
  const bytes = (await driver).stdout;
  const whole = bytes.toString().split("\0").slice(0, -1);
  expect(whole.map((frame) => JSON.parse(frame).text ?? "").join("")).toBe(TEXT);
  expect(bytes.includes("😀")).toBe(true);

  for (let cut = 0; cut <= bytes.length; cut++) {
    const reader = new FrameReader();
    const frames = [...reader.push(bytes.subarray(0, cut)), ...reader.push(bytes.subarray(cut))];
    expect(frames).toEqual(whole);
  }
  const reader = new FrameReader();
  expect([...bytes].flatMap((byte) => reader.push(Buffer.of(byte)))).toEqual(whole);
});

test("a pipe that delivers one byte at a time loses no character", async () => {
  const drip = "import os, time\nwhile b := os.read(0, 1): os.write(1, b); time.sleep(0.0002)";
  await using model = await load(llama, { python: filtered(drip) });
  expect((await collect(model.stream("hi", exactly))).join("")).toBe(TEXT);
});

test("a damaged frame fails its call instead of leaving a gap in the text", async () => {
  const damage = `import os\nwhile b := os.read(0, 65536): os.write(1, b.replace(b"~", b"\\0"))`;
  await using model = await load(llama, { python: filtered(damage) });
  const error = await failure(model.chat("hi", { ...greedy(4), logit_bias: { 126: 100 } }));
  expect(error.code).toBe("crashed");
  expect(error.message).toContain("belongs to no call");
});

test("a driver of another protocol version is refused", async () => {
  const rewrite = `import os\nwhile b := os.read(0, 65536): os.write(1, b.replace(b"version\\":1", b"version\\":2"))`;
  const error = await failure(load(llama, { python: filtered(rewrite) }));
  expect(error.code).toBe("unsupported");
  expect(error.message).toContain("protocol 2");
});
