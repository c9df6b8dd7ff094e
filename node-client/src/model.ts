/// <reference lib="esnext.disposable" preserve="true" />

import { DriverError } from "./errors.js";
import { progressListener, type Request } from "./events.js";
import { Generation } from "./generation.js";
import type { Conversation } from "./messages.js";
import {
  type CallOptions,
  type CompleteOptions,
  chatRequest,
  completeRequest,
  type EmbedOptions,
  embedRequest,
  type GenerateOptions,
  type PrefillOptions,
  type Prompt,
  type PromptOptions,
  prefillRequest,
  type RerankOptions,
  rerankRequest,
  scoreRequest,
  type Tool,
  tokenizeRequest,
} from "./requests.js";
import type { Result } from "./result.js";
import type { Infer, Schema } from "./schema.js";
import { type DriverOptions, Supervisor } from "./supervisor.js";
import { type RunToolsOptions, type RunToolsResult, runTools } from "./tool-loop.js";
import type * as wire from "./wire.js";

export interface LoadOptions extends DriverOptions {
  /** Stops the load. It has no effect once `load` has resolved. */
  signal?: AbortSignal;
}

type MaybeSchema = Schema | undefined;
type MaybeTools = readonly Tool[] | undefined;
type Typed<S, T, Options = GenerateOptions> = Omit<Options, "schema" | "tools"> & {
  schema?: S;
  tools?: T;
};
/** A model that has tools may call one instead of answering, and then there is no object. */
type Output<S, T> = S extends undefined
  ? undefined
  : Infer<S> | (T extends undefined ? never : undefined);

/** Starts a driver for a Hugging Face id or a local folder, and waits for its weights. */
export async function load(name: string, { signal, ...options }: LoadOptions = {}): Promise<Model> {
  const driver = new Supervisor(name, options);
  try {
    await driver.connect(signal);
  } catch (error) {
    void driver.close();
    throw error;
  }
  return new Model(name, driver);
}

/** A loaded model. Calls may overlap freely: the driver batches them. */
export class Model implements AsyncDisposable {
  readonly name: string;
  readonly #driver: Supervisor;

  constructor(name: string, driver: Supervisor) {
    this.name = name;
    this.#driver = driver;
  }

  /** The driver's process id, while one is running. */
  get pid(): number | undefined {
    return this.#driver.pid;
  }

  /** The assistant's next turn. */
  chat<S extends MaybeSchema = undefined, T extends MaybeTools = undefined>(
    conversation: Conversation,
    options?: Typed<S, T>,
  ): Promise<Result<Output<S, T>>> {
    return this.stream(conversation, options).result;
  }

  /** The assistant's next turn as it is made. Leaving the loop early cancels it. */
  stream<S extends MaybeSchema = undefined, T extends MaybeTools = undefined>(
    conversation: Conversation,
    options: Typed<S, T> = {},
  ): Generation<Output<S, T>> {
    return new Generation(this.#driver, () => chatRequest(conversation, options), options);
  }

  /** Runs the tools that the model calls, until it answers or `max_steps` makes it. */
  runTools<const P extends readonly unknown[], S extends MaybeSchema = undefined>(
    conversation: Conversation,
    options: RunToolsOptions<P> & { schema?: S },
  ): Promise<RunToolsResult<Output<S, undefined>>> {
    const answer = runTools(this.chat.bind(this), conversation, options as RunToolsOptions);
    return answer as Promise<RunToolsResult<Output<S, undefined>>>;
  }

  /** Continues text or token ids as they are, with no chat template. */
  complete<S extends MaybeSchema = undefined, T extends MaybeTools = undefined>(
    prompt: Prompt,
    options?: Typed<S, T, CompleteOptions>,
  ): Promise<Result<Output<S, T>>> {
    return this.streamCompletion(prompt, options).result;
  }

  /** `complete`, as it is made. */
  streamCompletion<S extends MaybeSchema = undefined, T extends MaybeTools = undefined>(
    prompt: Prompt,
    options: Typed<S, T, CompleteOptions> = {},
  ): Generation<Output<S, T>> {
    return new Generation(this.#driver, () => completeRequest(prompt, options), options);
  }

  /** How likely each continuation is, after text or ids as they are, or after messages. */
  async score(
    input: Prompt | Conversation,
    continuations: readonly Prompt[],
    options: PromptOptions = {},
  ): Promise<wire.ScoreResult> {
    return this.#ask(scoreRequest(input, continuations, options), options);
  }

  /** A vector for each text, from an embedding model. */
  async embed(
    input: string | readonly string[],
    options: EmbedOptions = {},
  ): Promise<wire.EmbedResult> {
    return this.#ask(embedRequest(input, options), options);
  }

  /** A reranking model's raw score for each document, in the documents' order. */
  async rerank(
    query: string,
    documents: readonly string[],
    options: RerankOptions = {},
  ): Promise<wire.RerankResult> {
    return this.#ask(rerankRequest(query, documents, options), options);
  }

  /** The token ids of a text, or of messages under the chat template. */
  async tokenize(input: Conversation, options: PromptOptions = {}): Promise<number[]> {
    const request = tokenizeRequest(input, options);
    return (await this.#ask<wire.TokenizeResult>(request, options)).token_ids;
  }

  /** Computes the start of a conversation ahead of time, in memory or into `cache_path`. */
  async prefill(
    conversation: Conversation,
    options: PrefillOptions = {},
  ): Promise<wire.CachePrefillResult> {
    return this.#ask(prefillRequest(conversation, options), options);
  }

  capabilities(options: CallOptions = {}): Promise<wire.CapabilitiesResult> {
    return this.#ask({ method: "capabilities" }, options);
  }

  stats(options: CallOptions = {}): Promise<wire.StatsResult> {
    return this.#ask({ method: "stats" }, options);
  }

  /** Rejects pending calls, and resolves once the driver has exited. */
  close(): Promise<void> {
    return this.#driver.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async #ask<T>(request: Request, { signal, onProgress }: CallOptions): Promise<T> {
    // Copied before the first await, since callers go on to change their lists.
    const own = Object.entries(request).map(([key, value]) => [
      key,
      Array.isArray(value) ? [...value] : value,
    ]);
    const connection = await this.#driver.connect(signal);
    const { ending } = connection.send(
      Object.fromEntries(own),
      progressListener(onProgress),
      signal,
    );
    const ended = await ending;
    if ("result" in ended) return ended.result as T;
    // A driver that is told to stop cancels what it is working on.
    throw new DriverError("crashed", "the driver was stopped before it answered");
  }
}
