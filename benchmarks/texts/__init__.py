"""The prompts. Tune on `tuning` only, so that `held-out` says how the tuning carries over."""

import json
import tomllib
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from tokenizers import Tokenizer

SETS = ("held-out", "tuning")


class Field(Struct, array_like=True):
    """`kind` is a JSON type, or a list of the allowed strings."""

    kind: str | list[str]
    description: str


def object_schema(properties: dict[str, Any]) -> dict[str, Any]:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


class Form(Struct):
    """A tool and its parameters, or a record to extract."""

    description: str
    fields: dict[str, Field]

    def schema(self) -> dict[str, Any]:
        return object_schema(
            {
                name: ({"type": each.kind} if isinstance(each.kind, str) else {"enum": each.kind})
                | {"description": each.description}
                for name, each in self.fields.items()
            }
        )


class Call(Struct, tag="call"):
    user: str
    tool: str
    arguments: dict[str, Any]


class Say(Struct, tag="say"):
    user: str
    reply: str


class Edit(Struct, tag="edit"):
    passage: str
    old: str
    new: str

    @property
    def user(self) -> str:
        order = f'Repeat the text above exactly, replacing "{self.old}" with "{self.new}".'
        return f"Text:\n{self.passage}\n\n{order}"

    @property
    def reply(self) -> str:
        return self.passage.replace(self.old, self.new)


class Texts(Struct):
    rules: str
    tools: dict[str, Form]
    turns: list[Call | Say | Edit]
    questions: list[str]
    prose: list[str]
    rewrites: list[Edit]
    record: Form
    sources: list[str]
    image_questions: list[str]

    @property
    def functions(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "description": tool.description, "parameters": tool.schema()}
            for name, tool in self.tools.items()
        ]

    @property
    def system(self) -> str:
        return f"{self.rules}\nTools:\n{json.dumps(self.functions, indent=1)}"


def load(name: str) -> Texts:
    text = (Path(__file__).parent / f"{name}.toml").read_text(encoding="utf-8")
    return msgspec.convert(tomllib.loads(text), Texts)


class Ruler:
    """Measures and cuts texts in one model's tokens."""

    def __init__(self, model: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))

    def count(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False))

    def first_token(self, text: str) -> int:
        return int(self._tokenizer.encode(text, add_special_tokens=False).ids[0])

    def cut(self, text: str, tokens: int) -> str:
        offsets = self._tokenizer.encode(text, add_special_tokens=False).offsets
        return text[: offsets[:tokens][-1][1]]


def message(role: str, content: object) -> dict[str, Any]:
    return {"role": role, "content": content}
