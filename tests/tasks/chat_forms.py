"""Small chat templates in the forms of five model families, each with a BPE tokenizer whose tokens merge."""

import json
from dataclasses import dataclass
from functools import cache

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

from postrain.samples import Completion
from postrain.tasks.task import Task
from tests.support.models import make_config


@dataclass(frozen=True)
class Form:
    template: str
    special: tuple
    stops: tuple
    plain: tuple = ()  # added tokens that are not special
    model_type: str | None = None


# No token ends a turn: the model stops on the next role's. Reasoning is opened for it, and cleared from earlier turns.
GLM = Form(
    """{{ '[gMASK]' }}
{%- if reasoning_effort == 'high' %}{{ '<|system|>Think hard.' }}{% endif %}
{%- if tools %}{{ '<|system|>' ~ (tools | tojson) }}{% endif %}
{%- for m in messages %}
  {%- if m.role in ('system', 'user') %}{{ '<|' ~ m.role ~ '|>' ~ m.content }}
  {%- elif m.role == 'assistant' %}
    {%- set shown = clear_thinking is false or not messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}
    {{- '<|assistant|><think>' ~ (m.reasoning_content if shown else '') ~ '</think>' ~ m.content }}
    {%- for call in m.tool_calls %}
      {{- '<call>' ~ call.function.name }}
      {%- for key, value in call.function.arguments.items() %}{{ ' ' ~ key ~ '=' ~ value }}{% endfor %}
    {%- endfor %}
  {%- elif m.role == 'tool' %}
    {{- ('' if loop.previtem.role == 'tool' else '<|observation|>') ~ '<result>' ~ m.content ~ '</result>' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|assistant|><think>' ~ ('</think>' if enable_thinking is false else '') }}
{%- endif %}""",
    ("<|endoftext|>", "[gMASK]", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>", "<think>", "</think>"),
    ("<|endoftext|>", "<|user|>", "<|observation|>"),
)
# A tool's reply lies between line breaks inside a user's message.
QWEN = Form(
    r"""
{%- if tools %}{{ '<|im_start|>system\n' ~ (tools | tojson) ~ '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
  {%- if m.role == 'tool' %}
    {{- ('' if loop.previtem.role == 'tool' else '<|im_start|>user') ~ '\n<result>\n' ~ m.content ~ '\n</result>' }}
    {{- '' if not loop.last and loop.nextitem.role == 'tool' else '<|im_end|>\n' }}
  {%- elif m.role in ('system', 'user', 'assistant') %}
    {{- '<|im_start|>' ~ m.role ~ '\n' ~ m.content }}
    {%- for call in m.tool_calls %}{{ '<call>' ~ (call.function | tojson) }}{% endfor %}
    {{- '<|im_end|>\n' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n' ~ ('<think>\n\n</think>\n\n' if enable_thinking is false else '') }}
{%- endif %}""",
    ("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
    ("<|im_end|>", "<|endoftext|>"),
)
# System messages move to the front, only the first output of a tool opens a list, and no header follows one.
DEEPSEEK = Form(
    r"""{{ '<|begin|>' ~ (messages | selectattr('role', 'eq', 'system') | map(attribute='content') | join('\n\n')) }}
{%- set seen = namespace(output=false) %}
{%- for m in messages %}
  {%- if m.role == 'user' %}{{ '<|User|>' ~ m.content }}
  {%- elif m.role == 'assistant' %}
    {{- ('<|done|>' if loop.previtem.role == 'tool' else '<|Assistant|>' ~ ('<think>\n' if thinking else '')) }}
    {{- m.content }}
    {%- for call in m.tool_calls %}{{ '<|call|>' + call.function.name + call.function.arguments }}{% endfor %}
    {{- '<|end|>' }}
  {%- elif m.role == 'tool' %}
    {{- ('' if seen.output else '<|outputs|>') ~ '<|output|>' ~ m.content }}{% set seen.output = true %}
  {%- endif %}
{%- endfor %}
{%- if messages[-1].role == 'tool' %}{{ '<|done|>' }}
{%- elif add_generation_prompt %}{{ '<|Assistant|>' ~ ('<think>\n' if thinking else '') }}{% endif %}""",
    ("<|begin|>", "<|end|>", "<|User|>", "<|Assistant|>", "<|call|>", "<|outputs|>", "<|output|>", "<|done|>"),
    ("<|end|>",),
)
# A name takes the role's place, a tool's reply quotes its call's id, and an unknown role gets no header.
KIMI = Form(
    r"""
{%- if tools %}{{ '<|im_system|>tools<|im_middle|>' ~ (tools | tojson) ~ '<|im_end|>' }}{% endif %}
{%- set openers = {'system': 'system', 'tool': 'system', 'user': 'user', 'assistant': 'assistant'} %}
{%- for m in messages %}
  {%- if m.role in openers %}{{ '<|im_' ~ openers[m.role] ~ '|>' ~ (m.name or m.role) ~ '<|im_middle|>' }}{% endif %}
  {{- ('Result of ' ~ m.tool_call_id ~ '\n' if m.role == 'tool' else '') ~ m.content ~ '<|im_end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_assistant|>assistant<|im_middle|>' }}{% endif %}""",
    ("[EOS]", "<|im_system|>", "<|im_user|>", "<|im_assistant|>", "<|im_middle|>", "<|im_end|>"),
    ("<|im_end|>", "[EOS]"),
)
# Any role is printed, and so are documents. The model marks a call with a special token.
GRANITE = Form(
    r"""
{%- macro turn(role, text) %}{{ '<|start_of_role|>' ~ role ~ '<|end_of_role|>' ~ text ~ '<|end_of_text|>\n' }}
{%- endmacro %}
{%- if tools %}{{ turn('tools', tools | tojson) }}{% endif %}
{%- if documents %}{{ turn('documents', documents | map(attribute='text') | join('\n')) }}{% endif %}
{%- for m in messages %}{{ turn(m.role, m.content) }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|start_of_role|>assistant<|end_of_role|>' }}{% endif %}""",
    ("<|end_of_text|>", "<|start_of_role|>", "<|end_of_role|>", "<|tool_call|>"),
    ("<|end_of_text|>",),
)
FORMS = {"glm": GLM, "qwen": QWEN, "deepseek": DEEPSEEK, "kimi": KIMI, "granite": GRANITE}

_WORDS = r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+\n*|\s*\n+|\s+"  # punctuation takes the line breaks after it
_CORPUS = ['<result>\n{"temp": 20}\n</result>', '<result>{"temp": 20}</result>', "user\n\n\nassistant\n", "-" * 512]


@cache
def _bpe():
    tokenizer = Tokenizer(models.BPE())
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_WORDS), "isolated"), bytes_only])
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(_CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    return tokenizer.to_str()


class Chat:
    """A model folder with one form's tokenizer, and transformers' own reading of it as the oracle."""

    def __init__(self, folder, form):
        self.folder = folder
        tokenizer = Tokenizer.from_str(_bpe())
        tokenizer.add_special_tokens(list(form.special))
        tokenizer.add_tokens(list(form.plain))
        if form.model_type:
            (folder / "config.json").write_text(json.dumps({"model_type": form.model_type}))
        tokenizer.save(str(folder / "tokenizer.json"))
        settings = {"tokenizer_class": "TokenizersBackend", "eos_token": form.stops[0], "chat_template": form.template}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        self.stops = [tokenizer.token_to_id(name) for name in form.stops]
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": self.stops}))
        self.oracle = AutoTokenizer.from_pretrained(folder)

    def ids(self, messages, **arguments):
        return self.oracle.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **arguments)

    def turn(self, text, stop=None):
        """What a sampler would return for the text. Each logprob tells its token."""
        ids = [*self.oracle.encode(text, add_special_tokens=False), self.stops[0] if stop is None else stop]
        return Completion(ids, [-float(token) for token in ids], "stop", 0)

    def task(self, rows, environment=None, **overrides):
        """`rows` is a list, or the path of a file."""
        if isinstance(rows, list):
            (path := self.folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            rows = path
        if environment:
            (self.folder / "world.py").write_text(environment)
            overrides["env__cls"] = f"{self.folder}/world.py:World"
        settings = {"reward__fn": None, "rollout__max_prompt_tokens": 1000, "rollout__max_tokens": 1000}
        task = Task(make_config(**settings | overrides, data__train=str(rows)), self.folder)
        task.check(0, 100)
        return task

    def prompts(self, rows, count=None, **overrides):
        """In the order of the rows."""
        drawn = self.task(rows, **overrides).prompts.draw(0, count or len(rows)).prompts
        return sorted(drawn, key=lambda prompt: prompt.where)


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}
