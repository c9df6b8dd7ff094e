"""Images through the protocol, on a tiny Idefics3."""

import base64
import json
import socket
import subprocess
import sys
import time

import pytest
from PIL import Image

from mlx_driver.backends.model.vision.memo import Memo
from tests import tiny_vision
from tests.host import Host, assistant, chat, command, user
from tests.test_images import declaring
from tests.tiny_vision import SOFT, picture, showing

ONE = [showing(None, "What is it?")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_vision.build("idefics3", tmp_path_factory.mktemp("idefics3"))


@pytest.fixture(params=[(), ("--stock-ops",)], ids=["fastest", "portable"])
def host(driver, model, request):
    return driver(model, *request.param)


def expected(model, messages, images):
    return bytes(tiny_vision.stock(model, messages, images, 16)[1]).decode()


def prelude(code):
    """Starts the driver in a Python that has run `code`."""

    def launch(*arguments):
        main = "import runpy; runpy.run_module('mlx_driver', run_name='__main__')"
        return [sys.executable, "-c", f"import sys\n{code}\n{main}", *map(str, arguments)]

    return launch


NO_EXTRA = prelude("sys.modules.update(dict.fromkeys(['mlx_vlm', 'PIL', 'pillow_heif']))")


def test_new_pixels_at_the_same_path_get_their_own_answer(host, model, tmp_path):
    path, texts = str(tmp_path / "shot.bmp"), []
    for colour in ("red", "blue", "red"):
        Image.new("RGB", (32, 32), colour).save(path)
        texts.append(host.chat(ONE, {"images": [path]}).text)
        assert texts[-1] == expected(model, ONE, [path])
    assert texts[0] != texts[1]


def test_the_same_pixels_hit_the_cache_however_they_are_sent(host, tmp_path):
    first = host.chat(ONE, {"images": [path := picture(tmp_path, 10)]})
    Image.open(path).save(copy := tmp_path / "copy.bmp")
    url = "data:image/bmp;base64," + base64.b64encode(copy.read_bytes()).decode()
    again = host.chat(ONE, {"images": [url]})
    assert (again.text, again.cached_tokens) == (first.text, first.prompt_tokens - 1)


def test_max_image_size_is_part_of_an_image(host, model, tmp_path):
    large = picture(tmp_path, 11, (120, 60))
    Image.open(large).resize((40, 20), Image.Resampling.LANCZOS).save(small := tmp_path / "s.png")
    assert host.chat(ONE, {"images": [large]}).text == expected(model, ONE, [large])
    shrunk = host.chat(ONE, {"images": [large], "maxImageSize": 40})
    assert shrunk.text == expected(model, ONE, [str(small)])


def test_render_then_generate_and_token_ids_equal_chat(host, tmp_path):
    messages = [showing("Not an image: <image>", None), assistant("<image>"), showing(None, "So?")]
    fields = {"images": [picture(tmp_path, 12), picture(tmp_path, 13)]}
    answer = host.chat(messages, fields)
    prompt = host.plain("render", messages=messages)["formatted_prompt"]
    bare = host.plain("tokenize", text=prompt)["token_ids"]
    grown = host.plain("tokenize", text=prompt, **fields)["token_ids"]
    assert bare.count(SOFT) == 2
    for each in (prompt, bare, grown):
        same = host.generate(each, fields)
        assert (same.text, same.cached_tokens) == (answer.text, answer.prompt_tokens - 1)


def test_placeholders_that_stand_for_no_image_are_ordinary_tokens(host, tmp_path):
    assert host.generate([65, SOFT, SOFT, 66]).finish_reason == "length"
    bias = {"logit_bias": {str(SOFT): 100}, "logprobs": 0}
    assert host.chat(ONE, {"images": [picture(tmp_path, 14)]}, **bias).tokens == [SOFT] * 16


def test_schemas_samples_and_beams_work_with_images(host, tmp_path):
    fields = {"images": [picture(tmp_path, 15)]}
    schema = {"type": "json_schema", "schema": {"enum": ["cat", "dog"]}}
    assert json.loads(host.chat(ONE, fields, response_format=schema).text) in ("cat", "dog")
    greedy = host.chat(ONE, fields).text
    assert [each["text"] for each in host.chat(ONE, fields, n=2).candidates] == [greedy] * 2
    assert host.chat(ONE, fields, num_beams=2).generation_tokens == 16


def test_bad_images_are_named_and_the_next_request_works(host, tmp_path):
    good = picture(tmp_path, 16)
    (text := tmp_path / "text.png").write_text("hello")
    (huge := tmp_path / "huge.png").write_bytes(declaring(60_000, 60_000))
    two = [showing(None, None)]
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.png"
        for messages, bad, code in (
            (two, tmp_path / "absent.png", "io_error"),
            (two, text, "invalid_request"),
            (two, huge, "limit_exceeded"),
            (two, url, "invalid_request"),
            (ONE, good, "invalid_request"),
        ):
            answer = host.chat(messages, {"images": [good, str(bad)]})
            assert (answer.code, answer.error.startswith(f"images[1] ('{bad}')")) == (code, True)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert "images[1] is missing" in host.chat(two, {"images": [good]}).error
    assert "images[0] is missing" in host.chat(ONE).error
    many = [showing(*[None] * 65)], {"images": [good] * 65}
    assert host.chat(*many).code == "limit_exceeded"
    full = host.chat([showing(*[None] * 64)], {"images": [good] * 64})
    assert (full.code, full.prompt_tokens > full.context_length) == ("context_overflow", True)
    for size in ((1, 1), (3, 3), (700, 1)):
        assert host.chat(ONE, {"images": [picture(tmp_path, 17, size)]}).finish_reason == "length"


def test_a_follow_up_skips_decoding_the_processor_and_the_tower(model, tmp_path):
    """With room for one tile's inputs only, the others are made again when they are needed."""
    counting = prelude("""
from mlx_driver.backends.model.vision import images, memo, processor, tower
def count(owner, name, word):
    inner = getattr(owner, name)
    setattr(owner, name, lambda *a: (print(word, file=sys.stderr, flush=True), inner(*a))[1])
count(images, "decode", "decoded")
count(processor.Processor, "__call__", "processed")
count(tower.Tower, "_embed", "embedded")
memo.MOST_BYTES = 0
""")
    fields = {"images": [picture(tmp_path, 18)]}
    with Host(model, launch=counting) as host:
        first = host.chat(ONE, fields)
        assert first.text == expected(model, ONE, fields["images"])
        cold = host.stderr
        assert (cold.count("decoded"), cold.count("embedded")) == (3, 5)
        second = host.chat([*ONE, assistant(first.text), user("Sure?")], fields)
        assert (host.stderr, second.cached_tokens >= first.prompt_tokens) == (cold, True)


def test_a_cancel_between_tiles_keeps_the_work_done(host, model, tmp_path):
    messages = [showing(*[None] * 12)]
    images = [picture(tmp_path, seed) for seed in range(20, 32)]
    request = host.send(**chat(messages, {"images": images}))
    while host.until(request, "progress")[-1]["done"] < 30:
        pass
    host.cancel(request)
    assert host.answer(request).generation_tokens == 0
    answer = host.chat(messages, {"images": images})
    assert 30 <= answer.cached_tokens < answer.prompt_tokens - 1
    assert answer.text == expected(model, messages, images)


def test_waiting_requests_hold_no_pixels(model, tmp_path):
    """Decoded, these pictures take 230 MiB. The memos get an eighth of the budget."""
    paths = []
    for index in range(100):
        Image.new("RGB", (768, 768), (index, 0, 0)).save(path := tmp_path / f"{index}.png")
        paths.append(str(path))
    gate = tmp_path / "closed"
    gated = prelude(f"""
import os
from mlx_driver.backends.engine.scheduler import Scheduler
first = Scheduler.next_in_line
Scheduler.next_in_line = lambda self: None if os.path.exists({str(gate)!r}) else first(self)
""")
    with Host(model, "--memory", "4M", launch=gated) as host:
        host.chat(ONE, {"images": [picture(tmp_path, 1, (768, 768))]})
        before = host.stats()["memory"]["process"]
        gate.touch()
        requests = [host.send(**chat(ONE, {"images": [path]})) for path in paths]
        while (stats := host.stats())["queue"]["waiting"] < len(paths):
            time.sleep(0.1)
        assert stats["memory"]["process"] - before < 80 << 20

        Image.new("RGB", (8, 8)).save(paths[1])
        for request in requests[3:]:
            host.cancel(request)
        gate.unlink()
        answers = [host.answer(request) for request in requests[:3]]
    assert (answers[1].code, "changed" in answers[1].error) == ("io_error", True)
    for index in (0, 2):
        assert answers[index].text == expected(model, ONE, [paths[index]])


def test_text_only_needs_no_extra_and_refuses_images(driver, model, tmp_path):
    host = driver(model)
    assert host.plain("capabilities")["model_kind"] == "vlm"
    with Host(model, "--text-only", launch=NO_EXTRA) as text:
        assert text.plain("capabilities")["model_kind"] == "lm"
        assert text.chat("Hello").text == host.chat("Hello").text
        assert text.chat(ONE, {"images": [picture(tmp_path, 1)]}).code == "unsupported"


def test_a_text_model_refuses_images_on_mlx_vlm_too(tiny, tmp_path):
    with Host(tiny("llama"), "--backend", "vlm") as host:
        assert host.chat("Hello").finish_reason == "length"
        assert host.generate("Hello", {"images": [picture(tmp_path, 1)]}).code == "unsupported"


def test_without_the_extra_the_error_says_how_to_install_it(model):
    with Host(model, launch=NO_EXTRA) as host:
        error = host.ask("ready").error
    assert "pip install 'mlx-driver[vision]" in error
    assert "\n" not in error


def test_run_takes_an_image(model, tmp_path):
    image = picture(tmp_path, 19)
    flags = ["--image", image, "--temperature", "0", "--max-tokens", "16"]
    done = subprocess.run(command("run", model, "-p", "What is it?", *flags), capture_output=True)
    assert done.stdout.decode().removesuffix("\n") == expected(model, ONE, [image]), done.stderr


def test_a_memo_forgets_what_was_used_longest_ago():
    memo = Memo(10)
    memo.put(b"a", "A", 4)
    memo.put(b"b", "B", 4)
    memo.get(b"a")
    memo.put(b"c", "C", 4)
    assert [memo.get(key) for key in (b"a", b"b", b"c")] == ["A", None, "C"]
