"""Stock mlx-vlm, with the prompt cache that it offers for conversations: MODEL."""

import sys
from time import perf_counter

import mlx_vlm
from mlx_vlm.generate.common import PromptCacheState
from mlx_vlm.prompt_utils import get_chat_template

from benchmarks.peers.base import Answer, Ask
from benchmarks.peers.hosting import serve, timed


class Host:
    def __init__(self, model: str) -> None:
        self._model, self._processor = mlx_vlm.load(model)
        self._state = PromptCacheState()

    def answer(self, asks: list[Ask]) -> list[Answer]:
        (ask,) = asks
        start = perf_counter()
        stream = mlx_vlm.stream_generate(
            self._model,
            self._processor,
            get_chat_template(self._processor, ask.messages, add_generation_prompt=True),
            image=ask.image,
            max_tokens=ask.max_tokens,
            temperature=ask.temperature,
            prompt_cache_state=self._state if ask.image else None,
        )
        steps, first, last = timed(start, stream)
        text, end = "".join(step.text for step in steps), steps[-1]
        return [
            Answer(text, first, last, end.prompt_tokens, end.cached_tokens, end.generation_tokens)
        ]


if __name__ == "__main__":
    serve(Host(sys.argv[1]).answer)
