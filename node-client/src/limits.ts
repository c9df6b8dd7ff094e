import { DriverError } from "./errors.js";
import type * as wire from "./wire.js";

export type Limits = Required<wire.Limits>;

/**
 * One request as a line of JSON. The driver cannot read the id of a request that is too large or
 * too deep, and so could not say which call it refuses: those limits are checked here.
 */
export function encodeRequest(request: object, limits: Limits | undefined): string {
  if (!limits) return `${JSON.stringify(request)}\n`;
  checkValue(request, "request", 1, limits);
  const line = `${JSON.stringify(request)}\n`;
  enforce(limits, "request_bytes", Buffer.byteLength(line));
  return line;
}

function checkValue(value: unknown, name: string, depth: number, limits: Limits): void {
  if (typeof value === "object" && value !== null) {
    enforce(limits, "nesting", depth);
    for (const [key, item] of Object.entries(value)) checkValue(item, key, depth + 1, limits);
  } else if (typeof value === "bigint" || (typeof value === "number" && !Number.isFinite(value))) {
    // JSON.stringify would turn NaN into null, which the driver reads as "use the default".
    throw new DriverError("invalid_request", `${name}: JSON has no ${typeof value} ${value}`);
  }
}

function enforce(limits: Limits, name: keyof Limits, amount: number): void {
  if (amount > limits[name]) {
    const message = `request: ${amount} is past limits.${name} (${limits[name]})`;
    throw new DriverError("limit_exceeded", message);
  }
}
