/** An AI SDK call as the client's messages and options. */

import type {
  LanguageModelV3CallOptions,
  LanguageModelV3Message,
  LanguageModelV3ToolResultOutput,
  SharedV3Warning,
} from "@ai-sdk/provider";
import { DriverError } from "../errors.js";
import type { Message, Part } from "../messages.js";
import type { GenerateOptions } from "../requests.js";

export function convertCall(call: LanguageModelV3CallOptions) {
  const { tools = [], toolChoice, responseFormat } = call;
  const options: GenerateOptions = {
    signal: call.abortSignal,
    max_tokens: call.maxOutputTokens,
    temperature: call.temperature,
    top_p: call.topP,
    top_k: call.topK,
    presence_penalty: call.presencePenalty,
    frequency_penalty: call.frequencyPenalty,
    stop: call.stopSequences,
    seed: call.seed,
    tools: tools
      .filter((tool) => tool.type === "function")
      .map(({ name, description, inputSchema }) => ({
        name,
        description,
        parameters: { ...inputSchema },
      })),
    tool_choice:
      toolChoice?.type === "tool" ? { function: { name: toolChoice.toolName } } : toolChoice?.type,
  };
  if (responseFormat?.type === "json") {
    // Not `schema`: the SDK parses and validates the text itself.
    options.response_format = responseFormat.schema
      ? { type: "json_schema", schema: { ...responseFormat.schema } }
      : { type: "json_object" };
  }
  const warnings = tools
    .filter((tool) => tool.type === "provider")
    .map(({ id }): SharedV3Warning => ({ type: "unsupported", feature: `provider tool ${id}` }));
  return {
    messages: call.prompt.flatMap(convertMessage),
    options: { ...options, ...call.providerOptions?.mlx } as GenerateOptions,
    warnings,
  };
}

function convertMessage(source: LanguageModelV3Message): Message[] {
  if (source.role === "system") return [{ role: "system", content: source.content }];
  const parts: Part[] = [];
  const message: Message = { role: source.role };
  const results: Message[] = [];
  for (const part of source.content) {
    if (part.type === "text") parts.push({ type: "text", text: part.text });
    else if (part.type === "file") parts.push(imagePart(part));
    else if (part.type === "reasoning") {
      message.reasoning_content = (message.reasoning_content ?? "") + part.text;
    } else if (part.type === "tool-call") {
      const call = { name: part.toolName, arguments: toolArguments(part.input) };
      message.tool_calls ??= [];
      message.tool_calls.push({ id: part.toolCallId, type: "function", function: call });
    } else if (part.type === "tool-result") {
      const content = convertOutput(part.output);
      results.push({ role: "tool", tool_call_id: part.toolCallId, name: part.toolName, content });
    }
  }
  return source.role === "tool" ? results : [{ ...message, content: simplest(parts) }, ...results];
}

/** The SDK keeps the input of an invalid call, whatever it was, and templates expect an object. */
function toolArguments(input: unknown): Record<string, unknown> {
  return input && typeof input === "object" && !Array.isArray(input) ? { ...input } : {};
}

function convertOutput(output: LanguageModelV3ToolResultOutput): Message["content"] {
  switch (output.type) {
    case "text":
    case "error-text":
      return output.value;
    case "json":
    case "error-json":
      return JSON.stringify(output.value);
    case "execution-denied":
      return output.reason ?? "The user did not allow this call.";
    case "content":
      return simplest(
        output.value.map((part) => {
          if (part.type === "text") return { type: "text", text: part.text };
          if ("data" in part) return imagePart(part);
          throw new DriverError("unsupported", `a tool result cannot hold a ${part.type} part`);
        }),
      );
  }
}

function imagePart(file: { mediaType: string; data: string | Uint8Array | URL }): Part {
  const { mediaType, data } = file;
  if (!mediaType.startsWith("image/")) {
    throw new DriverError("unsupported", `a file of type ${mediaType} is not an image`);
  }
  // Prompts can come from a chat's remote users, so nothing in one may name a local file.
  if (data instanceof URL) {
    throw new DriverError("unsupported", `image ${data.href}: pass its bytes instead`);
  }
  return { type: "image", image: typeof data === "string" ? Buffer.from(data, "base64") : data };
}

/** Text alone goes as a string, which every template takes. */
function simplest(parts: Part[]): Message["content"] {
  return parts.every((part) => part.type === "text")
    ? parts.map((part) => part.text).join("")
    : parts;
}
