"""Reads the reasoning and the tool calls in a model's turn, with the parsers that vLLM would serve it with."""

import logging
import os
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from postrain.config import EnvConfig
from postrain.errors import PostrainError, first_line, suggest
from postrain.samples import Completion
from postrain.tasks.chat.messages import Messages, call_arguments
from postrain.tasks.chat.switches import QUESTION, TOOL
from postrain.tasks.chat.template import common_length
from postrain.tasks.chat.template_columns import tools_are_described
from postrain.tasks.chat.tokenizer import Tokenizer
from postrain.tasks.chat.tokenizer_files import load_tokenizer, model_type

# By model_type: vLLM's tool parsers for the family's releases, and its reasoning parser.
FAMILY_PARSERS: dict[str, tuple[tuple[str, ...], str | None]] = {
    "deepseek_v3": (("deepseek_v31", "deepseek_v3"), "deepseek_v3"),
    "deepseek_v32": (("deepseek_v32", "deepseek_v31"), "deepseek_v3"),
    "glm4_moe": (("glm47",), "glm47"),
    "glm_moe_dsa": (("glm47",), "glm47"),
    "granitemoe": (("granite",), None),
    "kimi_k25": (("kimi_k2",), "kimi_k2"),
    "minimax_m2": (("minimax_m2",), "minimax_m2"),
    "qwen3_5_moe": (("qwen3_xml",), "qwen3"),
    "qwen3_5_moe_text": (("qwen3_xml",), "qwen3"),
    "qwen3_moe": (("hermes", "qwen3_xml"), "qwen3"),
}
# vLLM's parsers leave out a call that they cannot read, and do not say so. These marks show that there was one.
_OPENS_A_CALL = re.compile(r"<\|?tool_call\|?>|<\Wtool.call.begin\W>|<(\WDSML\W)?invoke\b")
_OPENS_A_LIST = re.compile(r"<minimax:tool_call>|<\Wtool.calls(_section)?.begin\W>|<\WDSML\Wfunction_calls>")
_TRIAL_CALL = {"id": "functions.clock:0", "type": "function", "function": {"name": "clock", "arguments": {"zone": "Z"}}}

Schemas = list[dict[str, Any]]  # of tools, in OpenAI's form


@dataclass(frozen=True)
class ParsedTurn:
    """A model's turn as an assistant's message, whose calls have their arguments as objects if those are valid JSON."""

    message: dict[str, Any]
    has_unreadable_call: bool = False

    @property
    def calls(self) -> list[dict[str, Any]]:
        return self.message.get("tool_calls", [])


@cache
def _vllm() -> SimpleNamespace:
    """Imports the parsers, which takes some seconds. The variables that vLLM sets must not reach the trainer."""
    before = dict(os.environ)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "CRITICAL")  # a parser logs a traceback for each malformed call
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    try:
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
        from vllm.parser import ParserManager
        from vllm.reasoning import ReasoningParserManager
        from vllm.tokenizers.hf import get_cached_tokenizer
        from vllm.tool_parsers import ToolParserManager
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
    return SimpleNamespace(
        request=ChatCompletionRequest,
        compose=ParserManager.get_parser,
        cached=get_cached_tokenizer,
        names={"tool_parser": ToolParserManager, "reasoning_parser": ReasoningParserManager},
    )


