"""Embeds text in the space of an image-text model's video embeddings."""

import functools
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from data_pipelines.common.arithmetic import ceil_divide
from data_pipelines.common.errors import InputError
from data_pipelines.common.parameter_names import format_parameter
from vidjax.models.text_encoder import TextEncoder
from vidjax.numerics.types import Params
from vidjax.pretrained.converters.transformers import convert_text_encoder
from vidjax.pretrained.hub_models import TOKENIZER_FILE_NAME, HubModel, check_shapes
from vidjax.runtime import backend

_BATCH_SIZE = 16
_TOKEN_COUNT_MULTIPLE = 8
"""Texts are padded to a multiple of this length, which bounds the number of compilations."""
_MAX_QUOTED_LENGTH = 40
_WORD_BOUNDARY_PATTERN = re.compile(r"_+|(?<=[a-z]{2})(?=[A-Z][a-z])")


def to_plain_words(label: str) -> str:
    """Separates the words of a class name, so that "JumpRope" and "jump_rope" read as a phrase.

    Args:
        label: A class name.
    """
    return _WORD_BOUNDARY_PATTERN.sub(" ", label).strip()


def parse_candidate_labels(candidate_labels: str | Sequence[str]) -> tuple[str, ...]:
    """Returns zero-shot class names, without surrounding whitespace and without blank names.

    Args:
        candidate_labels: A list of names, or one comma-separated string.

    Raises:
        InputError: If there are fewer than two names, or two that the encoder reads alike.
    """
    is_string = isinstance(candidate_labels, str)
    items = str(candidate_labels).split(",") if is_string else map(str, candidate_labels)
    classes = tuple(name for item in items if (name := item.strip()))
    parameter = format_parameter("candidate_labels")
    if len(classes) < 2:
        raise InputError(
            f"{parameter} needs at least two comma-separated names, since the scores sum to 1. "
            f"Got {list(classes)}."
        )
    phrase_counts = Counter(" ".join(to_plain_words(name).lower().split()) for name in classes)
    phrase, count = phrase_counts.most_common(1)[0]
    if count > 1:
        raise InputError(f"{parameter} has '{phrase}' {count} times. List each class once.")
    return classes


class TextEmbedder:
    """The tokenizer and the text encoder of an X-CLIP model, which are read on first use."""

    def __init__(self, hub_model: HubModel) -> None:
        """Creates an embedder.

        Args:
            hub_model: A model that has a text encoder.
        """
        self._hub_model = hub_model

    def make_head_params(self, classes: Sequence[str]) -> Params:
        """Returns the parameters of a head whose logits are scaled cosine similarities to texts.

        Args:
            classes: The class names.
        """
        with self._hub_model.open_checkpoint() as checkpoint:
            logit_scale = np.exp(checkpoint["logit_scale"])
        embeddings = self.embed([to_plain_words(name) for name in classes])
        kernel = logit_scale * embeddings.T / np.linalg.norm(embeddings, axis=1)
        return {"out": {"kernel": kernel, "bias": np.zeros(len(classes), np.float32)}}

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """Computes text embeddings.

        Args:
            texts: N phrases.

        Returns:
            A float32 array of shape [N, D].

        Raises:
            InputError: If a text has more tokens than the encoder has positions.
        """
        encoder, params = self._encoder_and_params
        token_lists = [self._tokenizer.encode(text).ids for text in texts]
        for text, tokens in zip(texts, token_lists, strict=True):
            if len(tokens) > encoder.max_token_count:
                raise InputError(
                    f"The text '{text[:_MAX_QUOTED_LENGTH]}...' has {len(tokens)} tokens, and "
                    f"{self._hub_model.source} reads at most {encoder.max_token_count}. Shorten it."
                )
        batches = [np.zeros((0, encoder.embedding_dim), np.float32)]
        for start in range(0, len(texts), _BATCH_SIZE):
            batch = token_lists[start : start + _BATCH_SIZE]
            batches.append(
                np.asarray(_encode(encoder, params, *_pad(batch, encoder)))[: len(batch)]
            )
        return np.concatenate(batches)

    @functools.cached_property
    def _encoder_and_params(self) -> tuple[TextEncoder, Params]:
        with self._hub_model.open_checkpoint() as checkpoint:
            encoder, params = convert_text_encoder(self._hub_model.config, checkpoint)
            shapes = [jax.ShapeDtypeStruct(shape, "int32") for shape in ((1, 1), (1,))]
            check_shapes(params, encoder.init, *shapes)
        return encoder, jax.device_put(params)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        path = self._hub_model.paths[TOKENIZER_FILE_NAME]
        try:
            tokenizer: Any = Tokenizer.from_file(str(path))
        except Exception as error:  # The library raises the base class.
            raise InputError(
                f"Cannot read the tokenizer {path} ({error}). Copy it from the model's repository."
            ) from None
        # Only a compiled tokenizer encodes from version 1.0, which Transformers does not yet allow.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _pad(token_lists: Sequence[Sequence[int]], encoder: TextEncoder) -> tuple[np.ndarray, ...]:
    """Returns the token ids, of shape [_BATCH_SIZE, L], and the lengths."""
    multiple_count = ceil_divide(max(map(len, token_lists)), _TOKEN_COUNT_MULTIPLE)
    padded_length = min(multiple_count * _TOKEN_COUNT_MULTIPLE, encoder.max_token_count)
    token_ids = np.zeros((_BATCH_SIZE, padded_length), np.int32)
    lengths = np.ones(_BATCH_SIZE, np.int32)
    for index, tokens in enumerate(token_lists):
        token_ids[index, : len(tokens)] = tokens
        lengths[index] = len(tokens)
    return token_ids, lengths


@functools.partial(jax.jit, static_argnums=0)
def _encode(
    encoder: TextEncoder, params: Params, token_ids: np.ndarray, lengths: np.ndarray
) -> jax.Array:
    with backend.use_precision("float32"):
        return jax.numpy.asarray(encoder.apply({"params": params}, token_ids, lengths))
