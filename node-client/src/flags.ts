import { DriverError } from "./errors.js";
import type * as wire from "./wire.js";
import { SETTING_NAMES } from "./wire.js";

type Size = "memory" | "cache_memory" | "cache_disk";

/** The driver's command-line flags. A size is a number of bytes, or text such as "512M". */
export type Flags = Omit<wire.Settings, "model" | Size> & { [name in Size]?: number | string } & {
  text_only?: boolean;
};

const FLAG_NAMES = new Set([...SETTING_NAMES.filter((name) => name !== "model"), "text_only"]);

// In a process group of its own, the driver survives a Ctrl-C that the host handles. Node's
// `detached` makes a whole session, which Linux schedules apart from Node at a cost in throughput.
const ENTRY = [
  "import os",
  "os.getpgrp() == os.getpid() or os.setpgid(0, 0)",
  "from mlx_driver.cli import main",
  "main()",
].join("; ");

/** Python's arguments. No value, and no model name, can be read as a flag or a subcommand. */
export function commandLine(model: string, flags: Flags): string[] {
  const args = Object.entries(flags).flatMap(([name, value]) => {
    if (!FLAG_NAMES.has(name)) throw new DriverError("invalid_request", `unknown option ${name}`);
    if (value === undefined || value === null || value === false) return [];
    const flag = `--${name.replaceAll("_", "-")}`;
    return [value === true ? flag : `${flag}=${value}`];
  });
  return ["-c", ENTRY, ...args, "--", model];
}
