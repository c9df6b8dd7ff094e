"""The protocol from Python's standard library: one request with an id, and its events."""

import json
import os
import subprocess
import sys

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
request = {
    "id": 1,
    "method": "chat",
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "options": {"temperature": 0, "max_tokens": 30},
}

pipe = subprocess.PIPE
with subprocess.Popen(["mlx-driver", model], stdin=pipe, stdout=pipe) as driver:
    assert driver.stdin and driver.stdout
    driver.stdin.write(json.dumps(request).encode() + b"\n")
    driver.stdin.close()  # The driver answers what it has received, then exits.

    unfinished = b""
    while chunk := os.read(driver.stdout.fileno(), 65536):
        *frames, unfinished = (unfinished + chunk).split(b"\0")
        for event in map(json.loads, frames):
            if event["type"] == "text":
                print(event["text"], end="", flush=True)
            elif event["type"] == "done":
                print(f"\n[{event['generation_tokens']} tokens, {event['finish_reason']}]")
            elif event["type"] == "error":
                sys.exit(f"{event['code']}: {event['error']}")
sys.exit(driver.returncode)
