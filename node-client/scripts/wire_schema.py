"""Print the driver's wire types as one JSON Schema, for wire-types.ts."""

import json
from pathlib import Path
from typing import get_args

import msgspec

from mlx_driver.utils import settings
from mlx_driver.utils.chat.capabilities import CapabilitiesResult
from mlx_driver.utils.protocol import events, limits, requests, results


class TokenOrPair:
    """Stands in for a union of untagged structs, which msgspec encodes but cannot describe."""


_, token_union = get_args(CapabilitiesResult.__annotations__["special_tokens"])
CapabilitiesResult.__annotations__["special_tokens"] = dict[str, TokenOrPair]
CUSTOM = {
    Path: {"type": "string"},
    TokenOrPair: {
        "anyOf": [{"$ref": f"#/$defs/{kind.__name__}"} for kind in get_args(token_union)]
    },
}
ROOTS = [
    *requests.METHODS.values(),
    *get_args(events.Event),
    *(kind for name, kind in vars(results).items() if name.endswith("Result")),
    CapabilitiesResult,
    *get_args(token_union),
    settings.Settings,
    limits.Limits,
]

_, definitions = msgspec.json.schema_components(ROOTS, schema_hook=CUSTOM.__getitem__)
for definition in definitions.values():
    # Rewording a docstring is not a change of the wire.
    definition.pop("description", None)
print(json.dumps({"$defs": dict(sorted(definitions.items()))}))
