"""The names under which hosts know a vocabulary's notable tokens."""

from msgspec import Struct

from mlx_driver.utils.chat.vocabulary import Vocabulary


class SpecialToken(Struct):
    text: str
    id: int


class SpecialTokenPair(Struct):
    start: SpecialToken
    end: SpecialToken


SpecialTokens = dict[str, SpecialToken | SpecialTokenPair]

# Hosts hash the table into their cache keys: a change of content or order discards their caches.
_OWN = {"eod": "eos_token", "bos": "bos_token", "unk": "unk_token", "pad": "pad_token"}
_REGULAR = (
    "system user assistant python javascript bash quote ref citation table heading image audio"
    " video tool_call function api search knowledge context reasoning scratchpad analysis summary"
    " explanation"
)
_SPELLINGS: dict[str, tuple[str, ...]] = {
    **{name: (f"<|{name}|>", f"<|/{name}|>") for name in _REGULAR.split()},
    "code": ("<|code_start|>", "<|code_end|>"),
    "thinking": ("<|thinking|>", "</thinking>"),
    "tool_call_explicit": ("<|tool_call_start|>", "<|tool_call_end|>"),
    "tool_call_xml": ("<tool_call>", "</tool_call>"),
    "tool_calls_section": ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    "function_call_tags": ("<start_function_call>", "<end_function_call>"),
    "longcat_tool_call": ("<longcat_tool_call>", "</longcat_tool_call>"),
    "minimax_tool_call": ("<minimax:tool_call>", "</minimax:tool_call>"),
    **{
        name: (f"<|{name}|>",)
        for name in ("fim_prefix", "fim_middle", "fim_suffix", "list_item", "vision")
    },
    "code_inline": ("`",),
    "code_block_start": ("```",),
    "code_block_end": ("```",),
    "tool_calls_marker": ("[TOOL_CALLS]",),
    "harmony_call": ("<|call|>",),
}


def special_tokens(vocabulary: Vocabulary) -> SpecialTokens:
    named = vocabulary.named_tokens
    own = {name: (named[key],) for name, key in _OWN.items() if key in named}
    table: SpecialTokens = {}
    for name, texts in (own | _SPELLINGS).items():
        found = [
            SpecialToken(text, token_id)
            for text in texts
            if (token_id := vocabulary.tokenizer.token_to_id(text)) is not None
        ]
        if len(found) == len(texts):
            table[name] = found[0] if len(found) == 1 else SpecialTokenPair(*found)
    return table
