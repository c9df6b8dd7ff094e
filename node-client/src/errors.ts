import type { Message } from "./messages.js";
import type { PartialResult } from "./result.js";
import type * as wire from "./wire.js";

/** The protocol's codes, then those for failures that only the client can see. */
export type ErrorCode = wire.Error["code"] | "aborted" | "closed" | "crashed" | "incomplete_output";

/** Every failure of a call. */
export class DriverError extends Error {
  readonly code: ErrorCode;
  /** What a generation had produced when it failed. */
  partial?: PartialResult;
  /** The history that a tool loop had reached, with a result for every call in it. */
  messages?: Message[];
  /** With `context_overflow`: how many tokens the prompt has at least. */
  prompt_tokens?: number;
  /** With `context_overflow`: how many tokens the model's context holds. */
  context_length?: number;

  constructor(code: ErrorCode, message: string, options?: ErrorOptions) {
    super(message, options);
    this.code = code;
    // Libraries recognise a cancellation by this name.
    this.name = code === "aborted" ? "AbortError" : "DriverError";
  }
}

export function reportedError(event: wire.Error): DriverError {
  const { code, error, prompt_tokens, context_length } = event;
  const counts = code === "context_overflow" ? { prompt_tokens, context_length } : {};
  return Object.assign(new DriverError(code, error), counts);
}

export function abortError(signal: AbortSignal): DriverError {
  return new DriverError("aborted", "the call was aborted", { cause: signal.reason });
}

export function throwIfAborted(signal: AbortSignal | undefined): void {
  if (signal?.aborted) throw abortError(signal);
}

export function closedError(): DriverError {
  return new DriverError("closed", "the model was closed");
}

/** Waits for `work`, but no longer than until `signal` aborts. */
export function abortable<T>(work: Promise<T>, signal: AbortSignal | undefined): Promise<T> {
  if (!signal) return work;
  return new Promise((resolve, reject) => {
    const abort = () => reject(abortError(signal));
    if (signal.aborted) abort();
    else signal.addEventListener("abort", abort, { once: true });
    work.then(resolve, reject).finally(() => signal.removeEventListener("abort", abort));
  });
}
