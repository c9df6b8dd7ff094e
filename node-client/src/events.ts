/** What passes between the client and the driver. */

import type * as wire from "./wire.js";

export type Request =
  | wire.Chat
  | wire.Generate
  | wire.Tokenize
  | wire.Score
  | wire.Embed
  | wire.Rerank
  | wire.CachePrefill
  | wire.Capabilities
  | wire.Ready
  | wire.Stats;
export type StreamEvent =
  wire.Progress | wire.Reasoning | wire.Text | wire.ToolCallDelta | wire.ToolCall;
export type Ending = { id: number } & (wire.Finished | wire.Result);

export interface Progress {
  /** `install` is uv fetching Python packages, whose total is unknown. */
  stage: wire.Progress["stage"] | "install";
  done: number;
  total: number;
}

export function progressListener(onProgress: ((progress: Progress) => void) | undefined) {
  return (event: StreamEvent): void => {
    if (event.type === "progress") {
      onProgress?.({ stage: event.stage, done: event.done, total: event.total });
    }
  };
}
