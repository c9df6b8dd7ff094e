import { type ChildProcessWithoutNullStreams, spawn } from "node:child_process";
import type { Socket } from "node:net";
import { createInterface } from "node:readline";
import { abortError, closedError, DriverError, reportedError, throwIfAborted } from "./errors.js";
import type { Ending, Request, StreamEvent } from "./events.js";
import { FrameReader } from "./frames.js";
import { encodeRequest, type Limits } from "./limits.js";
import type { Environment } from "./python.js";
import type * as wire from "./wire.js";

export interface Pending {
  ending: Promise<Ending>;
  /** Asks the driver to stop. The request still gets its ending, with its usage. */
  cancel: () => void;
}

interface Call {
  onEvent?: (event: StreamEvent) => void;
  resolve: (ending: Ending) => void;
  reject: (error: unknown) => void;
}

const STDERR_TAIL_CHARACTERS = 4000;
const KILL_AFTER_MS = 10_000;
const DRAIN_MS = 1000;

/** One driver process, and the calls that wait on it. */
export class Connection {
  /** Known once the driver has reported them. */
  limits?: Limits;
  /** Called once when this connection stops taking calls, before any call is rejected. */
  onFailure?: () => void;
  /** Resolves when the process is gone. */
  readonly exited: Promise<void>;
  readonly #child: ChildProcessWithoutNullStreams;
  readonly #calls = new Map<number, Call>();
  #nextId = 1;
  #stderr = "";
  #failure?: () => DriverError;

  constructor(python: string, args: string[], where: Environment, onLog?: (line: string) => void) {
    // The driver cannot outlive this process, because it exits when its stdout closes.
    const child = spawn(python, args, where);
    this.#child = child;
    this.exited = new Promise((resolve) => {
      const end = (how: string) => {
        const message = `the driver ${how}\n${this.#stderr}`.trimEnd();
        this.#fail(() => new DriverError("crashed", message));
        resolve();
      };
      child.on("error", (error) => end(`could not be started: ${error.message}`));
      child.on("close", (code, signal) =>
        end(signal ? `was killed by ${signal}` : `exited with code ${code}`),
      );
    });
    // A process that the driver started may hold the pipes open after the driver is dead.
    child.on("exit", () => {
      setTimeout(() => {
        for (const pipe of child.stdio) pipe?.destroy();
      }, DRAIN_MS).unref();
    });
    // A write fails only if the driver is dead, which "close" reports with its reason.
    child.stdin.on("error", () => {});

    const frames = new FrameReader();
    child.stdout.on("data", (chunk: Buffer) => {
      for (const frame of frames.push(chunk)) this.#receive(frame);
    });
    child.stderr.setEncoding("utf8").on("data", (text: string) => {
      this.#stderr = (this.#stderr + text).slice(-STDERR_TAIL_CHARACTERS);
    });
    if (onLog) createInterface({ input: child.stderr }).on("line", onLog);
  }

  get pid(): number | undefined {
    return this.#failure ? undefined : this.#child.pid;
  }

  /** An abort rejects at once. It does not wait for the driver, which may be stuck. */
  send(request: Request, onEvent?: Call["onEvent"], signal?: AbortSignal): Pending {
    throwIfAborted(signal);
    if (this.#failure) throw this.#failure();
    const id = this.#nextId++;
    this.#child.stdin.write(encodeRequest({ id, ...request }, this.limits));
    const abort = () => this.#abandon(id, abortError(signal as AbortSignal));
    signal?.addEventListener("abort", abort);
    const ending = new Promise<Ending>((resolve, reject) => {
      this.#calls.set(id, { onEvent, resolve, reject });
    }).finally(() => signal?.removeEventListener("abort", abort));
    if (this.#calls.size === 1) this.#holdEventLoop(true);
    return { ending, cancel: () => this.#cancel(id) };
  }

  /** Rejects what is pending, and gives the driver time to finish its cache writes. */
  async close(): Promise<void> {
    this.#fail(closedError);
    // A driver that has not finished starting has nothing to save.
    this.#child.kill(this.limits ? "SIGTERM" : "SIGKILL");
    const timer = setTimeout(() => this.#child.kill("SIGKILL"), KILL_AFTER_MS);
    await this.exited;
    clearTimeout(timer);
  }

  #receive(frame: string): void {
    const event = parseEvent(frame);
    if (!event) {
      // Some call has lost an event, and there is no telling which.
      const message = `the driver sent a frame that belongs to no call: ${frame.slice(0, 300)}`;
      this.#fail(() => new DriverError("crashed", message));
      void this.close();
      return;
    }
    if (event.type === "done") this.#take(event.id)?.resolve(event);
    else if (event.type === "error") {
      this.#take(event.id)?.reject(reportedError(event));
    } else {
      try {
        this.#calls.get(event.id)?.onEvent?.(event);
      } catch (error) {
        // A callback that throws fails its own call, and no other.
        this.#abandon(event.id, error);
      }
    }
  }

  /** Forgets a call, so that whatever the driver still sends for it is dropped. */
  #take(id: number): Call | undefined {
    const call = this.#calls.get(id);
    if (this.#calls.delete(id) && this.#calls.size === 0) this.#holdEventLoop(false);
    return call;
  }

  #abandon(id: number, error: unknown): void {
    this.#cancel(id);
    this.#take(id)?.reject(error);
  }

  #cancel(id: number): void {
    if (this.#calls.has(id)) this.#child.stdin.write(`{"method":"cancel","id":${id}}\n`);
  }

  /** The first failure is the one reported. Each call gets an error object of its own. */
  #fail(failure: () => DriverError): void {
    if (this.#failure) return;
    this.#failure = failure;
    this.onFailure?.();
    for (const call of this.#calls.values()) call.reject(failure());
    this.#calls.clear();
  }

  /** The process keeps Node alive only while a call is pending. */
  #holdEventLoop(hold: boolean): void {
    const { stdin, stdout, stderr } = this.#child;
    for (const handle of [this.#child, stdin as Socket, stdout as Socket, stderr as Socket]) {
      if (hold) handle.ref();
      else handle.unref();
    }
  }
}

function parseEvent(frame: string): ({ id: number } & (StreamEvent | Ending | wire.Error)) | null {
  try {
    const event = JSON.parse(frame);
    return typeof event.id === "number" ? event : null;
  } catch {
    return null;
  }
}
