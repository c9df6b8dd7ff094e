/** Standard Schemas (standardschema.dev) and JSON Schemas: to a grammar, and back to a value. */

import { DriverError } from "./errors.js";

export type JsonSchema = Record<string, unknown>;

interface Issue {
  readonly message: string;
  readonly path?: readonly (PropertyKey | { readonly key: PropertyKey })[];
}
type Verdict<T> = { value: T; issues?: undefined } | { issues: readonly Issue[] };

/** The members of a Standard Schema that the client uses. */
export interface StandardSchema<T = unknown> {
  readonly "~standard": {
    readonly types?: { readonly output: T };
    readonly validate?: (value: unknown) => Verdict<T> | Promise<Verdict<T>>;
    readonly jsonSchema?: { readonly input: (options: { target: string }) => JsonSchema };
  };
}

export type Schema = StandardSchema | JsonSchema;
export type Infer<S> = S extends StandardSchema<infer T> ? T : unknown;

function standard(schema: Schema): StandardSchema["~standard"] | undefined {
  return (schema as Partial<StandardSchema>)["~standard"];
}

/** Undefined for a Standard Schema that can validate but cannot describe itself. */
export function toJsonSchema(schema: Schema): JsonSchema | undefined {
  const library = standard(schema);
  // zod hangs "~standard" on the JSON Schemas it emits, hidden from Object.keys.
  if (!library || Object.hasOwn(schema, "$schema")) return schema as JsonSchema;
  let described: JsonSchema | undefined;
  try {
    // The model writes what the validator takes in, before any transform.
    described = library.jsonSchema?.input({ target: "draft-2020-12" });
  } catch (cause) {
    throw new DriverError("invalid_request", `schema: ${(cause as Error).message}`, { cause });
  }
  if (!described) return undefined;
  const { $schema, ...body } = structuredClone(described);
  // Closing the members of an intersection would leave no object that fits them all.
  if (!JSON.stringify(body).includes('"allOf":')) closeObjects(body);
  return body;
}

/** Validators drop keys they do not know, so a model that may write them only wastes tokens. */
function closeObjects(node: unknown): void {
  if (typeof node !== "object" || node === null) return;
  const schema = node as JsonSchema;
  if (schema.properties) schema.additionalProperties ??= false;
  for (const keyword of ["items", "additionalProperties"]) closeObjects(schema[keyword]);
  for (const keyword of ["properties", "$defs", "prefixItems", "anyOf", "oneOf"]) {
    for (const member of Object.values(schema[keyword] ?? {})) closeObjects(member);
  }
}

export async function parseOutput(text: string, schema: Schema): Promise<unknown> {
  let value: unknown;
  try {
    value = JSON.parse(text);
  } catch (cause) {
    throw new DriverError("invalid_output", "the reply is not JSON", { cause });
  }
  return validate(value, schema, "the reply");
}

/** The driver has enforced a JSON Schema already. A validator may ask for more, or transform. */
export async function validate(value: unknown, schema: Schema, subject: string): Promise<unknown> {
  const verdict = await standard(schema)?.validate?.(value);
  if (!verdict) return value;
  if (!verdict.issues) return verdict.value;
  const message = `${subject} does not fit the schema: ${verdict.issues.map(describe).join("; ")}`;
  throw new DriverError("invalid_output", message, { cause: verdict.issues });
}

function describe({ message, path = [] }: Issue): string {
  const keys = path.map((step) => String(typeof step === "object" ? step.key : step));
  return keys.length > 0 ? `${keys.join(".")}: ${message}` : message;
}
