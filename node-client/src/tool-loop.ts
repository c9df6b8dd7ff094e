/** Asks the model, runs the tools it calls, and asks again until it answers. */

import { toMessages } from "./conversation.js";
import { abortable, DriverError, throwIfAborted } from "./errors.js";
import type { Conversation, Message } from "./messages.js";
import { type FunctionTool, type GenerateOptions, parametersOf } from "./requests.js";
import type { Result, ToolCall } from "./result.js";
import { type Schema, type StandardSchema, validate } from "./schema.js";

const DEFAULT_STEPS = 10;

export interface ToolContext {
  /** The call as the model wrote it. */
  call: ToolCall;
  signal?: AbortSignal;
}

type Arguments<P> = P extends StandardSchema<infer T> ? T : Record<string, unknown>;

/** A tool with the function that carries it out. */
export interface RunnableTool<P = unknown> extends Omit<FunctionTool, "parameters"> {
  parameters?: P & Schema;
  /** A string goes to the model as it is, any other value as JSON, and an error as its message. */
  execute(args: Arguments<P>, context: ToolContext): unknown;
}

export interface RunToolsOptions<P extends readonly unknown[] = readonly unknown[]>
  extends Omit<GenerateOptions, "tools"> {
  tools: { readonly [K in keyof P]: RunnableTool<P[K]> };
  /** The most replies to ask for. The last of them may call no tool. */
  max_steps?: number;
  /** Called with each reply, before its calls run. */
  onStep?: (reply: Result<unknown>) => unknown;
}

/** The last reply, and how the loop came to it. */
export interface RunToolsResult<T = undefined> extends Result<T> {
  /** The conversation that was given, then every reply and tool result. */
  messages: Message[];
  steps: Result<unknown>[];
}

type Chat = (messages: Message[], options: GenerateOptions) => Promise<Result<unknown>>;

export async function runTools(
  chat: Chat,
  conversation: Conversation,
  options: RunToolsOptions,
): Promise<RunToolsResult<unknown>> {
  const { max_steps = DEFAULT_STEPS, onStep, images, tool_choice, primer, ...everyStep } = options;
  const { tools, signal } = options;
  checkOptions(tools, max_steps);
  const messages = toMessages(conversation, images);
  const steps: Result<unknown>[] = [];
  let unanswered: ToolCall[] = [];
  try {
    while (true) {
      // A choice that forces a call would force one for ever, so it holds for the first step only.
      const own: GenerateOptions = steps.length === 0 ? { tool_choice, primer } : {};
      const last = steps.length + 1 === max_steps;
      if (last) own.tool_choice = "none";
      const reply = await chat(messages, { ...everyStep, ...own });
      steps.push(reply);
      messages.push(reply.message);
      unanswered = [...reply.tool_calls];
      await abortable(Promise.resolve(onStep?.(reply)), signal);
      if (last || reply.tool_calls.length === 0) return { ...reply, messages, steps };
      // In the order written, since a later call may count on an earlier one's effect.
      for (const call of reply.tool_calls) {
        throwIfAborted(signal);
        messages.push(toolMessage(call, await abortable(runCall(tools, call, signal), signal)));
        unanswered.shift();
      }
    }
  } catch (error) {
    // Tools have had their effects, so the caller gets a history that can be sent again.
    if (error instanceof DriverError) {
      error.messages = [...messages, ...unanswered.map((call) => toolMessage(call, told(error)))];
    }
    throw error;
  }
}

function checkOptions(tools: RunToolsOptions["tools"], max_steps: number): void {
  if (!Number.isInteger(max_steps) || max_steps < 1) {
    throw new DriverError("invalid_request", "max_steps: expected a whole number, at least 1");
  }
  if (!Array.isArray(tools)) throw new DriverError("invalid_request", "tools: expected a list");
  for (const [index, tool] of tools.entries()) {
    if (typeof tool?.name !== "string" || typeof tool.execute !== "function") {
      const message = `tools[${index}]: expected a name and an execute function`;
      throw new DriverError("invalid_request", message);
    }
  }
}

async function runCall(tools: readonly RunnableTool[], call: ToolCall, signal?: AbortSignal) {
  try {
    const tool = tools.find(({ name }) => name === call.name);
    if (!tool) throw new Error(`there is no tool named ${call.name}`);
    // A copy, so that a tool which changes its arguments does not rewrite the history.
    const written = structuredClone(call.arguments);
    const args = await validate(written, parametersOf(tool) ?? {}, "the call");
    const value = await tool.execute(args as Record<string, unknown>, { call, signal });
    return typeof value === "string" ? value : JSON.stringify(value ?? null);
  } catch (error) {
    return told(error);
  }
}

function told(error: unknown): string {
  return `Error: ${error instanceof Error ? error.message : String(error)}`;
}

function toolMessage({ id, name }: ToolCall, content: string): Message {
  return { role: "tool", tool_call_id: id, name, content };
}
