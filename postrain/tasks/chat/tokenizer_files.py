"""Loads a model's tokenizer and finds its end-of-sequence ids, without running any code from the model's folder."""

from pathlib import Path
from typing import Any

from postrain.errors import PostrainError, first_line
from postrain.support.files import read_json

_NOT_HAN = r"\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]"
_UPPER = rf"[\p{{Lu}}\p{{Lt}}{_NOT_HAN}]"
_LOWER = rf"[\p{{Ll}}{_NOT_HAN}]"
_WORD = r"[^\r\n\p{{L}}\p{{N}}]?{}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# The pieces within which Kimi's tokenizer merges bytes. Only its Python says this, not its tiktoken.model.
_KIMI_PIECES = (
    r"[\p{Han}]+",
    _WORD.format(f"{_UPPER}*{_LOWER}+"),
    _WORD.format(f"{_UPPER}+{_LOWER}*"),
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
)


def _configs(folder: Path) -> list[dict[str, Any]]:
    return [read_json(path) for name in ("", "generation_") if (path := folder / f"{name}config.json").exists()]


def model_type(folder: Path) -> str:
    return next((config["model_type"] for config in _configs(folder) if "model_type" in config), "")


def _load_kimi(folder: Path) -> Any:
    """Converts tiktoken.model as transformers does, and corrects its split, for which it assumes GPT-4's pattern."""
    from tokenizers import Regex, pre_tokenizers
    from transformers import TokenizersBackend

    tokenizer = TokenizersBackend.from_pretrained(folder)
    split = pre_tokenizers.Split(Regex("|".join(_KIMI_PIECES)), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    return tokenizer


def load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    usual = any((folder / name).exists() for name in ("tokenizer.json", "vocab.json", "tokenizer.model"))
    is_kimi = model_type(folder) == "kimi_k25"
    if not usual and not (is_kimi and (folder / "tiktoken.model").exists()):
        raise PostrainError(f"{folder} has no tokenizer. Copy the base model's tokenizer files there.")
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False) if usual else _load_kimi(folder)
    except Exception as error:  # tokenizers raises plain Exceptions
        raise PostrainError(f"The tokenizer in {folder} does not load: {first_line(error)}") from None


def stop_ids(folder: Path, tokenizer: Any) -> tuple[int, ...]:
    """Returns all end-of-sequence ids. The tokenizer and each config may know one that the others lack."""
    declared = [part for config in _configs(folder) for part in (config, config.get("text_config") or {})]
    found = [tokenizer.eos_token_id, *(config.get("eos_token_id") for config in declared)]
    ids = {token for entry in found for token in (entry if isinstance(entry, list) else [entry])}
    return tuple(sorted(token for token in ids if token is not None))
