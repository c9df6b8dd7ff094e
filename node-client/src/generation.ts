import type { Pending } from "./connection.js";
import { abortable, abortError, DriverError, throwIfAborted } from "./errors.js";
import { type Ending, progressListener, type Request, type StreamEvent } from "./events.js";
import type { GenerateOptions } from "./requests.js";
import { type Result, ResultBuilder } from "./result.js";
import { parseOutput, type Schema } from "./schema.js";
import type { Supervisor } from "./supervisor.js";
import type * as wire from "./wire.js";

const DONE = { done: true, value: undefined } as const;
type Done = typeof DONE;

/**
 * A reply as it is made. Iterate it for text, or `events()` for everything.
 *
 * Events wait here for a slow consumer. Pausing the shared pipe instead would stall every other
 * call, and deadlock a loop that awaits one. What waits is at most one reply.
 */
export class Generation<T = undefined> implements AsyncIterable<string> {
  /** Settles when the reply ends, whether or not anyone iterates. */
  readonly result: Promise<Result<T>>;
  readonly #signal?: AbortSignal;
  readonly #events: StreamEvent[] = [];
  #ended = false;
  #waiting: (() => void)[] = [];
  #cancelled = false;
  #pending?: Pending;
  #iterated = false;

  /** `request` is a function so that a bad argument, too, arrives as a rejection. */
  constructor(driver: Supervisor, request: () => Request, options: GenerateOptions) {
    this.#signal = options.signal;
    this.result = this.#run(driver, request, options) as Promise<Result<T>>;
    // This also marks a failure as handled, for callers who meet it in their loop.
    const end = () => {
      this.#ended = true;
      this.#wake();
    };
    this.result.then(end, end);
  }

  [Symbol.asyncIterator](): AsyncIterableIterator<string> {
    return this.#iterate((event) => (event.type === "text" && event.text) || undefined);
  }

  /** Progress, reasoning, text, pieces of tool calls and whole ones, in order. */
  events(): AsyncIterableIterator<StreamEvent> {
    return this.#iterate((event) => event);
  }

  /** Ends the reply as leaving its loop does: `result` resolves with what was made so far. */
  cancel(): void {
    this.#cancelled = true;
    this.#pending?.cancel();
  }

  /** Not an async generator, whose extra promises per token show in a fast model's throughput. */
  #iterate<Item>(pick: (event: StreamEvent) => Item | undefined): AsyncIterableIterator<Item> {
    if (this.#iterated) throw new DriverError("invalid_request", "a stream is read only once");
    this.#iterated = true;
    let position = 0;
    const take = (resolve: (next: IteratorResult<Item> | Promise<Done>) => void): void => {
      while (position < this.#events.length && !this.#signal?.aborted) {
        const value = pick(this.#events[position++] as StreamEvent);
        if (value === undefined) continue;
        resolve({ done: false, value });
        return;
      }
      if (this.#ended) resolve(this.#finish());
      else this.#waiting.push(() => take(resolve));
    };
    return {
      next: () => new Promise(take),
      return: async () => {
        this.cancel();
        return DONE;
      },
      [Symbol.asyncIterator]() {
        return this;
      },
    };
  }

  async #finish(): Promise<Done> {
    const partial = await this.result;
    // The driver may have finished before the signal fired, with the consumer still behind.
    if (this.#signal?.aborted) throw Object.assign(abortError(this.#signal), { partial });
    return DONE;
  }

  #wake(): void {
    const waiting = this.#waiting;
    this.#waiting = [];
    for (const resume of waiting) resume();
  }

  async #run(driver: Supervisor, request: () => Request, options: GenerateOptions) {
    const { signal, schema } = options;
    const builder = new ResultBuilder();
    const report = progressListener(options.onProgress);
    const onEvent = (event: StreamEvent) => {
      builder.add(event);
      this.#events.push(event);
      this.#wake();
      report(event);
    };

    let result: Result | undefined;
    try {
      // Built before the first await, since callers go on to change their history.
      const built = request();
      const connection = await driver.connect(signal);
      this.#pending = connection.send(built, onEvent, signal);
      if (this.#cancelled) this.#pending.cancel();
      result = builder.finish((await this.#pending.ending) as Ending & wire.Finished);
      throwIfAborted(signal);
      if (!schema) return result;
      return { ...result, object: await abortable(parseResult(result, schema), signal) };
    } catch (error) {
      if (error instanceof DriverError) error.partial = result ?? builder.content();
      throw error;
    }
  }
}

async function parseResult({ text, finish_reason }: Result, schema: Schema): Promise<unknown> {
  if (finish_reason === "tool_calls") return undefined;
  if (finish_reason === "stop") return parseOutput(text, schema);
  // Even if it parses: the 12 of a number cut short is not 125.
  const message = `the reply was cut short (${finish_reason}) before it completed the schema`;
  throw new DriverError("incomplete_output", message);
}
