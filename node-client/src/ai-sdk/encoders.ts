/** A model's embeddings and scores as the AI SDK's embedding and reranking models. */

import type { EmbeddingModelV3, RerankingModelV3 } from "@ai-sdk/provider";
import type { Model } from "../model.js";

// Enough to fill the driver's batches, and for long texts still within its limit on bytes.
const TEXTS_PER_CALL = 2048;

export function embeddingModel(model: Model): EmbeddingModelV3 {
  return {
    specificationVersion: "v3",
    provider: "mlx",
    modelId: model.name,
    maxEmbeddingsPerCall: TEXTS_PER_CALL,
    // Parallel calls would only wait in the driver's queue, which is bounded.
    supportsParallelCalls: false,

    async doEmbed({ values, abortSignal, providerOptions }) {
      const options = { ...providerOptions?.mlx, signal: abortSignal };
      const { embeddings, prompt_tokens } = await model.embed(values, options);
      return { embeddings, usage: { tokens: prompt_tokens }, warnings: [] };
    },
  };
}

export function rerankingModel(model: Model): RerankingModelV3 {
  return {
    specificationVersion: "v3",
    provider: "mlx",
    modelId: model.name,

    async doRerank({ query, documents, topN, abortSignal, providerOptions }) {
      const { type, values } = documents;
      const texts = type === "text" ? values : values.map((value) => JSON.stringify(value));
      const options = { ...providerOptions?.mlx, signal: abortSignal };
      const { scores, prompt_tokens } = await model.rerank(query, texts, options);
      const ranking = scores
        .map((relevanceScore, index) => ({ index, relevanceScore }))
        .sort((a, b) => b.relevanceScore - a.relevanceScore)
        .slice(0, topN);
      return { ranking, providerMetadata: { mlx: { prompt_tokens } } };
    },
  };
}
