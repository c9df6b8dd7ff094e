"""A driver with no model. It reads requests with the real decoder, and logs what they meant.

A text's vector and its score are its length, so a test knows the right order.
"""

import json
import sys

import msgspec

from mlx_driver.utils.protocol import requests, results
from mlx_driver.utils.protocol.decoding import decode
from mlx_driver.utils.protocol.limits import LIMITS

for line in sys.stdin:
    request = decode(sent := json.loads(line))
    print(msgspec.json.encode(request).decode(), file=sys.stderr, flush=True)
    result: object = {"protocol_version": 1, "limits": LIMITS}
    match request:
        case requests.Embed(input=given):
            texts = [given] if isinstance(given, str) else given
            result = results.EmbedResult([[len(text)] for text in texts], len(texts))
        case requests.Rerank(documents=texts):
            result = results.RerankResult([len(text) for text in texts], len(texts))
        case requests.Score(continuations=given):
            scores = [results.ContinuationScore(-len(each), len(each), False) for each in given]
            result = results.ScoreResult(scores)
    ending = {"finish_reason": "cancelled"} if sent.get("input") == "cut" else {"result": result}
    sys.stdout.buffer.write(msgspec.json.encode({"id": sent["id"], "type": "done"} | ending))
    print(end="\0", flush=True)
