"""What PEFT's `adapter_config.json` says about the meaning of an adapter's tensors."""

import json
import math
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from postrain.errors import PostrainError
from postrain.support.files import read_json

KNOWN_PEFT = (0, 22)  # the release whose options are sorted below
MERGE_ADVICE = "Merge it into its base with PEFT's merge_and_unload(), and train that model."

# With any of these, the adapter is more than a sum of the base and B @ A.
_REFUSED = (
    "use_dora",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "layer_replication",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
)
# These matter only if they have left other tensors in the file than plain LoRA's.
TENSOR_OPTIONS = ("bias", "use_qalora", "velora_config", "monteclora_config")
SELECTING_OPTIONS = ("layers_to_transform", "exclude_modules")
_READ = (
    "peft_type",
    "peft_version",
    "r",
    "lora_alpha",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "init_lora_weights",
    "target_modules",
    "target_parameters",
    "base_model_name_or_path",
    "revision",
    "auto_mapping",
    "lora_dropout",
)
# Details of the options above, and options for kinds of layers that postrain does not adapt.
_WITHOUT_EFFECT = (
    "task_type",
    "inference_mode",
    "runtime_config",
    "layers_pattern",
    "fan_in_fan_out",
    "ensure_weight_tying",
    "megatron_config",
    "megatron_core",
    "qalora_group_size",
    "loftq_config",
    "eva_config",
    "corda_config",
    "astra_config",
    "lora_ga_config",
)
KNOWN_OPTIONS = frozenset({*_REFUSED, *TENSOR_OPTIONS, *SELECTING_OPTIONS, *_READ, *_WITHOUT_EFFECT})

_INITS_THAT_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")
_CONVERTIBLE_INITS = ("pissa", "olora", "corda", "astra", "lora_ga")
_LARGEST_RANK = 1 << 20


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def _is_rank(value: Any) -> bool:
    return _is_number(value) and 1 <= value <= _LARGEST_RANK and value == int(value)


def _is_regex(text: str) -> bool:
    try:
        re.compile(text)
    except (re.error, OverflowError):
        return False
    return True


def _name_pattern(key: str) -> str:
    """Returns the regular expression for a key of rank_pattern or alpha_pattern, which matches a name's end."""
    return rf"(.*\.)?({key})"


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and all(type(each) is kind for each in value)


def _is_table_of(is_valid: Callable[[Any], bool], value: Any) -> bool:
    return isinstance(value, dict) and all(
        _is_regex(_name_pattern(key)) and is_valid(each) for key, each in value.items()
    )


def _is_selection(value: Any) -> bool:
    return _is_regex(value) if isinstance(value, str) else _is_list_of(str, value)


_Form = tuple[Callable[[Any], bool], str]
_REQUIRED_FORMS: dict[str, _Form] = {
    "r": (_is_rank, "a positive whole number"),
    "lora_alpha": (lambda value: _is_number(value) and value > 0, "a positive number"),
}
_OPTIONAL_FORMS: dict[str, _Form] = {
    "use_rslora": (lambda value: value in (True, False), "true or false"),
    "rank_pattern": (lambda value: _is_table_of(_is_rank, value), "a map from patterns of module names to ranks"),
    "alpha_pattern": (lambda value: _is_table_of(_is_number, value), "a map from patterns of module names to numbers"),
    "target_modules": (_is_selection, "a list of names or a regular expression"),
    "exclude_modules": (_is_selection, "a list of names or a regular expression"),
    "target_parameters": (lambda value: _is_list_of(str, value), "a list of names"),
    "layers_to_transform": (lambda value: type(value) is int or _is_list_of(int, value), "a list of layer numbers"),
}


def _selects(selection: str | list[str] | None, name: str) -> bool:
    """Says whether PEFT selects a module. It takes a string as a pattern for the whole name, and a list as ends."""
    if isinstance(selection, str):
        return re.fullmatch(selection, name) is not None
    return any(f".{name}".endswith(f".{end}") for end in selection or ())


