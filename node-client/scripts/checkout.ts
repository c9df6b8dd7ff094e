/** Where the scripts, tests and benchmark find the driver's source and its environment. */

import { execFileSync } from "node:child_process";
import { join, resolve } from "node:path";
import { fileURLToPath } from "node:url";

export const client = fileURLToPath(new URL("..", import.meta.url));
export const root = resolve(client, "..");
export const python = process.env.MLX_DRIVER_PYTHON || join(root, ".venv/bin/python");

/** Writes a random-weight checkpoint, whose greedy text is printable ASCII and never ends. */
export function buildTinyModel(kind: "llama" | "vlm", parent: string): string {
  const folder = join(parent, kind);
  execFileSync(python, [join(root, "tests/tiny_models.py"), kind, folder, "--context=32768"]);
  return folder;
}
