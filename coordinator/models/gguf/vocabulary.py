"""A lower bound on the token count of a text, computed without tokenising it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_WHITESPACE_BYTES = list(b" \t\n\r\v\f")
_CJK_LEAD_BYTES = list(range(0xE5, 0xEA))  # the first bytes of U+5000 to U+9FFF
_WORD_START_PATTERN = re.compile(rb"[ \n][0-9A-Za-z]")
_CHUNK_LENGTH = 1 << 16
_NORMAL_TOKEN_TYPE = 1
# A byte-level vocabulary writes each printable byte as itself, and the other bytes as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_BY_CODE_POINT = {byte: byte for byte in _PRINTABLE} | dict(
    enumerate(sorted(set(range(256)) - set(_PRINTABLE)), 0x100)
)


@dataclass(frozen=True, eq=False)
class TokenCountEstimator:
    byte_weights: NDArray[np.float64]
    """For each byte, 1 / (length of the longest token that contains it), so a token's weights sum to at most 1.

    The weight is 0 for a byte that the tokenizer may drop, or merge into an unknown token of any length.
    """
    word_weight: float = 0
    """The weight of a word start, for normalising tokenizers, which have few nonzero `byte_weights`."""

    def iter_min_token_counts(self, text: str, *, count_whitespace: bool) -> Iterator[float]:
        """Yield a lower bound for each chunk of `text`, so that the caller can stop once the sum exceeds its limit."""
        for start in range(0, len(text), _CHUNK_LENGTH):
            data = text[start : start + _CHUNK_LENGTH].encode()
            counted = np.frombuffer(
                data if count_whitespace else data.translate(None, bytes(_WHITESPACE_BYTES)), np.uint8
            )
            words = len(_WORD_START_PATTERN.findall(data)) * self.word_weight if self.word_weight else 0
            yield max(float(self.byte_weights.take(counted).sum()), words)


NULL_ESTIMATOR = TokenCountEstimator(np.zeros(256))


def _compute_byte_weights(tokens: Sequence[bytes], preserved_bytes: Sequence[int]) -> NDArray[np.float64]:
    lengths = np.fromiter(map(len, tokens), np.int32)
    max_lengths = np.ones(256, np.int32)
    np.maximum.at(max_lengths, np.frombuffer(b"".join(tokens), np.uint8), np.repeat(lengths, lengths))
    return np.where(np.isin(np.arange(256), preserved_bytes), 1 / max_lengths, 0)


def build_token_estimator(
    tokens: Sequence[bytes], types: Sequence[int], metadata: Mapping[str, Any]
) -> TokenCountEstimator:
    """Build the estimator for a vocabulary. Follows llama.cpp's src/llama-vocab.cpp."""
    tokenizer, token_set = metadata.get("tokenizer.ggml.model"), set(tokens)
    fallbacks = {b"<0x%02X>" % byte: byte for byte in range(256) if b"<0x%02X>" % byte in token_set}
    # An added token is matched literally, even in a byte-level vocabulary.
    added = [token for token, type in zip(tokens, types, strict=False) if type != _NORMAL_TOKEN_TYPE]
    byte_level = tokenizer == "gpt2" and "Ġ".encode() in token_set
    if byte_level and not fallbacks and metadata.get("tokenizer.ggml.pre") != "soprano":
        texts = [
            token.decode(errors="replace").translate(_BYTE_BY_CODE_POINT).encode("latin-1", "ignore")
            for token in tokens
        ]
        preserved = [byte for character, byte in _BYTE_BY_CODE_POINT.items() if chr(character).encode() in token_set]
        weights = _compute_byte_weights([*texts, *added], preserved)
    elif tokenizer in ("llama", "gemma4", "gpt2") and fallbacks and not byte_level:
        texts = [token for token in tokens if token not in fallbacks]
        spaced = [token.replace("▁".encode(), b" ") for token in texts]
        weights = _compute_byte_weights([*texts, *spaced], list(fallbacks.values()))
    elif tokenizer in ("bert", "t5") and tokens:
        max_words = max(token.count(b" ") + token.count("▁".encode()) for token in tokens)
        return TokenCountEstimator(
            _compute_byte_weights(tokens, _CJK_LEAD_BYTES if tokenizer == "bert" else []), 1 / max(1, max_words)
        )
    else:
        return NULL_ESTIMATOR
    # Phi-3's special tokens and mask tokens strip adjacent whitespace.
    if re.search("phi-?3", str(metadata.get("general.name")).lower()) or token_set & {b"<mask>", b"[MASK]"}:
        weights[_WHITESPACE_BYTES] = 0
    return TokenCountEstimator(weights)