class PeftOptions:
    """The options of an adapter that is plain LoRA on an unaltered base. Making one refuses any other."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._values = read_json(path)
        if str(self.get("peft_type") or "LORA").upper() != "LORA":
            raise PostrainError(f"{self.sets('peft_type')}. postrain starts from LoRA adapters only.")
        if refused := self.set_among(_REFUSED):
            raise PostrainError(f"{self.sets(refused[0])}. postrain starts from plain LoRA only. {MERGE_ADVICE}")
        self._require_unaltered_base()
        self.unknown = self.set_among(sorted(self._values.keys() - KNOWN_OPTIONS))
        self._refuse_unknown_switches()
        self._require_forms()
        self._patterns = {
            option: [(re.compile(_name_pattern(key)), value) for key, value in (self.get(option) or {}).items()]
            for option in ("rank_pattern", "alpha_pattern")
        }

    def get(self, option: str) -> Any:
        return self._values.get(option)

    def set_among(self, options: Sequence[str]) -> list[str]:
        """Returns those of the options that are switched on."""
        return [option for option in options if self._is_set(option)]

    def _is_set(self, option: str) -> bool:
        value = self.get(option)
        if option == "layers_to_transform" and type(value) is int:
            return True
        return bool(value) and (option, value) != ("bias", "none")

    def sets(self, option: str) -> str:
        """Returns the start of a message about one option: which file sets it to what."""
        return f"{self.path} sets {option} to {json.dumps(self.get(option), ensure_ascii=False):.80}"

    def _require_unaltered_base(self) -> None:
        value = self.get("init_lora_weights")
        name = str(value).lower()
        if not value or value in (True, False) or name in _INITS_THAT_KEEP_THE_BASE:
            return
        if name.startswith(_CONVERTIBLE_INITS):
            fault = (
                "which takes a part out of the base, so the adapter fits only what remains. Convert it to plain LoRA "
                "with PEFT's save_pretrained(..., path_initial_model_for_weight_conversion=...)."
            )
        elif name == "loftq":
            fault = f"so the adapter fits only the base as LoftQ rounded it. {MERGE_ADVICE}"
        else:
            fault = "which postrain does not know, and which may have altered the base."
        raise PostrainError(
            f"{self.sets('init_lora_weights')}, {fault} "
            "If model.path holds the very weights that it was trained on, set init_lora_weights to true in that file."
        )

    def _refuse_unknown_switches(self) -> None:
        """Refuses unknown flags and nested settings, as PEFT's variants are such. Other tools' remarks pass."""
        version = tuple(map(int, re.findall(r"\d{1,9}", str(self.get("peft_version")))[:2]))
        for option in self.unknown:
            value = self.get(option)
            if version > KNOWN_PEFT or option.startswith("use_") or isinstance(value, bool | dict):
                raise PostrainError(
                    f"{self.sets(option)}, an option that postrain does not know. "
                    "If it does not change what the adapter computes, remove it from that file."
                )

    def _require_forms(self) -> None:
        forms = _REQUIRED_FORMS | {option: form for option, form in _OPTIONAL_FORMS.items() if self._is_set(option)}
        for option, (is_valid, form) in forms.items():
            if option not in self._values:
                raise PostrainError(f"{self.path} lacks {option}. Add the value that the adapter was trained with.")
            if not is_valid(self.get(option)):
                raise PostrainError(f"{self.sets(option)}, but it must be {form}.")

    def _value_for(self, module: str | None, option: str, patterns: str) -> Any:
        """Returns a module's own value of an option. As in PEFT, the first pattern that matches counts."""
        own = (value for pattern, value in self._patterns[patterns] if module and pattern.fullmatch(module))
        return next(own, self.get(option))

    def rank(self, module: str | None = None) -> int:
        """Returns the rank of a module, or of those that no pattern matches."""
        return int(self._value_for(module, "r", "rank_pattern"))

    def scale(self, module: str | None = None) -> float:
        """Returns what PEFT multiplies B @ A by, in a module or in those that no pattern matches."""
        rank = self.rank(module)
        alpha = self._value_for(module, "lora_alpha", "alpha_pattern")
        return alpha / (math.sqrt(rank) if self.get("use_rslora") else rank)

    def is_targeted(self, names: Sequence[str]) -> bool:
        """Says whether the options select a module that goes by any of these names."""
        selections = (self.get("target_modules"), self.get("target_parameters"))
        return any(_selects(selection, name) for selection in selections for name in names)

    def excluded_by(self, module: str, layer: int) -> str | None:
        """Returns the option that takes a targeted module out again, if one does."""
        if _selects(self.get("exclude_modules"), module):
            return "exclude_modules"
        layers = self.get("layers_to_transform")
        if self._is_set("layers_to_transform") and layer not in (layers if isinstance(layers, list) else [layers]):
            return "layers_to_transform"
        return None

    def model_type(self) -> str | None:
        """Returns transformers' name for the base's architecture, which PEFT records only without a task_type."""
        mapping = self.get("auto_mapping")
        library = mapping.get("parent_library") if isinstance(mapping, dict) else None
        found = re.match(r"transformers\.models\.(\w+)\.", str(library))
        return found[1] if found else None
