"""Detection of fill-in-the-middle (FIM) tokens. Follows llama.cpp's src/llama-vocab.cpp."""

from coordinator.models.gguf.header import GgufHeader

_REQUIRED_ROLES = ("prefix", "suffix", "middle")
_TOKEN_FAMILIES = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),
    ("<PRE>", "<SUF>", "<MID>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    ("<|prefix|>", "<|suffix|>", "<|middle|>"),
    ("<|plamo:fim_prefix|>", "<|plamo:fim_suffix|>", "<|plamo:fim_middle|>"),
)
_FIM_TOKENS = {
    # For each role: the metadata keys that may give the token ID, and the token texts to try otherwise.
    "prefix": (("fim_pre", "prefix"), [family[0] for family in _TOKEN_FAMILIES]),
    "suffix": (("fim_suf", "suffix"), [family[1] for family in _TOKEN_FAMILIES]),
    "middle": (("fim_mid", "middle"), [family[2] for family in _TOKEN_FAMILIES]),
    "repository": (("fim_rep",), ["<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"]),
    "file": (("fim_sep",), ["<|file_sep|>", "<|plamo:file_separator|>"]),
}


def find_fim_tokens(header: GgufHeader) -> dict[str, str]:
    """Return the text of each FIM token by role, or an empty dict if the model does not support infill."""
    fim_tokens = {}
    for role, (keys, texts) in _FIM_TOKENS.items():
        token_ids = (header.metadata.get(f"tokenizer.ggml.{key}_token_id") for key in keys)
        declared = [header.tokens[n] for n in token_ids if isinstance(n, int) and 0 <= n < len(header.tokens)]
        if text := declared[0].decode(errors="replace") if declared else next(filter(header.has_token, texts), None):
            fim_tokens[role] = text
        elif role in _REQUIRED_ROLES:
            return {}
    return fim_tokens
