"""The llama-server flags that a model's settings may add, from llama.cpp's common/arg.cpp.

A flag is allowed only if it does not affect the plan's memory, placement or slots, and opens no port or file. Values
are validated too, because the engine would report an invalid one only by crashing, after other models were unloaded.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from worker.common.validation import format_suggestion

EngineArgument = tuple[str, ...]
"""A flag's canonical name, followed by its value if it takes one."""
MAX_IMAGE_TOKENS = 4096
"""llama.cpp's default for most projectors whose images vary in size. Memory grows up to quadratically with it."""


class _ValueValidator(NamedTuple):
    description: str
    is_valid: Callable[[str], object]


def _build_number_validator(
    minimum: float = -1e9, maximum: float = 1e9, *, is_integer: bool = False
) -> _ValueValidator:
    pattern = r"[-+]?[0-9]{1,10}" if is_integer else r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?"
    bounds = f" from {minimum:g}" * (minimum > -1e9) + f" up to {maximum:g}" * (maximum < 1e9)

    def is_valid(text: str) -> bool:
        # The engine cannot parse a number that underflows a 32-bit float.
        return (
            bool(re.fullmatch(pattern, text)) and minimum <= float(text) <= maximum and not 0 < abs(float(text)) < 1e-30
        )

    return _ValueValidator(f"a {'whole ' * is_integer}number{bounds}", is_valid)


def _build_choice_validator(*choices: str) -> _ValueValidator:
    return _ValueValidator(f"one of {', '.join(choices)}", choices.__contains__)


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except ValueError, RecursionError:
        return False


_TEXT_VALIDATOR = _ValueValidator("some text", lambda text: text and "\0" not in text and not text.startswith("--"))
_OVERRIDE_PATTERN = r"tokenizer\.ggml\.(add_\w{1,20}=bool:(true|false)|(bos|eos|eot|eom)_token_id=int:[0-9]{1,9})"
_FLAG_GROUPS: list[tuple[str, _ValueValidator | None]] = [  # `|` separates a flag's aliases
    (
        "--temp|--temperature --top-p --min-p --typical|--typical-p --top-nsigma|--top-n-sigma",
        _build_number_validator(),
    ),
    (
        "--repeat-penalty --presence-penalty --frequency-penalty --xtc-probability --xtc-threshold",
        _build_number_validator(),
    ),
    (
        "--dry-multiplier --dry-base --dynatemp-range --dynatemp-exp --adaptive-target --adaptive-decay",
        _build_number_validator(),
    ),
    (
        "--mirostat-lr --mirostat-ent --yarn-ext-factor --yarn-attn-factor --yarn-beta-slow --yarn-beta-fast",
        _build_number_validator(),
    ),
    ("--top-k --repeat-last-n --dry-allowed-length --dry-penalty-last-n", _build_number_validator(0, is_integer=True)),
    ("--seed|-s", _build_number_validator(-1, 2**32 - 1, is_integer=True)),
    ("--reasoning-budget --embd-normalize", _build_number_validator(-1, is_integer=True)),
    ("--mirostat", _build_choice_validator("0", "1", "2")),
    ("--samplers --sampler-seq|--sampling-seq --dry-sequence-breaker", _TEXT_VALIDATOR),
    ("--reasoning-effort --reasoning-budget-message", _TEXT_VALIDATOR),
    (
        "--logit-bias|-l",
        _ValueValidator("TOKEN+BIAS or TOKEN-BIAS", re.compile(r"[0-9]{1,9}[-+]([0-9.]{1,9}|inf)").fullmatch),
    ),
    ("--rope-scaling", _build_choice_validator("none", "linear", "yarn")),
    ("--rope-scale --rope-freq-scale", _build_number_validator(0.001, 1000)),
    ("--rope-freq-base", _build_number_validator(1, 1e12)),
    ("--yarn-orig-ctx", _build_number_validator(1, is_integer=True)),
    ("--reasoning|-rea", _build_choice_validator("on", "off", "auto")),
    ("--reasoning-format", _build_choice_validator("none", "auto", "deepseek", "deepseek-legacy")),
    ("--chat-template-kwargs", _ValueValidator("a JSON object", _is_json_object)),
    ("--pooling", _build_choice_validator("mean", "cls", "last", "rank")),
    ("--image-min-tokens --image-max-tokens", _build_number_validator(1, MAX_IMAGE_TOKENS, is_integer=True)),
    (
        "--override-kv",
        _ValueValidator(
            "only the tokenizer's keys", re.compile(rf"{_OVERRIDE_PATTERN}(,{_OVERRIDE_PATTERN})*").fullmatch
        ),
    ),
    ("--ignore-eos --special|-sp --spm-infill --jinja --no-repack|-nr --no-warmup", None),
    ("--reasoning-preserve --no-reasoning-preserve --skip-chat-parsing", None),
]
ALLOWED_FLAGS = {names.split("|")[0]: value for flags, value in _FLAG_GROUPS for names in flags.split()}
_CANONICAL_NAMES = {
    name: names.split("|")[0] for flags, _ in _FLAG_GROUPS for names in flags.split() for name in names.split("|")
}
_SETTING_BY_FLAG = {
    flag: key
    for key, flags in {
        "context_size": "-c --ctx-size",
        "parallel": "-np --parallel",
        "flash_attention": "-fa --flash-attn",
        "cache_type_k": "-ctk --cache-type-k",
        "cache_type_v": "-ctv --cache-type-v",
        "tensor_split": "-ts --tensor-split",
        "split_mode": "-sm --split-mode",
        "lora_adapter": "--lora --lora-scaled",
        "mmproj": "-mm --mmproj",
        "draft_model": "-md --model-draft --spec-draft-model",
        "n_draft": "--spec-draft-n-max --draft-max",
        "chat_template": "--chat-template --chat-template-file",
        "grammar": "--grammar --grammar-file",
        "embeddings": "--embedding --embeddings",
        "parameters.max_tokens": "-n --predict --n-predict",
    }.items()
    for flag in flags.split()
}