class TurnParser:
    """Parses the turns of one model. One thread at a time may use it.

    Of the family's tool parsers it takes the first that reads a call as the model's chat template writes it.
    """

    def __init__(self, folder: Path, tokenizer: Tokenizer, config: EnvConfig) -> None:
        self._tokenizer = tokenizer
        self._for_vllm = _vllm().cached(load_tokenizer(folder))
        tool_parsers, reasoning_parser = FAMILY_PARSERS.get(model_type(folder), ((), None))
        self._reasoning_parser = config.reasoning_parser or reasoning_parser
        for key, registry in _vllm().names.items():
            if name := getattr(config, key):
                self._require_usable(key, name, registry.list_registered())
        self._tool_parser = config.tool_parser or next(filter(self._reads_the_template, tool_parsers), None)

    def _require_usable(self, key: str, name: str, known: list[str]) -> None:
        if name not in known:
            raise PostrainError(f"env.{key}={name} is not one of vLLM's. {suggest(name, known)}")
        try:
            _vllm().compose(**{f"{key}_name": name}, enable_auto_tools=True, tokenizer=self._for_vllm)
        except TypeError as error:
            cause = first_line(error.__cause__ or error)
            raise PostrainError(f"env.{key}={name} does not suit the model's tokenizer: {cause}") from None

    def _reads_the_template(self, tool_parser: str) -> bool:
        template = self._tokenizer.template
        if not template.shows_calls:  # as Granite's, which leaves nothing to compare with
            return True
        turn = {"role": "assistant", "content": "", "tool_calls": [_TRIAL_CALL]}
        without = template.try_render([QUESTION], {"tools": [TOOL]}, generation_prompt=False) or ""
        written = template.try_render([QUESTION, turn], {"tools": [TOOL]}, generation_prompt=False) or ""
        text = written[common_length(without, written) :].rpartition("</think>")[2]
        _, _, calls = self._parse(text, None, tool_parser, [TOOL])
        return [(call.name, call_arguments(call.arguments)) for call in calls] == [("clock", {"zone": "Z"})]

    def require_tools(self, tools: Schemas, messages: str | Messages, origin: str) -> None:
        """Raises unless the model is told of the tools, and its calls can be read. `origin` says who has them."""
        if "tools" not in self._tokenizer.template.variables and not tools_are_described(tools, messages):
            raise PostrainError(
                f"{origin} has tools, for which the model's chat template has no place. Describe each by its name "
                "in a system message, or put a chat_template.jinja that shows tools into the model's folder."
            )
        if self._tool_parser is None:
            raise PostrainError(
                f"{origin} has tools, but vLLM's parsers for this family cannot read a call as the model's chat "
                "template writes it. Set env.tool_parser to the --tool-call-parser that you serve the model with."
            )

    def read(self, turn: Completion, context: list[int], tools: Schemas, number: int) -> ParsedTurn:
        """Parses a turn that followed `context`. A truncated one has no calls. `number` makes the calls' ids unique."""
        text = self._tokenizer.decode(turn)
        if turn.finish_reason != "stop" and self._reasons(text, context) and "</think>" not in text:
            reasoning = text.lstrip().removeprefix("<think>")  # of which vLLM may take a part for content
            return ParsedTurn({"role": "assistant", "content": "", "reasoning_content": reasoning})
        parsed = self.read_text(text, context)
        if not tools or turn.finish_reason != "stop":
            return parsed
        marked = self._tokenizer.decode(turn, marks=True)
        _, content, found = self._parse(marked, self._reasons(marked, context), self._tool_parser, tools)
        calls = [
            {
                "id": call.id if call.id and call.id in marked else f"call_{number}_{index}",  # Kimi writes its own
                "type": "function",
                "function": {"name": call.name, "arguments": call_arguments(call.arguments)},
            }
            for index, call in enumerate(found)
        ]
        answer = marked.rpartition("</think>")[2]
        attempts = max(len(_OPENS_A_CALL.findall(answer)), bool(_OPENS_A_LIST.search(answer)))
        message = parsed.message | ({"content": content, "tool_calls": calls} if calls else {})
        return ParsedTurn(message, has_unreadable_call=attempts > len(calls))

    def read_text(self, text: str, context: list[int]) -> ParsedTurn:
        """Splits a turn's text into reasoning and content, and looks for no calls."""
        reasoning, content, _ = self._parse(text, self._reasons(text, context), None, [])
        fields = {"reasoning_content": reasoning} if reasoning else {}
        return ParsedTurn({"role": "assistant", "content": content, **fields})

    def _reasons(self, text: str, context: list[int]) -> str | None:
        """Returns the reasoning parser if the turn has reasoning. The tokens tell that better than any switch does."""
        reasons = self._tokenizer.opens_reasoning(context) or text.lstrip().startswith("<think>") or "</think>" in text
        return self._reasoning_parser if reasons else None

    def _parse(
        self, text: str, reasoning_parser: str | None, tool_parser: str | None, tools: Schemas
    ) -> tuple[str, str, list[Any]]:
        """Returns the reasoning, the content and vLLM's calls. A text that makes a parser raise is all content."""
        if not (kind := _vllm().compose(tool_parser, reasoning_parser, enable_auto_tools=True)):
            return "", text, []
        switches = dict.fromkeys(("thinking", "enable_thinking"), reasoning_parser is not None)
        try:
            request = _vllm().request(messages=[], **{"tools": tools, "tool_choice": "auto"} if tools else {})
            parser = kind(self._for_vllm, request.tools, chat_template_kwargs=switches)
            reasoning, content, calls = parser.parse(text, request, enable_auto_tools=True)
        except Exception:
            return "", text, []
        return reasoning or "", content or "", calls or []
