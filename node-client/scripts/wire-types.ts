/** Writes src/wire.ts from the driver's msgspec definitions. With --check, fails if it is stale. */

import { execFileSync } from "node:child_process";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { compile } from "json-schema-to-typescript";
import { client, python } from "./checkout.js";

const target = join(client, "src/wire.ts");
const schema = JSON.parse(
  execFileSync(python, [join(client, "scripts/wire_schema.py")], { encoding: "utf8" }),
  // An object with no listed properties is a Python dict: any key goes.
  (_, value) =>
    value?.type === "object" && !value.properties
      ? { additionalProperties: true, ...value }
      : value,
);

const names = (type: string) => JSON.stringify(Object.keys(schema.$defs[type].properties));
const constants = [
  `export const OPTION_NAMES = ${names("Options")} as const;`,
  `export const SETTING_NAMES = ${names("Settings")} as const;`,
];
const source = await compile({ ...schema, type: "object" }, "Wire", {
  bannerComment: `// Generated from the driver's Python types by \`npm run wire\`.\n\n${constants.join("\n")}`,
  additionalProperties: false,
  ignoreMinAndMaxItems: true,
  unreachableDefinitions: true,
  style: { printWidth: 100 },
});
const generated = source.replace(/^\/\*\*.*?\*\/\n|^export interface Wire \{\}\n/gms, "");

if (!process.argv.includes("--check")) {
  writeFileSync(target, generated);
} else if (readFileSync(target, "utf8") !== generated) {
  console.error("src/wire.ts differs from the driver's types: run `npm run wire`.");
  process.exitCode = 1;
}
