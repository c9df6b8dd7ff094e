export { DriverError, type ErrorCode } from "./errors.js";
export type { Progress, StreamEvent } from "./events.js";
export type { Generation } from "./generation.js";
export type { Conversation, Image, Message, Part } from "./messages.js";
export { type LoadOptions, load, type Model } from "./model.js";
export type {
  CallOptions,
  CompleteOptions,
  EmbedOptions,
  GenerateOptions,
  PrefillOptions,
  Prompt,
  PromptOptions,
  RerankOptions,
  Tool,
} from "./requests.js";
export type { PartialResult, Result, ToolCall, Usage } from "./result.js";
export type { JsonSchema, Schema, StandardSchema } from "./schema.js";
export type { RunnableTool, RunToolsOptions, RunToolsResult, ToolContext } from "./tool-loop.js";
export type * as wire from "./wire.js";
