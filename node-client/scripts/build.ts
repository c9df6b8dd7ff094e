/** Fills dist/ with the compiled client and the driver's wheel. `npm pack` runs this. */

import { execFileSync } from "node:child_process";
import { cpSync, mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { basename, join } from "node:path";
import { client, root } from "./checkout.js";

const NOT_SOURCE = /^(\..*|node-client|node_modules|build|dist|__pycache__|.*\.egg-info)$/;
const dist = join(client, "dist");
// Standard output belongs to `npm pack`, which prints the tarball's name there.
const run = (command: string, ...args: string[]) =>
  execFileSync(command, args, { cwd: client, stdio: ["ignore", 2, 2] });

rmSync(dist, { recursive: true, force: true });
run("tsc", "-p", "tsconfig.build.json");
cpSync(join(root, "LICENSE"), join(client, "LICENSE"));

// setuptools builds in place and packs whatever an earlier build left, so it gets a fresh copy.
const copy = mkdtempSync(join(tmpdir(), "mlx-driver-wheel-"));
try {
  cpSync(root, copy, {
    recursive: true,
    filter: (path) => path === root || !NOT_SOURCE.test(basename(path)),
  });
  run("uv", "build", "--quiet", "--wheel", "--no-create-gitignore", "--out-dir", dist, copy);
} finally {
  rmSync(copy, { recursive: true });
}
