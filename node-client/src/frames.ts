import { StringDecoder } from "node:string_decoder";

/** Cuts the driver's output into NUL-terminated frames, wherever the pipe splits it. */
export class FrameReader {
  readonly #decoder = new StringDecoder("utf8");
  #unfinished = "";

  push(chunk: Buffer): string[] {
    // Only the new text is searched, so a long frame costs linear time.
    const frames = this.#decoder.write(chunk).split("\0");
    frames[0] = this.#unfinished + frames[0];
    this.#unfinished = frames.pop() ?? "";
    return frames;
  }
}
