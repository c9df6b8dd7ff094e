"""Chat templates and tokenizers with the quirks of the well-known model families."""

import json

import msgspec
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from tokenizers.processors import TemplateProcessing

from mlx_driver.utils.chat.prompter import Prompter
from mlx_driver.utils.chat.vocabulary import Vocabulary
from mlx_driver.utils.protocol.requests import ConversationRequest
from tests.tiny_models import TEMPLATE as CHATML

SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<image>", "[INST]", "[/INST]"]
SPECIAL += ["[TOOL_CALLS]", "<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|call|>"]
UNMARKED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>"]
UNMARKED += ["</tool_response>", "/nothink", "<table>"]

# Strings only. Keeps the last reasoning alone, deletes a switch from the text, and makes tags
# of argument names.
THINKER = r"""
{%- for tool in tools or [] %}{{ tool.function | tojson(ensure_ascii=True) ~ '\n' }}{% endfor %}
{%- for m in messages %}
  {{- '<|im_start|>' + m.role + '\n' }}
  {%- if m.role == 'assistant' %}
    {%- if loop.last %}{{ '<think>' ~ m.reasoning_content ~ '</think>\n' }}{% endif %}
    {%- generation %}{{ m.content.split('</think>')[-1] }}{% endgeneration %}
    {%- for call in m.tool_calls %}
      {{- '<tool_call>' ~ call.function.name }}
      {%- for key, value in call.function.arguments.items() %}
        {{- '<' ~ key ~ '>' ~ value }}
      {%- endfor %}
      {{- '</tool_call>' }}
    {%- endfor %}
  {%- elif m.role == 'tool' %}
    {{- '<tool_response>' + m.content + '</tool_response>' }}
  {%- else %}
    {{- m.content.replace('/brief', '') }}
  {%- endif %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n' ~ ('<think>' if enable_thinking else '/nothink') }}
{%- endif %}"""

# Strict alternation, the system text folded into the first question, and trimmed parts.
ALTERNATING = r"""
{%- set lead = messages[0].role == 'system' %}
{{- bos_token }}
{%- for m in messages[1 if lead else 0:] %}
  {%- if m.role != ['user', 'assistant'][loop.index0 % 2] %}
    {{- raise_exception('Turns must\nalternate') }}
  {%- endif %}
  {{- '<|im_start|>' ~ m.role ~ '\n' }}
  {%- if lead and loop.first %}
    {%- set system = messages[0].content %}
    {{- (system if system is string else system[0].text) ~ '\n\n' }}
  {%- endif %}
  {%- if m.content is string %}{{ m.content | trim }}
  {%- else %}{% for p in m.content %}{{ p.text | trim }}{% endfor %}{% endif %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""

# Prints tools as Python does, wants arguments as a string and calls with null content, and
# passes over all system messages but the first.
INSTRUCT = r"""
{{- bos_token ~ (tools or '') }}
{%- for m in messages %}
  {%- if m.role == 'system' and loop.first %}{{ m.content + '\n' }}
  {%- elif m.role in ('user', 'tool') %}{{ '[INST] ' + m.content + ' [/INST]' }}
  {%- elif m.role == 'assistant' and m.content is none %}
    {%- for call in m.tool_calls %}
      {{- '[TOOL_CALLS]' + call.function.name + call.function.arguments }}
    {%- endfor %}{{ eos_token }}
  {%- elif m.role == 'assistant' %}{{ ' ' + m.content + eos_token }}
  {%- endif %}
{%- endfor %}"""

CHANNELS = r"""
{{- '<|start|>system<|message|>Effort: ' ~ reasoning_effort | default('medium') ~ '<|end|>' }}
{%- for m in messages %}
  {%- if m.thinking %}
    {{- '<|start|>assistant<|channel|>analysis<|message|>' ~ m.thinking ~ '<|end|>' }}
  {%- endif %}
  {{- '<|start|>' ~ ('developer' if m.role == 'system' else m.role) }}
  {{- '<|channel|>final' if m.role == 'assistant' }}
  {{- '<|message|>' + m.content + '<|end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}"""

PARTS_ONLY = r"""
{%- for m in messages %}
  {{- m.role | capitalize ~ ': ' }}
  {%- for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}Assistant:{% endif %}"""

TEMPLATES = {
    "chatml": CHATML,
    "thinker": THINKER,
    "alternating": ALTERNATING,
    "instruct": INSTRUCT,
    "channels": CHANNELS,
    "parts_only": PARTS_ONLY,
    "none": None,
}


def byte_level(extra=()):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*SPECIAL, *extra])
    tokenizer.add_tokens(UNMARKED)
    return tokenizer


def sentence_piece():
    """Adds a BOS and a first space, folds wide characters, has tokens that swallow the spaces
    beside them, and has merges that arrive at `</s>` unaided."""
    merges = [("<", "/"), ("</", "s"), ("</s", ">"), ("▁", "a")]
    pieces = ["<s>", "▁", *map(chr, range(33, 127)), *(f"<0x{n:02X}>" for n in range(256))]
    pieces += ["".join(pair) for pair in merges]
    tokenizer = Tokenizer(
        models.BPE({p: n for n, p in enumerate(pieces)}, merges, byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens(
        [AddedToken(t, lstrip=t == "[/INST]", rstrip=t == "[INST]", special=True) for t in SPECIAL]
    )
    tokenizer.add_tokens([AddedToken(text, normalized=True) for text in UNMARKED])
    return tokenizer


def write_tokenizer(folder, template, tokenizer=None, **config):
    folder.mkdir(parents=True, exist_ok=True)
    (tokenizer or byte_level()).save(str(folder / "tokenizer.json"))
    names = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(names | config))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder


def load_prompter(folder):
    return Prompter(Vocabulary.load(folder, trust_remote_code=False))


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def text_parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def calling(arguments, name="find"):
    call = {"type": "function", "id": "call00001"}
    return say(
        "assistant", None, tool_calls=[call | {"function": {"name": name, "arguments": arguments}}]
    )


def tool(description):
    return {"type": "function", "function": {"name": "find", "description": description}}


def render(prompter, *messages, primer="", limit=None, **fields):
    request = msgspec.convert({"messages": messages, **fields}, ConversationRequest)
    return prompter.render(request, generation_prompt=True, primer=primer, limit=limit)
