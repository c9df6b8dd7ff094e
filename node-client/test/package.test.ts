import { existsSync, readdirSync, readFileSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, expect, test } from "vitest";
import { client } from "../scripts/checkout.js";
import { newFolder, PICTURE, run, script, vlm } from "./support.js";

// The first run downloads the driver's Python packages.
const timeout = 600_000;
const app = newFolder();
const tools = newFolder();
const { MLX_DRIVER_PYTHON, VIRTUAL_ENV, ...inherited } = process.env;

async function node(file: string, env: NodeJS.ProcessEnv = {}): Promise<string> {
  const options = { cwd: app, env: { ...inherited, ...env } };
  return (await run(process.execPath, [file], options)).stdout;
}

beforeAll(async () => {
  await run("npm", ["pack", "--pack-destination", tools], { cwd: client });
  const tarball = join(tools, readdirSync(tools)[0] ?? "");
  writeFileSync(join(app, "package.json"), '{ "type": "module" }');
  await run("npm", ["install", "--offline", tarball], { cwd: app });
}, timeout);

test("the package brings no other package, and runs no install script", () => {
  const { packages } = JSON.parse(readFileSync(join(app, "package-lock.json"), "utf8"));
  expect(Object.keys(packages)).toEqual(["", "node_modules/mlx-driver"]);
  expect(packages["node_modules/mlx-driver"]).not.toHaveProperty("hasInstallScript");
});

test("the README's first example compiles and runs with uv alone", { timeout }, async () => {
  const readme = readFileSync(join(client, "README.md"), "utf8");
  writeFileSync(join(app, "main.ts"), /```ts\n(.*?)```/s.exec(readme)?.[1] ?? "");
  for (const name of ["zod", "@types"]) {
    symlinkSync(join(client, "node_modules", name), join(app, "node_modules", name));
  }
  const flags = "--strict --target es2022 --module nodenext --types node".split(" ");
  await run(join(client, "node_modules/.bin/tsc"), [...flags, "main.ts"], { cwd: app });
  expect(await node("main.js")).toMatch(/\w+ \w+ \w+.*\{ city: '.+' \}\n$/s);
});

test("a vision model gets its extra, and a later start needs no network", { timeout }, async () => {
  const source = `
    import { load } from "mlx-driver";
    import { mlx } from "mlx-driver/ai-sdk";
    const model = await load(${JSON.stringify(vlm)}, {
      onProgress: ({ stage }) => stage === "install" && console.log("went online"),
    });
    const options = { images: [${JSON.stringify(PICTURE)}], temperature: 0, max_tokens: 8 };
    console.log(mlx(model).provider, (await model.chat("What is it?", options)).text);`;
  writeFileSync(join(app, "vision.js"), source);
  const first = await node("vision.js");
  expect(first).toMatch(/^(went online\n)*mlx .{8}\n$/);
  expect(await node("vision.js")).toBe(first.replaceAll("went online\n", ""));
});

test("every link in the packed README resolves", () => {
  const folder = join(app, "node_modules/mlx-driver");
  const readme = readFileSync(join(folder, "README.md"), "utf8");
  const anchors = [...readme.matchAll(/^#+ (.*)/gm)].map(
    ([, title = ""]) => `#${title.toLowerCase().replaceAll(" ", "-")}`,
  );
  const targets = [...readme.matchAll(/\]\((.*?)\)/g)].map(([, target = ""]) => target);
  expect(targets).toContain("#tools");
  const resolves = (target: string) =>
    target.startsWith("https://") || anchors.includes(target) || existsSync(join(folder, target));
  expect(targets.filter((target) => !resolves(target))).toEqual([]);
});

test.runIf(process.platform === "linux").each([
  ["echo 580.65.06, 8.9", {}, "cuda13"],
  ["echo 570.10, 6.1; echo 570.10, 9.0", {}, "cuda12"],
  ["echo 535.10, 8.9", {}, undefined],
  ["echo 580.10, 6.1", {}, undefined],
  ["echo no driver is running; exit 9", {}, undefined],
  ["echo 580.10, 8.9", { device: "cpu" }, undefined],
  ["echo 580.10, 8.9", { env: { CUDA_VISIBLE_DEVICES: "" } }, undefined],
])("with an nvidia-smi of `%s` and %j, uv is asked for %s", async (smi, options, extra) => {
  const PATH = newFolder();
  script(PATH, "nvidia-smi", smi);
  script(PATH, "uv", 'read -r overrides; echo "asked for $* with $overrides" >&2; exit 1');
  const source = `
    import { load } from "mlx-driver";
    await load("model", ${JSON.stringify(options)}).catch((error) => console.log(error.message));`;
  writeFileSync(join(app, "gpu.js"), source);
  const asked = await node("gpu.js", { PATH, CUDA_VISIBLE_DEVICES: undefined });
  expect(asked).toContain("asked for tool run");
  expect(/--with mlx\[(\w+)\] --overrides - .* with mlx-cpu;/.exec(asked)?.[1]).toBe(extra);
});

test("without uv, the error says what to install", async () => {
  writeFileSync(join(app, "bare.js"), 'await (await import("mlx-driver")).load("model");');
  await expect(node("bare.js", { PATH: tools })).rejects.toThrow("install uv");
});
