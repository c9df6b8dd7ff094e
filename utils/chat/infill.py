"""Fill-in-the-middle prompts, in the tokens that a code model was trained with."""

from typing import NamedTuple

from mlx_driver.utils.chat.prompter import Prompter
from mlx_driver.utils.errors import DriverError

# In the order that they are written, with {0} for the text before the gap and {1} for that after.
_FORMATS = (
    ("<|fim_prefix|>", "{0}", "<|fim_suffix|>", "{1}", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", "{0}", "<fim_suffix>", "{1}", "<fim_middle>"),  # StarCoder, Granite
    ("<fim-prefix>", "{0}", "<fim-suffix>", "{1}", "<fim-middle>"),  # SantaCoder
    ("<｜fim▁begin｜>", "{0}", "<｜fim▁hole｜>", "{1}", "<｜fim▁end｜>"),  # DeepSeek
    ("<|code_prefix|>", "{0}", "<|code_suffix|>", "{1}", "<|code_middle|>"),  # GLM
    ("▁<PRE>", " {0}", "▁<SUF>", "{1}", "▁<MID>"),  # Code Llama
    ("<[fim-suffix]>", "{1}", "<[fim-prefix]>", "{0}", "<[fim-middle]>"),  # Seed-Coder
    ("[SUFFIX]", "{1}", "[PREFIX]", "{0}"),  # Codestral
)
# What ends the gap. An instruction-tuned model's EOS is often none of them.
_ENDINGS = (
    *("<|endoftext|>", "<|end_of_text|>", "▁<EOT>", "<|EOT|>"),
    *("<|file_separator|>", "<|file_sep|>", "<file_sep>", "<|repo_name|>"),
    *("<|fim_pad|>", "<fim_pad>"),
)


class Infill(NamedTuple):
    prompt: str
    # The tokens that end the reply, beside the model's EOS.
    endings: frozenset[int]


def infill(prompter: Prompter, prefix: str, suffix: str) -> Infill:
    """Both texts come from the user's file, so neither can hold a control token."""
    added = prompter.vocabulary.added_tokens
    for pieces in _FORMATS:
        if all(marker in added for marker in pieces[::2]):
            prompt = "".join(pieces).format(prompter.escape(prefix), prompter.escape(suffix))
            endings = (text for text in (*pieces[::2], *_ENDINGS) if text in added)
            ids = map(prompter.vocabulary.tokenizer.token_to_id, endings)
            return Infill(prompt, frozenset(token for token in ids if token is not None))
    raise DriverError("suffix: this model has no tokens for infill", "unsupported")
