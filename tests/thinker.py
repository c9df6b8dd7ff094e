"""A tiny model whose template opens a thinking block, so that every reply starts as reasoning."""

import shutil

_PROMPT = "{{ '<|im_start|>assistant\\n' }}{% endif -%}"
_THINKS = (
    "{%- if add_generation_prompt and enable_thinking is not false %}{{ '<think>\\n' }}{% endif -%}"
)
_CONTENT = "  {%- if message.content is string -%}"
_THOUGHT = """  {%- if message.reasoning_content -%}
    {{ '<think>\\n' ~ message.reasoning_content ~ '</think>\\n\\n' }}
  {%- endif -%}
"""


def thinker(source, folder):
    template = shutil.copytree(source, folder) / "chat_template.jinja"
    text = template.read_text()
    assert _PROMPT in text and _CONTENT in text
    template.write_text(text.replace(_CONTENT, _THOUGHT + _CONTENT) + _THINKS)
    return folder
