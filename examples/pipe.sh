#!/bin/sh
# The protocol from a shell. A request with no id is answered with plain text, a record
# separator (octal 036), a line of statistics and a NUL. The driver exits when its input ends.

mlx-driver "${1:-HuggingFaceTB/SmolLM2-135M-Instruct}" <<'JSON' | tr '\036\000' '\n\n'
{
  "method": "chat",
  "messages": [{"role": "user", "content": "What is the capital of France?"}],
  "options": {"temperature": 0, "max_tokens": 30}
}
JSON
