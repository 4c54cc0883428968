"""Models that call tools, as far as a tokenizer goes, and a sampler that follows a script.

GLM's, Qwen's and DeepSeek's templates are the published ones, which TRL installs. The others are small, in their form.
"""

from dataclasses import replace
from importlib.resources import files

import numpy as np

from postrain.orchestrator.episode_pool import sample_episodes
from postrain.orchestrator.episodes import episode_function
from postrain.samples import Decoding
from tests.tasks.chat_forms import GRANITE, Form

_THINK = ("<think>", "</think>")
_CALL = ("<tool_call>", "</tool_call>", *_THINK)
_GLM_MARKS = ("<|endoftext|>", "[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")
_GLM = _GLM_MARKS, ("<|observation|>", "<|user|>", "<|endoftext|>"), _CALL
_QWEN = ("<|endoftext|>", "<|im_start|>", "<|im_end|>"), ("<|im_end|>", "<|endoftext|>"), _CALL
_DEEPSEEK_WORDS = (
    "tool_calls_begin tool_calls_end tool_call_begin tool_call_end tool_sep User Assistant end_of_sentence"
)
*_DEEPSEEK_MARKS, _DEEPSEEK_END = (f"<\uff5c{word.replace('_', '\u2581')}\uff5c>" for word in _DEEPSEEK_WORDS.split())
_DEEPSEEK = (_DEEPSEEK_END,), (_DEEPSEEK_END,), (*_DEEPSEEK_MARKS, *_THINK)
_KIMI_WORDS = "tool_calls_section_begin tool_calls_section_end tool_call_begin tool_call_argument_begin tool_call_end"

_KIMI = r"""
{%- if tools %}{{ '<|im_system|>tools<|im_middle|>' ~ (tools | tojson) ~ '<|im_end|>' }}{% endif %}
{%- for m in messages %}
  {{- '<|im_' ~ ('system' if m.role == 'tool' else m.role) ~ '|>' ~ (m.name or m.role) ~ '<|im_middle|>' }}
  {{- '<think>' ~ m.reasoning_content ~ '</think>' if m.role == 'assistant' else '' }}
  {{- ('Result of ' ~ m.tool_call_id ~ '\n' if m.role == 'tool' else '') ~ m.content }}
  {%- for call in m.tool_calls %}
    {{- ('<|tool_calls_section_begin|>' if loop.first else '') ~ '<|tool_call_begin|>' ~ call.id }}
    {{- '<|tool_call_argument_begin|>' ~ (call.function.arguments | tojson) ~ '<|tool_call_end|>' }}
    {{- '<|tool_calls_section_end|>' if loop.last else '' }}
  {%- endfor %}
  {{- '<|im_end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_assistant|>assistant<|im_middle|><think>' }}{% endif %}"""
# It refuses a tool's reply to a turn without a call.
_MINIMAX = r"""
{%- if tools %}{{ ']~b]system\n' ~ (tools | tojson) ~ '[e~[\n' }}{% endif %}
{%- for m in messages %}
  {%- if m.role == 'tool' and loop.previtem.role != 'tool' and not loop.previtem.tool_calls %}
    {{- raise_exception('No call') }}
  {%- endif %}
  {{- ']~b]' ~ m.role ~ '\n' }}
  {{- ('<think>\n' ~ m.reasoning_content ~ '\n</think>\n\n' if m.reasoning_content else '') ~ m.content }}
  {%- for call in m.tool_calls %}
    {{- ('<minimax:tool_call>\n' if loop.first else '') ~ '<invoke name="' ~ call.function.name ~ '">\n' }}
    {%- for key, value in call.function.arguments.items() %}
      {{- '<parameter name="' ~ key ~ '">' ~ value ~ '</parameter>\n' }}
    {%- endfor %}
    {{- '</invoke>\n' ~ ('</minimax:tool_call>' if loop.last else '') }}
  {%- endfor %}
  {{- '[e~[\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ ']~b]assistant\n<think>\n' }}{% endif %}"""


def _published(name):
    return (files("trl") / f"chat_templates/{name}.jinja").read_text()


FORMS = {
    "glm4.5": Form(_published("glm4moe"), *_GLM, "glm4_moe"),
    "glm5.2": Form(_published("glm5_2"), *_GLM, "glm_moe_dsa"),
    "glm5.3": Form(_published("glm5_3"), *_GLM, "glm_moe_dsa"),
    "qwen3": Form(_published("qwen3"), *_QWEN, "qwen3_moe"),
    "qwen3-coder": Form(_published("qwen3_coder"), *_QWEN, "qwen3_moe"),
    "qwen3.6": Form(_published("qwen3_6"), *_QWEN, "qwen3_5_moe"),
    "deepseek-v3": Form(_published("deepseekv3_v4"), *_DEEPSEEK, "deepseek_v3"),
    "deepseek-v3.1": Form(_published("deepseekv3_v5"), *_DEEPSEEK, "deepseek_v3"),
    "deepseek-v3.2-exp": Form(_published("deepseekv3_v6"), *_DEEPSEEK, "deepseek_v32"),
    "kimi": Form(
        _KIMI,
        ("<|im_system|>", "<|im_user|>", "<|im_assistant|>", "<|im_middle|>", "<|im_end|>"),
        ("<|im_end|>",),
        (*(f"<|{word}|>" for word in _KIMI_WORDS.split()), *_THINK),
        "kimi_k25",
    ),
    "minimax": Form(
        _MINIMAX, ("]~b]", "[e~["), ("[e~[",), ("<minimax:tool_call>", "</minimax:tool_call>", *_THINK), "minimax_m2"
    ),
    "granite": replace(GRANITE, model_type="granitemoe"),
}


class Script:
    """Stands in for a replica. `answer(text of the context)` is a completion, or the text of one.

    A list gives the answers in turn. Each token's route is its id.
    """

    def __init__(self, model, answer):
        self._model = model
        self._answer = answer if callable(answer) else lambda _, turns=iter(answer): next(turns)  # noqa: B008
        self.contexts = []
        self.requests = []

    def clear(self, _check_stop):
        pass

    def generate(self, new, _steps, _check_stop):
        return {number: self._complete(*pair) for number, pair in new.items()}

    def _complete(self, request, decoding):
        self.contexts.append(request.prompt_ids)
        self.requests.append((request, decoding))
        turn = self._answer(self._model.oracle.decode(request.prompt_ids))
        turn = self._model.turn(turn) if isinstance(turn, str) else turn
        if len(turn.ids) > (most := decoding.max_tokens):
            turn = replace(turn, ids=turn.ids[:most], logprobs=turn.logprobs[:most], finish_reason="length")
        return replace(turn, routes=np.array(request.prompt_ids + turn.ids[:-1]))


def play(task, script, count=1):
    """Returns so many episodes on the first prompt."""
    (prompt,) = task.prompts.draw(0, 1).prompts
    rollout = task.config.rollout
    episode = episode_function(task, Decoding(0.7, 0.9, rollout.max_tokens, task.tokenizer.stop_ids), count)
    groups = {}
    concurrency = task.config.env.concurrency
    sample_episodes([script], episode, [(prompt, range(count))], groups.__setitem__, lambda: None, 1, concurrency)
    return groups[0]


def trained_tokens(sequence):
    """Also checks that the sequence's logprobs and routes are those that `Script` gave for these tokens."""
    prompt_ids, completion = sequence
    assert completion.logprobs == [-float(token) for token in completion.labels]
    assert list(completion.routes) == prompt_ids + completion.ids[:-1]
    return completion.labels
