/** The options of each call, and the requests they become. */

import { resolve } from "node:path";
import { encodeConversation, encodeImage } from "./conversation.js";
import { DriverError } from "./errors.js";
import type { Progress } from "./events.js";
import type { Conversation, Image } from "./messages.js";
import { type Schema, toJsonSchema } from "./schema.js";
import type * as wire from "./wire.js";
import { OPTION_NAMES } from "./wire.js";

export interface FunctionTool {
  name: string;
  description?: string;
  parameters?: Schema;
  /** MCP's name for `parameters`. */
  inputSchema?: Schema;
  /** Anthropic's name for `parameters`. */
  input_schema?: Schema;
}
/** A function, bare or in OpenAI's wrapper. */
export type Tool = FunctionTool | { type: "function"; function: FunctionTool };

export interface CallOptions {
  signal?: AbortSignal;
  onProgress?: (progress: Progress) => void;
}

/** What shapes a prompt. */
export interface PromptOptions
  extends CallOptions,
    Pick<wire.Chat, "reasoning_effort" | "maxImageSize">,
    Pick<wire.Options, "template_args"> {
  tools?: readonly Tool[];
  images?: readonly Image[];
}

export interface GenerateOptions
  extends PromptOptions,
    Pick<wire.Chat, "cache_path" | "cache_trim_tokens">,
    Omit<wire.Options, "trust_remote_code"> {
  /** Constrains the reply, which is then parsed into the result's `object`. */
  schema?: Schema;
}

export interface CompleteOptions extends GenerateOptions, Pick<wire.Generate, "suffix"> {}

export interface PrefillOptions
  extends PromptOptions,
    Pick<wire.CachePrefill, "cache_path" | "base_cache_path" | "trim_to_tokens">,
    Pick<wire.Options, "overflow"> {}

export interface EmbedOptions
  extends CallOptions,
    Pick<wire.Embed, "prompt_name" | "dimensions" | "truncate"> {}

export interface RerankOptions extends CallOptions, Pick<wire.Rerank, "truncate"> {}

/** Text or token ids. */
export type Prompt = string | readonly number[];

const PATHS = new Set(["cache_path", "base_cache_path"]);
const FIELDS = new Set([
  "reasoning_effort",
  "maxImageSize",
  "primer",
  "cache_trim_tokens",
  "trim_to_tokens",
]);
const OPTIONS = new Set<string>(OPTION_NAMES);

export function chatRequest(conversation: Conversation, options: GenerateOptions): wire.Chat {
  return {
    method: "chat",
    ...encodeConversation(conversation, options.images),
    ...encodeOptions(options),
  };
}

export function completeRequest(
  prompt: Prompt,
  { suffix, ...options }: CompleteOptions,
): wire.Generate {
  return {
    method: "generate",
    prompt: prompt as wire.Generate["prompt"],
    suffix,
    images: options.images?.map(encodeImage),
    ...encodeOptions(options),
  };
}

export function tokenizeRequest(input: Conversation, options: PromptOptions): wire.Tokenize {
  const source =
    typeof input === "string"
      ? { text: input, images: options.images?.map(encodeImage) }
      : encodeConversation(input, options.images);
  return { method: "tokenize", ...source, ...encodeOptions(options) };
}

export function prefillRequest(conversation: Conversation, options: PrefillOptions) {
  return { ...chatRequest(conversation, options), method: "cache_prefill" } as wire.CachePrefill;
}

export function scoreRequest(
  input: Prompt | Conversation,
  continuations: readonly Prompt[],
  options: PromptOptions,
): wire.Score {
  const raw = typeof input === "string" || typeof input?.[0] === "number";
  const source = raw
    ? { prompt: input, images: options.images?.map(encodeImage) }
    : encodeConversation(input as Conversation, options.images);
  return { method: "score", ...source, continuations, ...encodeOptions(options) } as wire.Score;
}

export function embedRequest(input: string | readonly string[], options: EmbedOptions) {
  const fields = only(options, ["prompt_name", "dimensions", "truncate"]);
  return { method: "embed", input, ...fields } as wire.Embed;
}

export function rerankRequest(query: string, documents: readonly string[], options: RerankOptions) {
  return { method: "rerank", query, documents, ...only(options, ["truncate"]) } as wire.Rerank;
}

/** The fields of a request that has no `options`. */
function only({ signal, onProgress, ...fields }: CallOptions, known: string[]): object {
  const unknown = Object.keys(fields).find((name) => !known.includes(name));
  if (unknown) throw new DriverError("invalid_request", `unknown option ${unknown}`);
  return fields;
}

/** Sorts flat options into the request's own fields and its `options`. */
function encodeOptions({ signal, onProgress, images, tools, schema, ...rest }: GenerateOptions) {
  const fields: Record<string, unknown> = {};
  const options: Record<string, unknown> = {};
  for (const [name, value] of Object.entries(rest)) {
    if (PATHS.has(name)) fields[name] = typeof value === "string" ? resolve(value) : value;
    else if (FIELDS.has(name)) fields[name] = value;
    else if (OPTIONS.has(name)) options[name] = value;
    // The driver would only log a misspelt option, where no caller looks.
    else throw new DriverError("invalid_request", `unknown option ${name}`);
  }
  if (schema) options.response_format ??= responseFormat(schema);
  return { ...fields, tools: tools?.map(encodeTool), options: options as wire.Options };
}

function responseFormat(schema: Schema): wire.Options["response_format"] {
  const described = toJsonSchema(schema);
  return described ? { type: "json_schema", schema: described } : { type: "json_object" };
}

export function parametersOf(tool: FunctionTool): Schema | undefined {
  return tool.parameters ?? tool.inputSchema ?? tool.input_schema;
}

function encodeTool(tool: Tool): Record<string, unknown> {
  const source = "function" in tool ? tool.function : tool;
  const { inputSchema, input_schema, ...definition } = source;
  const schema = parametersOf(source);
  const parameters = schema && toJsonSchema(schema);
  if (schema && !parameters) {
    const message = `tool ${definition.name}: its parameters cannot be written as a JSON Schema`;
    throw new DriverError("invalid_request", message);
  }
  return { type: "function", function: { ...definition, parameters } };
}
