/** Conversations and images as the driver takes them. */

import { resolve } from "node:path";
import { fileURLToPath } from "node:url";
import { DriverError } from "./errors.js";
import type { Conversation, Image, Message, Part } from "./messages.js";
import type * as wire from "./wire.js";

/** A new list of the messages, in which `attached` images open the last user message. */
export function toMessages(conversation: Conversation, attached: readonly Image[] = []): Message[] {
  const turns: readonly Message[] =
    typeof conversation === "string" ? [{ role: "user", content: conversation }] : conversation;
  if (!Array.isArray(turns) || !turns.every((turn) => turn && typeof turn === "object")) {
    throw new DriverError("invalid_request", "messages: expected a string or a list of messages");
  }
  const host = attached.length > 0 ? turns.findLastIndex(({ role }) => role === "user") : undefined;
  if (host === -1) throw new DriverError("invalid_request", "images: there is no user message");
  return turns.map((turn, index) =>
    index === host ? { ...turn, content: withImages(attached, turn.content) } : turn,
  );
}

/** Moves the images out of the messages. */
export function encodeConversation(
  conversation: Conversation,
  attached?: readonly Image[],
): { messages: wire.Message[]; images: string[] } {
  const images: string[] = [];
  const encodePart = (part: Part): wire.TextPart | wire.ImagePart => {
    // The driver itself reads the image parts of other APIs, which hold their own data.
    if (part?.type !== "image" || "source" in part || "data" in part) return part;
    images.push(encodeImage(part.image));
    return { type: "image" };
  };
  const messages = toMessages(conversation, attached).map(
    ({ content, ...turn }) =>
      ({
        ...turn,
        content: Array.isArray(content) ? content.map(encodePart) : content,
      }) as wire.Message,
  );
  return { messages, images };
}

function withImages(images: readonly Image[], content: Message["content"]): Part[] {
  const rest: readonly Part[] =
    typeof content === "string" ? [{ type: "text", text: content }] : (content ?? []);
  return [...images.map((image): Part => ({ type: "image", image })), ...rest];
}

export function encodeImage(image: Image): string {
  if (image instanceof Uint8Array) {
    // The driver tells the format from the bytes.
    const bytes = Buffer.from(image.buffer, image.byteOffset, image.byteLength);
    return `data:image/*;base64,${bytes.toString("base64")}`;
  }
  if (typeof image !== "string" && !(image instanceof URL)) {
    throw new DriverError("invalid_request", "image: expected a path, a URL or a Uint8Array");
  }
  const source = String(image);
  if (source.startsWith("file://")) return fileURLToPath(source);
  // The driver's working directory stays what it was at load, and the caller's may not.
  return /^(data:|\w+:\/\/)/.test(source) ? source : resolve(source);
}
