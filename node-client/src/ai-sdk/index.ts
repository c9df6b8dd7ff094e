/** A provider for the AI SDK, to its specification V3. */

import type { LanguageModelV3, ProviderV3 } from "@ai-sdk/provider";
import { DriverError } from "../errors.js";
import { Model } from "../model.js";
import { type DriverOptions, Supervisor } from "../supervisor.js";
import { languageModel } from "./language-model.js";

export interface MlxProvider extends ProviderV3, AsyncDisposable {
  /** A name is loaded by its first call, once per provider. A loaded model is used as it is. */
  (model: string | Model): LanguageModelV3;
  /** Closes the models that this provider loaded. */
  close(): Promise<void>;
}

export function createMlx(options: DriverOptions = {}): MlxProvider {
  const models = new Map<string, Model>();
  const named = (name: string) => {
    const model = models.get(name) ?? new Model(name, new Supervisor(name, options));
    models.set(name, model);
    return model;
  };
  const provider = (model: string | Model) =>
    languageModel(typeof model === "string" ? named(model) : model);
  const close = async () => {
    const open = [...models.values()];
    models.clear();
    await Promise.all(open.map((model) => model.close()));
  };
  const unsupported = (): never => {
    throw new DriverError("unsupported", "mlx-driver serves language models only");
  };
  return Object.assign(provider, {
    specificationVersion: "v3" as const,
    languageModel: provider,
    embeddingModel: unsupported,
    imageModel: unsupported,
    close,
    [Symbol.asyncDispose]: close,
  });
}

export const mlx: MlxProvider = createMlx();
