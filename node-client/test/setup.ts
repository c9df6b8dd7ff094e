import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import type { TestProject } from "vitest/node";
import { buildTinyModel, python } from "../scripts/checkout.js";

declare module "vitest" {
  interface ProvidedContext {
    folders: { scratch: string; llama: string; vlm: string };
  }
}

export default function setup(project: TestProject) {
  process.env.MLX_DRIVER_PYTHON = python;
  // CUDA and M5 chips would round float32 products to 10 bits, and the tests compare texts.
  process.env.MLX_ENABLE_TF32 = "0";
  const scratch = mkdtempSync(join(tmpdir(), "mlx-driver-client-"));
  const llama = buildTinyModel("llama", scratch);
  project.provide("folders", { scratch, llama, vlm: buildTinyModel("vlm", scratch) });
  return () => rmSync(scratch, { recursive: true });
}
