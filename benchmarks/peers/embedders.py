"""Peers that embed texts: the driver, onnxruntime and llama-server."""

from abc import abstractmethod
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import psutil
from tokenizers import Tokenizer

from benchmarks import models
from benchmarks.peers import servers
from benchmarks.peers.base import Answer, Ask, Failure, Framed, Peer, Setup, Unavailable
from benchmarks.peers.driver import COMMAND

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ONNX = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"


class Embedded(NamedTuple):
    vectors: Any
    tokens: int


class Embedder(Peer):
    @abstractmethod
    def embed(self, texts: list[str]) -> Embedded: ...

    def ask(self, asks: list[Ask]) -> list[Answer]:
        raise Failure("it only embeds")


class Driver(Embedder, Framed):
    flags: tuple[str, ...] = ()

    def start(self) -> None:
        self.spawn(*COMMAND, self.setup.model, *self.flags)

    def embed(self, texts: list[str]) -> Embedded:
        self.write(msgspec.json.encode({"method": "embed", "input": texts}) + b"\n")
        if "error" in (result := msgspec.json.decode(self.frame())):
            raise Failure(result["error"])
        return Embedded(result["embeddings"], result["prompt_tokens"])


class NarrowDriver(Driver):
    flags = "--dtype", "bfloat16"


class Onnx(Embedder):
    """In this process, so it pays for no pipe. Texts are sorted by length and then batched."""

    batch = 32  # sentence-transformers' default.

    def start(self) -> None:
        try:
            import onnxruntime  # type: ignore[import-untyped]
            from huggingface_hub import hf_hub_download

            path = hf_hub_download(*ONNX)
        except (ModuleNotFoundError, OSError) as error:
            raise Unavailable(
                f"needs the `bench` dependency group and {ONNX[0]}: {error}"
            ) from None
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = psutil.cpu_count(logical=False)
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self._tokenizer = Tokenizer.from_file(str(self.setup.model / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()

    def stop(self) -> None:
        self._session = None

    def embed(self, texts: list[str]) -> Embedded:
        ids = [each.ids for each in self._tokenizer.encode_batch_fast(texts)]
        order = sorted(range(len(ids)), key=lambda index: len(ids[index]))
        vectors: list[Any] = [None] * len(ids)
        for start in range(0, len(order), self.batch):
            own = order[start : start + self.batch]
            padded = np.zeros((len(own), len(ids[own[-1]])), np.int64)
            for row, index in zip(padded, own, strict=True):
                row[: len(ids[index])] = ids[index]
            mask = (padded > 0).astype(np.int64)
            given = {"input_ids": padded, "attention_mask": mask, "token_type_ids": 0 * mask}
            sums = (mask[:, None].astype(np.float32) @ self._session.run(None, given)[0])[:, 0]
            for index, vector in zip(own, sums, strict=True):
                vectors[index] = vector / np.sqrt(vector @ vector)
        return Embedded(vectors, sum(map(len, ids)))


class UnbatchedOnnx(Onnx):
    """On a few cores this is its fastest setting."""

    batch = 1


class LlamaServer(Embedder, servers.Server):
    def __init__(self, setup: Setup, program: Path | None, dtype: str, flags: list[str]) -> None:
        super().__init__(setup)
        if not program:
            raise Unavailable("llama-server is not on PATH, and --llama-server is not given")
        self._command = program, "--model", models.bert_gguf(setup.model, dtype), *flags

    def launch(self, *address: object) -> None:
        self.spawn(
            *self._command,
            *address,
            *("--embeddings", "--threads", psutil.cpu_count(logical=False)),
            *("--offline", "--no-ui", "--log-verbosity", 1),
            piped=False,
        )

    def embed(self, texts: list[str]) -> Embedded:
        with closing(self._send("POST", "/v1/embeddings", {"input": texts})) as connection:
            result = msgspec.json.decode(connection.getresponse().read())
        if "error" in result:
            raise Failure(str(result["error"]))
        return Embedded([x["embedding"] for x in result["data"]], result["usage"]["prompt_tokens"])
