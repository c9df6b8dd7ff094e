/** Which of MLX's CUDA builds this machine can run. */

import { execFile } from "node:child_process";
import { promisify } from "node:util";

/** MLX's extras, with the oldest NVIDIA driver that each runs on. */
const BUILDS = [
  { extra: "cuda13", driver: 580 },
  { extra: "cuda12", driver: 550 },
];
const OLDEST_COMPUTE_CAPABILITY = 7.5;
const QUERY = ["--query-gpu=driver_version,compute_cap", "--format=csv,noheader"];
const QUERY_TIMEOUT_MS = 15_000;

export async function cudaExtra(where: {
  env: NodeJS.ProcessEnv;
  signal: AbortSignal;
}): Promise<string | undefined> {
  // nvidia-smi also lists the GPUs that this variable hides.
  const hidden = ["", "-1"].includes(where.env.CUDA_VISIBLE_DEVICES ?? "all");
  if (process.platform !== "linux" || hidden) return undefined;
  const query = promisify(execFile)("nvidia-smi", QUERY, { ...where, timeout: QUERY_TIMEOUT_MS });
  const { stdout } = await query.catch(() => ({ stdout: "" }));
  const gpus = stdout.split("\n").map((line) => line.split(",").map(Number.parseFloat));
  const [version = 0] = gpus.find(([, level = 0]) => level >= OLDEST_COMPUTE_CAPABILITY) ?? [];
  return BUILDS.find(({ driver }) => version >= driver)?.extra;
}