def get_canonical_name(flag: str) -> str:
    """Return the canonical name of `flag`.

    Raise ValueError if it is not allowed, with a message that can follow the name of a setting.
    """
    normalized = flag.replace("_", "-")
    if normalized in _CANONICAL_NAMES:
        return _CANONICAL_NAMES[normalized]
    if normalized in _SETTING_BY_FLAG:
        raise ValueError(f"cannot have {flag}. Use the key {_SETTING_BY_FLAG[normalized]}")
    reason = "It takes only those flags of llama-server that leave the plan alone, and open no port and no file."
    raise ValueError(f"cannot have {flag!r}. {reason}{format_suggestion(normalized, ALLOWED_FLAGS, cutoff=0.85)}")


def validate_argument(flag: str, value: str | None = None) -> EngineArgument:
    name = get_canonical_name(flag)
    if (validator := ALLOWED_FLAGS[name]) is None:
        if value is not None:
            raise ValueError(f"gives {flag} a value, but it takes none")
        return (name,)
    if value is None or not validator.is_valid(value):
        raise ValueError(
            f"gives {flag} {'nothing' if value is None else repr(value)}, but it takes {validator.description}"
        )
    return name, value


def parse_arguments(tokens: Iterable[str]) -> Iterator[EngineArgument]:
    """Yield the validated arguments of a command line. `--flag=value` is equivalent to `--flag value`."""
    remaining = iter(tokens)
    for token in remaining:
        flag, has_value, value = token.partition("=")
        yield validate_argument(
            flag, value if has_value else next(remaining, None) if ALLOWED_FLAGS[get_canonical_name(flag)] else None
        )


def get_flag_value(arguments: Iterable[EngineArgument], flag: str) -> str | None:
    """Return the value of `flag`, or None. If the flag is repeated, the last value applies, as in the engine."""
    return {argument[0]: argument[-1] for argument in arguments}.get(flag)
