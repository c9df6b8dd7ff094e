"""`mlx-driver run` in a pseudo-terminal, read through a terminal emulator."""

import json
import os
import time

import pexpect
import pyte
import pytest

from tests.host import assistant, command, system, user
from tests.thinker import thinker
from tests.tiny_vision import picture

UP, ALT_ENTER = "\x1b[A", "\x1b\r"


class Terminal:
    def __init__(self, *arguments):
        program, *rest = command("run", *arguments)
        env = os.environ | {"TERM": "xterm"}
        self.child = pexpect.spawn(program, rest, env=env, dimensions=(200, 200))
        self.child.delaybeforesend = None
        self.screen = pyte.Screen(200, 200)
        self.screen.write_process_input = self.child.send
        self._stream = pyte.ByteStream(self.screen)
        self.until(self.at_prompt)

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display).strip()

    def at_prompt(self):
        return self.text.endswith("\n>")

    def until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, self.text
            if self.child.expect([rb"(?s).+", pexpect.TIMEOUT], 0.1) == 0:
                self._stream.feed(self.child.after)

    def enter(self, keys, expected="tok/s"):
        """Type a line, and wait for what it brings and for the next prompt."""
        before = self.text.count(expected)
        self.child.send(f"{keys}\r")
        self.until(lambda: self.text.count(expected) > before and self.at_prompt())

    def saved(self, path):
        self.enter(f"/save {path}", "saved in")
        return json.loads(path.read_text())

    def leave(self, keys):
        self.child.send(keys)
        self.child.expect(pexpect.EOF)
        return self.child.wait()


@pytest.fixture
def terminal():
    opened = []
    yield lambda *arguments: opened.append(Terminal(*arguments)) or opened[-1]
    for each in opened:
        each.child.close(force=True)


def test_a_chat_with_editing_pasting_and_commands(terminal, tiny, driver, tmp_path):
    host, path = driver(tiny("llama")), tmp_path / "chat.json"
    chat = terminal(tiny("llama"), "--max-tokens", 16, "--temperature", 0)
    chat.enter("/help", "/system TEXT")
    chat.enter("/sytem", "try /system")
    chat.enter("/system Be odd.", "is set")
    chat.child.send("never sent\x03")
    chat.until(lambda: "never sent" in chat.text and chat.at_prompt())
    chat.enter("\x1b[200~/usr/bin\rtwo\x1b[201~")
    chat.enter(f"wo\x01t\x05{ALT_ENTER}lines")
    chat.enter(UP)
    messages = [system("Be odd.")]
    for text in ("/usr/bin\ntwo", "two\nlines", "two\nlines"):
        messages.append(user(text))
        messages.append(assistant(host.chat(messages).text))
        assert messages[-1]["content"].strip() in chat.text
    assert chat.saved(path)["messages"] == messages

    chat.enter("/clear", "forgotten")
    assert chat.saved(path)["messages"] == [system("Be odd.")]
    path.write_text("mine")
    chat.enter(f"/save {path}", "File exists")
    chat.enter(f"/image {path}", "text only")
    assert (chat.leave("/bye\r"), path.read_text()) == (0, "mine")


def test_ctrl_c_stops_a_reply_and_the_chat_goes_on(terminal, tiny, tmp_path):
    chat = terminal(tiny("llama", layers=2, context=1 << 16), "--temperature", 0)
    chat.child.send("Hi\r")
    chat.until(lambda: len(chat.text.partition("> Hi")[2]) > 20)
    chat.child.sendintr()
    chat.until(lambda: "tok/s" in chat.text and chat.at_prompt())
    reply = chat.saved(tmp_path / "chat.json")["messages"][1]["content"]
    assert 0 < len(reply) < 60_000
    assert chat.leave("\x04") == 0


def test_an_image_stays_in_the_chat_when_its_file_is_gone(terminal, tiny, tmp_path):
    path = tmp_path / "my photo.png"
    os.rename(picture(tmp_path, 1), path)
    chat = terminal(tiny("vlm"), "--max-tokens", 2)
    chat.enter(f"/image '{path}'", "next message")
    chat.enter("What?")
    path.unlink()
    chat.enter("And?")
    saved = chat.saved(tmp_path / "chat.json")
    assert (len(saved["images"]), saved["messages"][0]["content"][0]) == (1, {"type": "image"})


def test_thinking_is_shown_apart_and_dropped_turns_are_announced(terminal, tiny, tmp_path):
    chat = terminal(thinker(tiny("llama", context=256), tmp_path / "model"), "--max-tokens", 40)
    chat.enter("one")
    assert "Thinking: " in chat.text and "oldest" not in chat.text
    for _ in range(3):
        chat.enter("more " * 16)
    assert "no longer sees the oldest" in chat.text
