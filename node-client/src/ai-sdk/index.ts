/** A provider for the AI SDK, to its specification V3. */

import type {
  EmbeddingModelV3,
  LanguageModelV3,
  ProviderV3,
  RerankingModelV3,
} from "@ai-sdk/provider";
import { DriverError } from "../errors.js";
import { Model } from "../model.js";
import { type DriverOptions, Supervisor } from "../supervisor.js";
import { embeddingModel, rerankingModel } from "./encoders.js";
import { languageModel } from "./language-model.js";

export interface MlxProvider extends ProviderV3, AsyncDisposable {
  /** A name is loaded by its first call, once per provider. A loaded model is used as it is. */
  (model: string | Model): LanguageModelV3;
  embeddingModel(model: string | Model): EmbeddingModelV3;
  rerankingModel(model: string | Model): RerankingModelV3;
  /** Closes the models that this provider loaded. */
  close(): Promise<void>;
}

export function createMlx(options: DriverOptions = {}): MlxProvider {
  const models = new Map<string, Model>();
  const named = (name: string | Model) => {
    if (typeof name !== "string") return name;
    const model = models.get(name) ?? new Model(name, new Supervisor(name, options));
    models.set(name, model);
    return model;
  };
  const provider = (model: string | Model) => languageModel(named(model));
  const close = async () => {
    const open = [...models.values()];
    models.clear();
    await Promise.all(open.map((model) => model.close()));
  };
  const unsupported = (): never => {
    throw new DriverError("unsupported", "mlx-driver makes no images");
  };
  return Object.assign(provider, {
    specificationVersion: "v3" as const,
    languageModel: provider,
    embeddingModel: (model: string | Model) => embeddingModel(named(model)),
    rerankingModel: (model: string | Model) => rerankingModel(named(model)),
    imageModel: unsupported,
    close,
    [Symbol.asyncDispose]: close,
  });
}

export const mlx: MlxProvider = createMlx();
