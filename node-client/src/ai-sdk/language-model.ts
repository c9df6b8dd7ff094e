/** A model's replies as the AI SDK's results and stream parts. */

import { ReadableStream } from "node:stream/web";
import type {
  JSONObject,
  LanguageModelV3,
  LanguageModelV3Content,
  LanguageModelV3FinishReason,
  LanguageModelV3StreamPart,
  LanguageModelV3ToolCall,
} from "@ai-sdk/provider";
import type { Generation } from "../generation.js";
import type { Model } from "../model.js";
import type { Result, ToolCall } from "../result.js";
import { convertCall } from "./call.js";

const FINISH_REASONS: Record<Result["finish_reason"], LanguageModelV3FinishReason["unified"]> = {
  stop: "stop",
  length: "length",
  tool_calls: "tool-calls",
  cancelled: "other",
};

export function languageModel(model: Model): LanguageModelV3 {
  return {
    specificationVersion: "v3",
    provider: "mlx",
    modelId: model.name,
    supportedUrls: {},

    async doGenerate(call) {
      const { messages, options, warnings } = convertCall(call);
      const result = await model.chat(messages, options);
      const content: LanguageModelV3Content[] = [];
      if (result.reasoning) content.push({ type: "reasoning", text: result.reasoning });
      if (result.text) content.push({ type: "text", text: result.text });
      content.push(...result.tool_calls.map(toolCall));
      return { content, warnings, ...summary(result) };
    },

    async doStream(call) {
      const { messages, options, warnings } = convertCall(call);
      const generation = model.stream(messages, { stream_tool_calls: true, ...options });
      const parts = streamParts(generation, call.includeRawChunks);
      const stream = new ReadableStream<LanguageModelV3StreamPart>({
        start: (controller) => controller.enqueue({ type: "stream-start", warnings }),
        async pull(controller) {
          const { done, value } = await parts.next();
          if (done) controller.close();
          else controller.enqueue(value);
        },
        cancel: () => generation.cancel(),
      });
      return { stream };
    },
  };
}

async function* streamParts(
  generation: Generation<unknown>,
  raw = false,
): AsyncGenerator<LanguageModelV3StreamPart, void> {
  let block: { type: "text" | "reasoning" | "tool-input"; id: string } | undefined;
  let blocks = 0;
  try {
    for await (const event of generation.events()) {
      if (raw) yield { type: "raw", rawValue: event };
      if (event.type === "progress") continue;
      const callId = event.type === "tool_call_delta" ? event.call_id : undefined;
      if (block && (callId === undefined ? block.type !== event.type : block.id !== callId)) {
        yield { type: `${block.type}-end`, id: block.id };
        block = undefined;
      }
      if (event.type === "tool_call") {
        yield toolCall({ ...event, id: event.call_id });
      } else if (event.type === "tool_call_delta") {
        const id = event.call_id;
        if (!block) yield { type: "tool-input-start", id, toolName: event.name ?? "" };
        block = { type: "tool-input", id };
        if (event.arguments) yield { type: "tool-input-delta", id, delta: event.arguments };
      } else {
        const id: string = block?.id ?? String(blocks++);
        if (!block) yield { type: `${event.type}-start`, id };
        block = { type: event.type, id };
        yield { type: `${event.type}-delta`, id, delta: event.text };
      }
    }
    if (block) yield { type: `${block.type}-end`, id: block.id };
    yield { type: "finish", ...summary(await generation.result) };
  } catch (error) {
    // The SDK takes an abort as a failure of the stream, and other errors as parts of it.
    if (error instanceof Error && error.name === "AbortError") throw error;
    yield { type: "error", error };
  }
}

function toolCall(call: ToolCall): LanguageModelV3ToolCall {
  const input = JSON.stringify(call.arguments);
  return { type: "tool-call", toolCallId: call.id, toolName: call.name, input };
}

function summary(result: Result<unknown>) {
  const { text, reasoning, tool_calls, message, object, finish_reason, usage, ...rest } = result;
  const mlx: unknown = { ...usage, ...rest };
  return {
    finishReason: { unified: FINISH_REASONS[finish_reason], raw: finish_reason },
    usage: {
      inputTokens: {
        total: usage.prompt_tokens,
        noCache: usage.prompt_tokens - usage.cached_tokens,
        cacheRead: usage.cached_tokens,
        cacheWrite: undefined,
      },
      outputTokens: { total: usage.generation_tokens, text: undefined, reasoning: undefined },
    },
    providerMetadata: { mlx: mlx as JSONObject },
  };
}
