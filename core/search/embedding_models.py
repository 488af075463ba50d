"""The models that turn text into vectors: all-MiniLM-L6-v2 in this process, or any that litellm can call."""

import os
import threading
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, Protocol

from turnkeep.core import forks
from turnkeep.core.errors import InvalidArgument

LOCAL = "local"

_REPOSITORY = "Xenova/all-MiniLM-L6-v2"
_TOKENIZER = "tokenizer.json"
_WEIGHTS = "onnx/model_quantized.onnx"  # int8
_MAX_TOKENS = 256  # what the model was trained on
_QUERY_SECONDS = 2  # somebody is waiting for the answer
_BATCH_SECONDS = 30


class EmbeddingModel(Protocol):
    name: str  # two models with one name must give the same vectors

    def embed(self, texts: Sequence[str], *, is_query: bool) -> list[list[float]]:
        """One vector for each text. It may raise anything."""


def model_named(name: str, url: str | None, key: str | None) -> EmbeddingModel:
    """It loads nothing, but refuses at once what could never work."""
    is_folder = name.startswith(("/", ".", "~"))
    is_local = is_folder or name == LOCAL
    needed = ("numpy", "onnxruntime", "tokenizers", "huggingface_hub") if is_local else ("numpy",)
    if not all(map(find_spec, needed)):
        raise InvalidArgument("embedding_model: it needs an extra; install turnkeep[semantic]")
    if not is_local:
        return RemoteModel(name, url, key)
    if not is_folder:
        return LocalModel(None)
    folder = os.path.abspath(os.path.expanduser(name))
    for file in (_TOKENIZER, _WEIGHTS):
        if not os.path.isfile(f"{folder}/{file}"):
            raise InvalidArgument(f"embedding_model: {folder} has no {file}; give a copy of {_REPOSITORY}")
    return LocalModel(folder)


class LocalModel:
    """From a folder, or else from the Hugging Face hub, which is asked only for what its cache lacks."""

    def __init__(self, folder: str | None) -> None:
        self.name = folder or _REPOSITORY
        self._folder = folder
        self._loaded: tuple[Any, Any] | None = None
        self._new_lock()
        forks.in_child(self, LocalModel._new_lock)

    def embed(self, texts: Sequence[str], *, is_query: bool) -> list[list[float]]:
        """One at a time: an int8 model scales by its whole batch, so a text's vector would depend on its company."""
        import numpy

        with self._loading:
            self._loaded = self._loaded or self._load()
        tokenizer, session = self._loaded
        vectors = []
        for text in texts:
            ids = numpy.array([tokenizer.encode(text).ids], numpy.int64)
            inputs = {"input_ids": ids, "attention_mask": numpy.ones_like(ids), "token_type_ids": numpy.zeros_like(ids)}
            vectors.append(session.run(None, inputs)[0][0].mean(axis=0).tolist())
        return vectors

    def _new_lock(self) -> None:
        self._loading = threading.Lock()

    def _load(self) -> tuple[Any, Any]:
        import onnxruntime
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(self._path(_TOKENIZER))
        tokenizer.no_padding()
        tokenizer.enable_truncation(_MAX_TOKENS)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # the host's cores are not ours, and threads would not survive a fork
        return tokenizer, onnxruntime.InferenceSession(self._path(_WEIGHTS), options, ["CPUExecutionProvider"])

    def _path(self, file: str) -> str:
        if self._folder:
            return f"{self._folder}/{file}"
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        cached = try_to_load_from_cache(_REPOSITORY, file)
        return cached if isinstance(cached, str) else hf_hub_download(_REPOSITORY, file)


class _NoRetries(int):
    """A zero that is true. litellm takes a plain 0 for its default, and each retry may wait a minute if asked to."""

    def __bool__(self) -> bool:
        return True


class RemoteModel:
    """Through litellm."""

    def __init__(self, name: str, url: str | None, key: str | None) -> None:
        self.name = name
        self._url = url
        self._key = key

    def embed(self, texts: Sequence[str], *, is_query: bool) -> list[list[float]]:
        from turnkeep.core.summary.guest_litellm import as_guest

        with as_guest(self.name) as litellm:
            response = litellm.embedding(
                model=self.name,
                input=list(texts),
                api_base=self._url,
                api_key=self._key,
                timeout=_QUERY_SECONDS if is_query else _BATCH_SECONDS,
                num_retries=0,
                max_retries=_NoRetries(0),
                caching=False,
                cache={"no-cache": True, "no-store": True},
                **{"no-log": True},
            )
        return [item["embedding"] for item in sorted(response.data, key=lambda item: item["index"])]
