/** Conversations as callers write them, with each image where it belongs. */

import type * as wire from "./wire.js";

/** A path, a file or data URL, or the bytes of an image file. */
export type Image = string | URL | Uint8Array;
export type Part = wire.TextPart | (wire.ImagePart & { image: Image });
export interface Message extends Omit<wire.Message, "content"> {
  content?: string | readonly Part[] | null;
}
/** A string is one user message. */
export type Conversation = string | readonly Message[];
