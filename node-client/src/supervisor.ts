import { setTimeout as sleep } from "node:timers/promises";
import { Backoff } from "./backoff.js";
import { Connection } from "./connection.js";
import { abortable, closedError, DriverError, throwIfAborted } from "./errors.js";
import { type Progress, progressListener } from "./events.js";
import { commandLine, type Flags } from "./flags.js";
import type { Limits } from "./limits.js";
import { type Environment, findPython, VISION_EXTRA } from "./python.js";
import type * as wire from "./wire.js";

const PROTOCOL_VERSION = 1;

export interface DriverOptions extends Flags {
  /** An interpreter that has the driver installed. */
  python?: string;
  /** Added to the driver's environment. */
  env?: NodeJS.ProcessEnv;
  /** Called during every start, restarts included. */
  onProgress?: (progress: Progress) => void;
  /** Called with each line of the driver's stderr. */
  onLog?: (line: string) => void;
}

/** Keeps a driver available: starts one on demand, and again after a crash. */
export class Supervisor {
  readonly #options: DriverOptions;
  readonly #args: string[];
  readonly #where: Environment;
  readonly #backoff = new Backoff();
  readonly #closing = new AbortController();
  #vision: boolean;
  #connection?: Connection;
  #ready?: Promise<Connection>;

  constructor(model: string, options: DriverOptions) {
    const { python, env, onProgress, onLog, ...flags } = options;
    this.#options = options;
    this.#args = commandLine(model, flags);
    this.#vision = flags.backend === "vlm";
    // Fixed now, so that a restart loads the same model. PYTHONSAFEPATH keeps Python from
    // importing files that happen to lie in the working directory.
    this.#where = { cwd: process.cwd(), env: { ...process.env, ...env, PYTHONSAFEPATH: "1" } };
  }

  get pid(): number | undefined {
    return this.#connection?.pid;
  }

  /** A driver whose weights are loaded. Concurrent callers share one start. */
  async connect(signal?: AbortSignal): Promise<Connection> {
    throwIfAborted(signal);
    if (this.#closing.signal.aborted) throw closedError();
    this.#ready ??= this.#start();
    return abortable(this.#ready, signal);
  }

  async close(): Promise<void> {
    this.#closing.abort();
    await this.#connection?.close();
  }

  async #start(): Promise<Connection> {
    const { signal } = this.#closing;
    const retire = (uptime: number) => {
      this.#backoff.record(uptime, performance.now());
      this.#ready = undefined;
    };
    try {
      await sleep(this.#backoff.wait(performance.now()), undefined, { signal });
      const connection = await this.#launch();
      const started = performance.now();
      connection.onFailure = () => retire(performance.now() - started);
      return connection;
    } catch (error) {
      retire(0);
      throw signal.aborted ? closedError() : error;
    }
  }

  async #launch(): Promise<Connection> {
    const { signal } = this.#closing;
    const { onProgress, onLog } = this.#options;
    const where = { ...this.#where, signal };
    const wants = { vision: this.#vision, gpu: this.#options.device !== "cpu" };
    const python = await findPython(this.#options.python, wants, where, () =>
      onProgress?.({ stage: "install", done: 0, total: 0 }),
    );
    // Two copies of a model may not fit in memory.
    await this.#connection?.exited;
    signal.throwIfAborted();
    const connection = new Connection(python.path, this.#args, this.#where, onLog);
    this.#connection = connection;
    try {
      await handshake(connection, onProgress);
      return connection;
    } catch (error) {
      await connection.close();
      if (!(error instanceof DriverError)) throw error;
      if (python.bundled && !this.#vision && error.message.includes(VISION_EXTRA)) {
        this.#vision = true;
        return this.#launch();
      }
      throw error.code === "crashed" ? new DriverError("load_failed", error.message) : error;
    }
  }
}

async function handshake(connection: Connection, onProgress: DriverOptions["onProgress"]) {
  await connection.send({ method: "ready" }, progressListener(onProgress)).ending;
  const { result } = (await connection.send({ method: "capabilities" }).ending) as wire.Result;
  const { protocol_version, limits } = result as wire.CapabilitiesResult;
  if (protocol_version !== PROTOCOL_VERSION) {
    const message = `the driver speaks protocol ${protocol_version}, and this client ${PROTOCOL_VERSION}`;
    throw new DriverError("unsupported", message);
  }
  connection.limits = limits as Limits;
}
