"""`teacher.url`: a vLLM server gives its model's logprobs for the tokens that the policy has sampled."""

import asyncio
import math
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from postrain import signals
from postrain.config import TeacherConfig
from postrain.errors import PostrainError, suggest
from postrain.monitor.console import say
from postrain.samples import Sample
from postrain.support.redaction import HIDDEN
from postrain.tasks.chat.messages import decode_if_json
from postrain.tasks.chat.tokenizer import Tokenizer
from postrain.tasks.user_calls import in_a_thread

if TYPE_CHECKING:
    import aiohttp

_REQUESTS_AT_ONCE = 16
_TRIAL_PATIENCE_S = 5.0
_LEAST_TIMEOUT_S = 60.0
_LONGEST_PAUSE_S = 10.0
_POLL_S = 0.1
_PASSING_STATUSES = (408, 409, 429)  # beside those from 500 on
_VOCABULARY_STRETCH = 2048  # ids that the server is asked to spell at a time


class _Client:
    """Makes requests, and repeats them while the server is busy or away, for up to `patience_s` each."""

    def __init__(self, config: TeacherConfig, session: "aiohttp.ClientSession", patience_s: float) -> None:
        self._root = (config.url or "").rstrip("/").removesuffix("/completions").removesuffix("/v1")
        self._key = os.environ.get(config.key_variable, "").strip()
        self._session = session
        self._patience_s = patience_s
        self._slots = asyncio.Semaphore(_REQUESTS_AT_ONCE)
        self._has_reported_outage = False

    async def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        async with self._slots:
            began = time.monotonic()
            pause_s = 0.25
            while isinstance(answer := await self._try(path, body), str):
                waited_s = time.monotonic() - began
                if waited_s >= self._patience_s:
                    raise PostrainError(f"The teacher at teacher.url has not answered for {waited_s:.0f} s. {answer}")
                if waited_s > 2 * _TRIAL_PATIENCE_S and not self._has_reported_outage:
                    self._has_reported_outage = True
                    say(f"Waiting for the teacher, for up to teacher.patience_s={self._patience_s:g}. {answer}")
                await asyncio.sleep(pause_s := min(2 * pause_s, _LONGEST_PAUSE_S))
            return answer

    async def _try(self, path: str, body: dict[str, Any] | None) -> dict[str, Any] | str:
        """Returns the server's answer, or as text a failure that may pass."""
        import aiohttp

        headers = {"Authorization": f"Bearer {self._key}"} if self._key else None
        try:
            async with self._session.request(
                "POST" if body else "GET", self._root + path, json=body, headers=headers, allow_redirects=False
            ) as response:
                text = await response.text(errors="replace")
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            return f"It cannot be reached: {self._safe(str(error) or type(error).__name__)}"
        failure = f"It answered {path} with {response.status}: {self._safe(text[:1000])}"
        if response.status in _PASSING_STATUSES or response.status >= 500:
            return failure
        if response.status == 200 and isinstance(answer := decode_if_json(text), dict):
            return answer
        raise PostrainError(f"The teacher refused a request. {failure}\nCheck teacher.url and teacher.key_variable.")

    def _safe(self, text: str) -> str:
        """Shortens a text, and hides the key, which a server may repeat."""
        return f"{(text.replace(self._key, HIDDEN) if self._key else text)!r:.200}"


