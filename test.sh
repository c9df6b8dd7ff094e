#!/usr/bin/env bash
# All the tests: the driver's, then the Node client's with its type check, linter and examples.
set -euo pipefail
cd "$(dirname "$0")"

uv sync --compile-bytecode --inexact --group test --group bench
uv run --no-sync pytest -q -n auto --maxprocesses 4 --dist loadfile
cd node-client
npm ci --no-audit --no-fund
npm run check
