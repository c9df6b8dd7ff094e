// Generated from the driver's Python types by `npm run wire`.

export const OPTION_NAMES = [
  "max_tokens",
  "temperature",
  "top_p",
  "top_k",
  "min_p",
  "repetition_penalty",
  "repetition_context_size",
  "presence_penalty",
  "frequency_penalty",
  "logit_bias",
  "seed",
  "stop",
  "logprobs",
  "prompt_logprobs",
  "response_format",
  "tool_choice",
  "parallel_tool_calls",
  "verbatim",
  "stream_tool_calls",
  "overflow",
  "max_reasoning_tokens",
  "template_args",
  "num_beams",
  "n",
  "length_penalty",
  "early_stopping",
  "speculate",
  "primer",
  "trust_remote_code"
] as const;
export const SETTING_NAMES = [
  "model",
  "revision",
  "subfolder",
  "adapter",
  "dtype",
  "device",
  "backend",
  "trust_remote_code",
  "stock_ops",
  "drafter",
  "draft_block_size",
  "kv_bits",
  "memory",
  "cache_memory",
  "cache_dir",
  "cache_disk",
  "shards",
  "hostfile"
] as const;

export interface Alternative {
  id: number;
  text: string;
  logprob: number;
}
export interface CachePrefill {
  method: "cache_prefill";
  id?: string | number | null;
  tools?: {
    [k: string]: unknown;
  }[];
  reasoning_effort?: string | null;
  primer?: string;
  options?: Options;
  images?: string[];
  maxImageSize?: number;
  /**
   * @minItems 1
   */
  messages: Message[];
  cache_path?: string | null;
  base_cache_path?: string | null;
  trim_to_tokens?: number | null;
  prefix_offsets?: number[] | null;
  prefix_hashes?: string[] | null;
}
export interface Options {
  max_tokens?: number | null;
  temperature?: number | null;
  top_p?: number | null;
  top_k?: number | null;
  min_p?: number | null;
  repetition_penalty?: number;
  repetition_context_size?: number;
  presence_penalty?: number;
  frequency_penalty?: number;
  logit_bias?: {
    [k: string]: number;
  };
  seed?: number | null;
  stop?: string | string[];
  logprobs?: number | null;
  prompt_logprobs?: number | null;
  response_format?:
    (JsonSchemaFormat | JsonObjectFormat | RegexFormat | LarkFormat | TextFormat) | null;
  tool_choice?: ("auto" | "none" | "required") | NamedTool;
  parallel_tool_calls?: boolean | null;
  verbatim?: boolean;
  stream_tool_calls?: boolean;
  overflow?: "drop_oldest" | "error";
  max_reasoning_tokens?: number | null;
  template_args?: {
    [k: string]: unknown;
  };
  num_beams?: number;
  n?: number;
  length_penalty?: number;
  early_stopping?: boolean;
  speculate?: boolean;
  primer?: string;
  trust_remote_code?: boolean;
}
export interface JsonSchemaFormat {
  type: "json_schema";
  schema?:
    | {
        [k: string]: unknown;
      }
    | boolean
    | null;
  json_schema?: NestedSchema | null;
}
export interface NestedSchema {
  schema:
    | {
        [k: string]: unknown;
      }
    | boolean;
}
export interface JsonObjectFormat {
  type: "json_object";
}
export interface RegexFormat {
  type: "regex";
  pattern: string;
}
export interface LarkFormat {
  type: "lark";
  grammar: string;
}
export interface TextFormat {
  type: "text";
}
export interface NamedTool {
  function: FunctionName;
  type?: "function";
}
export interface FunctionName {
  name: string;
}
export interface Message {
  role: "assistant" | "developer" | "function" | "system" | "tool" | "user";
  content?: string | (TextPart | ImagePart | ToolResultPart)[] | null;
  reasoning_content?: string | null;
  tool_calls?: MessageToolCall[] | null;
  tool_call_id?: string | null;
  name?: string | null;
}
export interface TextPart {
  type: "text";
  text: string;
}
export interface ImagePart {
  type: "image";
}
export interface ToolResultPart {
  type: "tool_result";
  tool_use_id?: string | null;
  content?: string | (TextPart | ImagePart)[];
  is_error?: boolean;
}
export interface MessageToolCall {
  function: FunctionCall;
  id?: string | null;
  type?: "function";
}
export interface FunctionCall {
  name: string;
  arguments?:
    | string
    | {
        [k: string]: unknown;
      };
}
export interface CachePrefillResult {
  cache_path?: string | null;
  token_count: number;
  cached_tokens: number;
  prefix_offsets?: number[] | null;
  prefix_hashes?: string[] | null;
}
export interface CacheStats {
  memory: TierStats;
  disk: TierStats | null;
  hits: number;
  misses: number;
  cached_tokens: number;
}
export interface TierStats {
  entries: number;
  bytes: number;
  limit: number;
}
export interface Cancel {
  method: "cancel";
  id?: string | number | null;
}
export interface Candidate {
  text: string;
  score: number;
  finish_reason: "cancelled" | "length" | "stop" | "tool_calls";
}
export interface Capabilities {
  method: "capabilities";
  id?: string | number | null;
}
export interface CapabilitiesResult {
  methods: string[];
  model_kind: "embedding" | "lm" | "reranker" | "vlm";
  special_tokens: {
    [k: string]: SpecialToken | SpecialTokenPair;
  };
  features: Features;
  chat_restrictions?: ChatRestrictions | null;
  protocol_version: number;
  limits: Limits;
}
export interface SpecialToken {
  text: string;
  id: number;
}
export interface SpecialTokenPair {
  start: SpecialToken;
  end: SpecialToken;
}
export interface Features {
  apply_chat_template: boolean;
  vocab_size: number;
  model_max_length: number;
  chat_template?: ChatTemplateInfo | null;
}
export interface ChatTemplateInfo {
  supported_roles: string[];
  preview: string;
  constraints: {
    [k: string]: boolean;
  };
  tool_call_format?: ToolCallFormat | null;
}
export interface ToolCallFormat {
  tool_parser_type?: string | null;
  call_start?: string | null;
  call_end?: string | null;
  response_start?: string | null;
  response_end?: string | null;
}
export interface ChatRestrictions {
  single_system_at_start?: boolean;
  max_system_messages?: (0 | 1) | null;
  alternating_turns?: boolean;
  requires_user_last?: boolean;
  allow_empty_messages?: boolean;
}
export interface Limits {
  request_bytes?: number;
  nesting?: number;
  queued_requests?: number;
  queued_bytes?: number;
  images?: number;
  image_bytes?: number;
  image_pixels?: number;
  schema_bytes?: number;
  schema_parts?: number;
  schema_branches?: number;
  beams?: number;
  stop_strings?: number;
  stop_string_length?: number;
  logprobs?: number;
  texts?: number;
}
export interface Chat {
  method: "chat";
  id?: string | number | null;
  tools?: {
    [k: string]: unknown;
  }[];
  reasoning_effort?: string | null;
  primer?: string;
  options?: Options;
  images?: string[];
  maxImageSize?: number;
  /**
   * @minItems 1
   */
  messages: Message[];
  cache_path?: string | null;
  cache_trim_tokens?: number | null;
}
export interface Completion {
  method: "completion";
  id?: string | number | null;
  tools?: {
    [k: string]: unknown;
  }[];
  reasoning_effort?: string | null;
  primer?: string;
  options?: Options;
  images?: string[];
  maxImageSize?: number;
  prompt: string | number[];
  suffix?: string | null;
  cache_path?: string | null;
  cache_trim_tokens?: number | null;
}
export interface ContinuationScore {
  logprob: number;
  token_count: number;
  greedy: boolean;
}
export interface Embed {
  method: "embed";
  id?: string | number | null;
  input: string | string[];
  prompt_name?: string | null;
  dimensions?: number | null;
  truncate?: boolean;
}
export interface EmbedResult {
  embeddings: number[][];
  prompt_tokens: number;
}
export interface EngineStats {
  device: string;
  attention: string;
  shortcuts: string[];
  failed: string[];
}
export interface Error {
  type: "error";
  error: string;
  code:
    | "context_overflow"
    | "internal"
    | "invalid_output"
    | "invalid_request"
    | "io_error"
    | "limit_exceeded"
    | "load_failed"
    | "unsupported";
  prompt_tokens?: number | null;
  context_length?: number | null;
}
export interface Finished {
  type: "done";
  finish_reason: "cancelled" | "length" | "stop" | "tool_calls";
  prompt_tokens: number;
  generation_tokens: number;
  cached_tokens: number;
  seed: number;
  decode_steps: number;
  draft_tokens: number;
  accepted_tokens: number;
  timings: Timings;
  cache_loaded?: boolean | null;
  logprobs?: Logprob[] | null;
  prompt_logprobs?: (Logprob | null)[] | null;
  candidates?: Candidate[] | null;
  stop_sequence?: string | null;
  dropped_messages?: number | null;
}
export interface Timings {
  queue_ms: number;
  prefill_ms: number;
  decode_ms: number;
}
export interface Logprob {
  id: number;
  text: string;
  logprob: number;
  top: Alternative[];
}
export interface FormatTest {
  method: "format_test";
  id?: string | number | null;
  tools?: {
    [k: string]: unknown;
  }[];
  reasoning_effort?: string | null;
  primer?: string;
  options?: Options;
  images?: string[];
  maxImageSize?: number;
  /**
   * @minItems 1
   */
  messages: Message[];
}
export interface FormatTestResult {
  formatted_prompt: string | null;
  template_applied: boolean;
  model_specific_processing: Message[] | null;
  error?: string | null;
}
export interface Generate {
  method: "generate";
  id?: string | number | null;
  tools?: {
    [k: string]: unknown;
  }[];
  reasoning_effort?: string | null;
  primer?: string;
  options?: Options;
  images?: string[];
  maxImageSize?: number;
  prompt: string | number[];
  suffix?: string | null;
  cache_path?: string | null;
  cache_trim_tokens?: number | null;
}
export interface MemoryStats {
  weights: number;
  active: number;
  limit: number;
  process: number;
}
export interface Progress {
  type: "progress";
  stage: "compile" | "download" | "load" | "prefill";
  done: number;
  total: number;
}
export interface QueueStats {
  running: number;
  waiting: number;
}
export interface Ready {
  method: "ready";
  id?: string | number | null;
}
export interface Reasoning {
  type: "reasoning";
  text: string;
}
export interface Render {
  method: "render";
  id?: string | number | null;
  tools?: {
    [k: string]: unknown;
  }[];
  reasoning_effort?: string | null;
  primer?: string;
  options?: Options;
  images?: string[];
  maxImageSize?: number;
  /**
   * @minItems 1
   */
  messages: Message[];
}
export interface RenderResult {
  formatted_prompt: string | null;
  error?: string | null;
}
export interface Rerank {
  method: "rerank";
  id?: string | number | null;
  query: string;
  documents: string[];
  truncate?: boolean;
}
export interface RerankResult {
  scores: number[];
  prompt_tokens: number;
}
export interface Result {
  type: "done";
  result: unknown;
}
export interface Score {
  method: "score";
  id?: string | number | null;
  tools?: {
    [k: string]: unknown;
  }[];
  reasoning_effort?: string | null;
  primer?: string;
  options?: Options;
  images?: string[];
  maxImageSize?: number;
  prompt?: string | number[] | null;
  messages?: Message[] | null;
  continuations: (string | number[])[];
}
export interface ScoreResult {
  scores: ContinuationScore[];
}
export interface Settings {
  model?: string;
  revision?: string | null;
  subfolder?: string | null;
  adapter?: string | null;
  dtype?: ("bfloat16" | "float16" | "float32") | null;
  device?: ("cpu" | "gpu") | null;
  backend?: "auto" | "lm" | "optiq" | "vlm";
  trust_remote_code?: boolean;
  stock_ops?: boolean;
  drafter?: string | null;
  draft_block_size?: number | null;
  kv_bits?: number | null;
  memory?: number | null;
  cache_memory?: number | null;
  cache_dir?: string | null;
  cache_disk?: number;
  shards?: number | null;
  hostfile?: string | null;
}
export interface Stats {
  method: "stats";
  id?: string | number | null;
}
export interface StatsResult {
  memory: MemoryStats;
  cache: CacheStats;
  queue: QueueStats;
  steps: number;
  computed_tokens: number;
  engine: EngineStats;
}
export interface Text {
  type: "text";
  text: string;
  logprobs?: Logprob[] | null;
}
export interface Tokenize {
  method: "tokenize";
  id?: string | number | null;
  tools?: {
    [k: string]: unknown;
  }[];
  reasoning_effort?: string | null;
  primer?: string;
  options?: Options;
  images?: string[];
  maxImageSize?: number;
  messages?: Message[] | null;
  text?: string | null;
}
export interface TokenizeResult {
  token_ids: number[];
  token_count: number;
  error?: string | null;
}
export interface ToolCall {
  type: "tool_call";
  name: string;
  arguments: {
    [k: string]: unknown;
  };
  call_id: string;
}
export interface ToolCallDelta {
  type: "tool_call_delta";
  call_id: string;
  arguments: string;
  name?: string | null;
}