class TeacherServer:
    """Making one checks that the server is there, has the policy's vocabulary, and takes the run's lengths."""

    def __init__(self, config: TeacherConfig, tokenizer: Tokenizer, max_length: int) -> None:
        self._config = config
        self._model = config.model
        self._run(lambda client: self._check(client, tokenizer, max_length), min(config.patience_s, _TRIAL_PATIENCE_S))

    def logprobs(self, samples: Sequence[Sample]) -> list[list[float]]:
        """Returns the teacher's logprob for each sampled token of each sample."""

        async def of_all(client: _Client) -> list[list[float]]:
            return await asyncio.gather(*(self._of_sample(client, sample) for sample in samples))

        return self._run(of_all, self._config.patience_s)

    def _run[T](self, work: Callable[[_Client], Awaitable[T]], patience_s: float) -> T:
        """Does some work with the server, and raises `StopRequested` if the run is told to stop meanwhile."""
        import aiohttp

        async def connected() -> T:
            timeout = aiohttp.ClientTimeout(max(patience_s, _LEAST_TIMEOUT_S))
            is_local = urlsplit(self._config.url or "").hostname in ("127.0.0.1", "localhost", "::1")
            async with aiohttp.ClientSession(timeout=timeout, trust_env=not is_local) as session:  # for a proxy
                task = asyncio.ensure_future(work(_Client(self._config, session, patience_s)))
                while not (await asyncio.wait([task], timeout=_POLL_S))[0]:
                    signals.raise_if_pending()
                return task.result()

        return in_a_thread(lambda: asyncio.run(connected())).result()

    async def _check(self, client: _Client, tokenizer: Tokenizer, max_length: int) -> None:
        cards = {card.get("id"): card for card in (await client.ask("/v1/models")).get("data") or ()}
        if self._model is None and len(cards) == 1:
            (self._model,) = cards
        if self._model not in cards:
            hint = suggest(self._model or "", map(str, cards))
            raise PostrainError(f"teacher.model must name one of the server's models. {hint}")
        card = cards.get(cards[self._model].get("parent"), cards[self._model])  # an adapter has its base's length
        if (longest := card.get("max_model_len") or math.inf) <= max_length:
            raise PostrainError(
                f"The teacher takes {longest} tokens, and a sample can have {max_length}. "
                f"Serve it with --max-model-len {max_length + 1}, or lower rollout.max_tokens."
            )
        for ids, text in tokenizer.vocabulary_texts(min(_VOCABULARY_STRETCH, max_length)):
            await self._require_spelling(client, ids, text)
        await self._prompt_logprobs(client, ids[:1] * 2)

    async def _require_spelling(self, client: _Client, ids: list[int], ours: str) -> None:
        theirs = (await client.ask("/detokenize", {"model": self._model, "tokens": ids})).get("prompt")
        if str(theirs).replace(" ", "") != ours.replace(" ", ""):  # some tokenizers tidy the spaces
            raise PostrainError(
                f"The teacher {self._model} has another vocabulary than model.path: it spells the ids from {ids[0]} "
                f"to {ids[-1]} differently. Distillation compares token by token, so choose one with this tokenizer."
            )

    async def _of_sample(self, client: _Client, sample: Sample) -> list[float]:
        completion = sample.completion
        start = len(sample.prompt_ids)
        ids = sample.prompt_ids + completion.ids
        logprobs = await self._prompt_logprobs(client, ids)
        for position, sampled in completion.replaced.items():  # the context has another stop token than was sampled
            logprobs[start + position] = (await self._prompt_logprobs(client, [*ids[: start + position], sampled]))[-1]
        return [logprobs[start + position] for position in completion.sampled]

    async def _prompt_logprobs(self, client: _Client, ids: list[int]) -> list[float]:
        """Returns a logprob for each id, which is 0 for the first."""
        body = {"model": self._model, "prompt": ids, "max_tokens": 1, "prompt_logprobs": 0}
        answer = await client.ask("/v1/completions", body)
        try:
            tables = answer["choices"][0]["prompt_logprobs"]
            logprobs = [float(table[str(token)]["logprob"]) for token, table in zip(ids[1:], tables[1:], strict=True)]
        except (LookupError, TypeError, ValueError):
            raise PostrainError(
                "The teacher gave no prompt_logprobs for the tokens. It must be a vLLM server."
            ) from None
        if not all(map(math.isfinite, logprobs)):
            raise PostrainError("The teacher gave a logprob that is not finite.")
        return [0.0, *logprobs]
