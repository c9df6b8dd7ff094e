"""A real vision model. Stock mlx-vlm takes minutes over it on a CPU, so its answer is stored.

    python -m tests.test_vision_smolvlm

writes that answer again. On Linux, an OpenBLAS in LD_PRELOAD makes it much quicker.
"""

import json
import tempfile
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

from tests import tiny_vision
from tests.host import assistant, chat, user
from tests.tiny_vision import showing

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
STORED = Path(__file__).parent / "fixtures" / "smolvlm.json"
MESSAGES = [showing(None, "Describe this image in detail.")]
COUNT = 16
SIZE = (256, 64)  # The processor makes five tiles of this shape, and seventeen of a square.


def shapes(folder):
    image = Image.new("RGB", SIZE, "white")
    ImageDraw.Draw(image).rectangle((20, 10, 70, 54), "green")
    ImageDraw.Draw(image).rectangle((150, 24, 240, 40), "orange")
    image.save(path := folder / "shapes.png")
    return str(path)


@pytest.fixture
def host(driver):
    return driver(MODEL, "--dtype", "float32")


def test_greedy_replies_equal_stock_batched_and_warm(host, tmp_path):
    stored = json.loads(STORED.read_text())
    request = chat(MESSAGES, {"images": [shapes(tmp_path)]}, logprobs=0, max_tokens=COUNT)
    cold, _ = host.together([request, chat("Count to twenty.", max_tokens=40)])
    warm = host.ask(**request)
    assert warm.cached_tokens == stored["prompt_tokens"] - 1
    for answer in (cold, warm):
        assert (answer.prompt_tokens, answer.tokens) == (stored["prompt_tokens"], stored["tokens"])
        logprobs = [entry["logprob"] for entry in answer.logprobs]
        assert logprobs == pytest.approx(stored["logprobs"], abs=2e-3)


def test_it_names_each_colour_written_to_one_path(host, tmp_path):
    fields = {"images": [str(tmp_path / "colour.png")]}
    messages = [showing(None, "What colour is this image?")]
    for colour, other in (("red", "blue"), ("blue", "red")):
        Image.new("RGB", SIZE, colour).save(fields["images"][0])
        answer = host.chat(messages, fields)
        assert colour in answer.text.lower()
        assert other not in answer.text.lower()
    later = host.chat([*messages, assistant(answer.text.strip()), user("Is it dark?")], fields)
    assert later.cached_tokens >= answer.prompt_tokens


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        ids, tokens, logprobs = tiny_vision.stock(MODEL, MESSAGES, [shapes(Path(scratch))], COUNT)
    answer = {"prompt_tokens": len(ids), "tokens": tokens, "logprobs": logprobs}
    STORED.write_text(json.dumps(answer) + "\n")
