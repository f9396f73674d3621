"""The `semantic` extra: compare a query's meaning with each tool's, by a small model that runs on this machine."""

import sqlite3
from collections.abc import Sequence
from contextlib import closing
from hashlib import sha256
from pathlib import Path

import numpy
import onnxruntime
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from numpy.typing import NDArray
from tokenizers import Tokenizer, Truncation

from toolweave_bridge.search.ranking import Scorer
from toolweave_bridge.search.terms import Fields, words
from toolweave_system.paths import user_folders

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"

_MAX_TOKENS = 128
# A tool's own text often leaves out what its server is about.
_NAMESPACE_WEIGHT = 0.3

Vector = NDArray[numpy.float32]


class OnnxEmbedder:
    """An `Embedder` that runs a sentence-embedding model with ONNX Runtime."""

    def __init__(self, model: str) -> None:
        """`model` is a folder or a name on Hugging Face, with `tokenizer.json` and `onnx/model.onnx`."""
        tokenizer = Tokenizer.from_file(_file_of(model, "tokenizer.json"))
        weights = _file_of(model, "onnx/model.onnx")
        tokenizer.padding, tokenizer.truncation = None, Truncation(max_length=_MAX_TOKENS)
        self._tokenizer = tokenizer.compile()
        self._inference = onnxruntime.InferenceSession(weights)
        self._cache_prefix = f"{Path(weights).resolve()} {Path(weights).stat().st_mtime_ns} "

    def scorer(self, documents: Sequence[Fields]) -> Scorer:
        tools = [f"{' '.join(words(one.name))}: {one.description}" for one in documents]
        servers = [
            f"{' '.join(words(one.namespace))}: {one.namespace_description}" if one.namespace else own
            for one, own in zip(documents, tools, strict=True)
        ]
        vectors = self._embed_cached({*tools, *servers})
        matrix = numpy.array([vectors[t] + _NAMESPACE_WEIGHT * vectors[s] for t, s in zip(tools, servers, strict=True)])
        return lambda query: list(map(float, matrix @ self._embed(query)))

    def _embed_cached(self, texts: set[str]) -> dict[str, Vector]:
        """Embed texts, through a cache on disk, since hundreds of tools take seconds."""
        keys = {text: sha256((self._cache_prefix + text).encode(errors="replace")).digest() for text in texts}
        (folder := user_folders.user_cache_path).mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(folder / "vectors.db")) as cache, cache:
            cache.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)")
            rows = {t: cache.execute("SELECT vector FROM vectors WHERE key = ?", [keys[t]]).fetchone() for t in texts}
            new = {text: self._embed(text) for text, row in rows.items() if not row}
            cache.executemany("REPLACE INTO vectors VALUES (?, ?)", [(keys[t], v.tobytes()) for t, v in new.items()])
        return new | {text: numpy.frombuffer(row[0], numpy.float32) for text, row in rows.items() if row}

    def _embed(self, text: str) -> Vector:
        """Give the mean of the vectors of a text's tokens, at unit length."""
        ids = numpy.array([self._tokenizer.encode(text).ids], numpy.int64)
        offered = {"input_ids": ids, "attention_mask": numpy.ones_like(ids), "token_type_ids": numpy.zeros_like(ids)}
        tokens = self._inference.run(
            None, {wanted.name: offered[wanted.name] for wanted in self._inference.get_inputs()}
        )
        mean = tokens[0][0].mean(axis=0)
        return numpy.asarray(mean / numpy.linalg.norm(mean), numpy.float32)


def _file_of(model: str, name: str) -> str:
    """Give the path of one of a model's files, and download it if need be."""
    if Path(model).is_dir():
        return str(Path(model, name))
    cached = try_to_load_from_cache(model, name)
    return cached if isinstance(cached, str) else str(hf_hub_download(model, name))
