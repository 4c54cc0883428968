"""The names that a model's tensors have in its checkpoint and in transformers, where they differ from postrain's."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Spelling:
    """Translates from postrain's names, which are those of a plain text model, and back.

    >>> Spelling(prefixes={"model.": "model.language_model."}).theirs("model.norm.weight")
    'model.language_model.norm.weight'
    """

    prefixes: dict[str, str] = field(default_factory=dict)  # ours to theirs, at the start of a name
    parts: dict[str, str] = field(default_factory=dict)  # and anywhere in it
    other_prefixes: dict[str, str] = field(default_factory=dict)  # what some checkpoints have in place of `prefixes`

    def theirs(self, name: str) -> str:
        return _translated(name, self.prefixes, self.parts)

    def all_theirs(self, name: str) -> set[str]:
        """Returns every name that a checkpoint may have for this one."""
        return {self.theirs(name), _translated(name, self.other_prefixes | self.prefixes, self.parts)}

    def ours(self, name: str) -> str:
        return _translated(name, _inverse(self.other_prefixes) | _inverse(self.prefixes), _inverse(self.parts))


def _inverse(table: dict[str, str]) -> dict[str, str]:
    return {theirs: ours for ours, theirs in table.items()}


def _translated(name: str, prefixes: dict[str, str], parts: dict[str, str]) -> str:
    for old, new in parts.items():
        name = name.replace(old, new)
    return next((new + name.removeprefix(old) for old, new in prefixes.items() if name.startswith(old)), name)


@dataclass(frozen=True)
class Naming:
    """How a model's published form differs from the text model that postrain trains."""

    stored: Spelling = field(default_factory=Spelling)  # in the checkpoint's files, and in adapters for vLLM
    modules: Spelling = field(default_factory=Spelling)  # in transformers' model, and so in adapters for PEFT
    wrapper: str | None = None  # the `model_type` of a multimodal model around the text model
    vision: tuple[str, ...] = ()  # prefixes of that model's other tensors, which only exports read
    vllm_takes_adapters: bool = True  # in its class for that model; the sampler uses the text model's
    vllm_needs_code: bool = False  # the model's own Python files, for its tokenizer
    vllm_expects_stacked_adapters: bool = False  # for the experts, unless it is told otherwise

    def served(self, name: str) -> str:
        """Returns a weight's name for vLLM's class of the text model alone."""
        return _translated(name, {}, self.stored.parts)
