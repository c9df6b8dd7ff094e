/** What a generation's events add up to. */

import type { StreamEvent } from "./events.js";
import type { Message } from "./messages.js";
import type * as wire from "./wire.js";

export interface ToolCall {
  id: string;
  name: string;
  arguments: Record<string, unknown>;
}

export type Usage = Omit<wire.Finished, keyof Outcome | "type">;
type Outcome = Pick<
  wire.Finished,
  | "finish_reason"
  | "stop_sequence"
  | "seed"
  | "logprobs"
  | "prompt_logprobs"
  | "candidates"
  | "dropped_messages"
>;

interface Content {
  text: string;
  reasoning: string;
  tool_calls: ToolCall[];
  /** The assistant's turn, ready to append to the history. */
  message: Message;
}

export interface Result<T = undefined> extends Content, Outcome {
  /** The reply, parsed by the call's `schema`. */
  object: T;
  usage: Usage;
}

/** Usage and the finish reason are there if the driver had reported them by then. */
export type PartialResult = Content & Partial<Outcome & { usage: Usage }>;

export class ResultBuilder {
  #text = "";
  #reasoning = "";
  readonly #calls: ToolCall[] = [];

  add(event: StreamEvent): void {
    if (event.type === "text") this.#text += event.text;
    else if (event.type === "reasoning") this.#reasoning += event.text;
    else if (event.type === "tool_call") {
      this.#calls.push({ id: event.call_id, name: event.name, arguments: event.arguments });
    }
  }

  content(): Content {
    const message: Message = { role: "assistant", content: this.#text };
    if (this.#reasoning) message.reasoning_content = this.#reasoning;
    if (this.#calls.length > 0) {
      message.tool_calls = this.#calls.map(({ id, ...call }) => ({
        id,
        type: "function",
        function: call,
      }));
    }
    return { text: this.#text, reasoning: this.#reasoning, tool_calls: this.#calls, message };
  }

  finish(ending: wire.Finished & { id: number }): Result {
    const { id, type, finish_reason, stop_sequence, seed, ...rest } = ending;
    const { logprobs, prompt_logprobs, candidates, dropped_messages, ...usage } = rest;
    const outcome = {
      finish_reason,
      stop_sequence,
      seed,
      logprobs,
      prompt_logprobs,
      candidates,
      dropped_messages,
    };
    return { ...this.content(), object: undefined, ...outcome, usage };
  }
}
