/** Finds a Python that has the driver installed, or has uv make one. */

import { execFile } from "node:child_process";
import { existsSync, readdirSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import { cudaExtra } from "./cuda.js";
import { DriverError } from "./errors.js";

export interface Environment {
  cwd: string;
  env: NodeJS.ProcessEnv;
}

export interface Python {
  path: string;
  /** Whether uv made it from the bundled wheel, and so can make another with more extras. */
  bundled: boolean;
}

export interface Wants {
  vision: boolean;
  /** Whether to use an NVIDIA GPU if there is one. */
  gpu: boolean;
}

/** The driver names this requirement when a checkpoint needs it. */
export const VISION_EXTRA = "mlx-driver[vision]";
const SUPPORTED_PYTHONS = ">=3.11,<3.14";
// MLX's CPU and CUDA packages install the same library file, so CUDA needs the CPU one left out.
const WITHOUT_CPU = "mlx-cpu; sys_platform == 'never'";
const DIST = new URL("../dist/", import.meta.url);

const run = promisify(execFile);

export async function findPython(
  chosen: string | undefined,
  { vision, gpu }: Wants,
  where: Environment & { signal: AbortSignal },
  onInstall: () => void,
): Promise<Python> {
  const path = chosen || where.env.MLX_DRIVER_PYTHON || (await activeVenv(where));
  if (path) return { path, bundled: false };

  const requirement = `${vision ? VISION_EXTRA : "mlx-driver"} @ ${bundledWheel()}`;
  const cuda = gpu ? await cudaExtra(where) : undefined;
  const backend = cuda ? ["--with", `mlx[${cuda}]`, "--overrides", "-"] : [];
  // uv only names the interpreter, so that the driver is Node's own child and not uv's.
  const uv = async (...flags: string[]) => {
    const tool = ["tool", "run", ...flags, "--python", SUPPORTED_PYTHONS, "--from", requirement];
    const print = ["python", "-c", "import sys; print(sys.executable)"];
    const running = run("uv", [...tool, ...backend, ...print], where);
    running.child.stdin?.on("error", () => {}).end(WITHOUT_CPU);
    return (await running).stdout.trim();
  };
  try {
    // Offline first: once installed, a start needs no network.
    const installed = await uv("--offline").catch((error) => {
      if (typeof error.code !== "number") throw error;
      onInstall();
      return uv();
    });
    return { path: installed, bundled: true };
  } catch (cause) {
    const { code, stderr } = cause as { code?: unknown; stderr?: string };
    const message =
      code === "ENOENT"
        ? "found no Python with the driver: install uv (docs.astral.sh/uv), or set MLX_DRIVER_PYTHON"
        : `uv could not install the driver\n${stderr?.trim() || cause}`;
    throw new DriverError("load_failed", message, { cause });
  }
}

/** A virtual environment that is active for some other project is passed over. */
async function activeVenv(where: Environment): Promise<string | undefined> {
  if (!where.env.VIRTUAL_ENV) return undefined;
  const python = join(where.env.VIRTUAL_ENV, "bin", "python");
  return run(python, ["-c", "import mlx_driver"], where).then(
    () => python,
    () => undefined,
  );
}

function bundledWheel(): URL {
  const wheel = existsSync(DIST) && readdirSync(DIST).find((name) => name.endsWith(".whl"));
  if (wheel) return new URL(wheel, DIST);
  const message = "this copy of the client holds no wheel: set MLX_DRIVER_PYTHON";
  throw new DriverError("load_failed", message);
}
