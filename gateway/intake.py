"""From a client's query to a request that workers can run. Every check comes before the work it guards."""

import secrets
from dataclasses import dataclass
from pathlib import Path

from latentserve.errors import InvalidRequest
from latentserve.gateway import limits
from latentserve.gateway.chat_template import ChatTemplate, find_template
from latentserve.gateway.detokenizer import Pieces
from latentserve.gateway.query import Query
from latentserve.gateway.settings import GatewaySettings
from latentserve.model_spec import ModelSpec
from latentserve.request import Request, Sampling
from latentserve.vocabulary import load_vocabulary

# Text with more characters than this for each token of the context is first counted in slices.
PLAUSIBLE_TOKEN_LENGTH = 6
SLICE_CHARACTERS = 1 << 15
TOKENS_ADDED_BY_A_CUT = 32


@dataclass(frozen=True)
class Order:
    """A checked query."""

    request: Request
    cache_salt: str
    stop: tuple[str, ...]


class Intake:
    def __init__(self, settings: GatewaySettings, folder: Path, spec: ModelSpec) -> None:
        self.spec = spec
        self.vocabulary = load_vocabulary(folder)
        self.pieces = Pieces(self.vocabulary)
        self._template = None
        if self.vocabulary and (
            source := find_template(folder, self.vocabulary.config, settings.chat_template)
        ):
            self._template = ChatTemplate(source, self.vocabulary.named_tokens)

    def order(self, query: Query, context: int) -> Order:
        """Takes a query that passed `limits.check`. It can be slow, so call it off the event loop."""
        if not self.vocabulary and (query.stop or not query.token_ids):
            raise InvalidRequest("This model has no tokenizer. Send token_ids, and no stop strings.")
        prompt = tuple(query.token_ids or self._tokenize(query, context))
        limits.check_prompt_length(len(prompt), context)
        sampling = self._sampling(query, _max_tokens(query, len(prompt), context))
        request = Request(query.request_id or secrets.token_hex(12), prompt, sampling)
        return Order(request, query.cache_salt, tuple(query.stop))

    def _tokenize(self, query: Query, context: int) -> list[int]:
        assert self.vocabulary
        text = query.prompt or self._render(query)
        if len(text) > context * PLAUSIBLE_TOKEN_LENGTH:
            count = 0
            for start in range(0, len(text), SLICE_CHARACTERS):
                count += len(self.vocabulary.encode(text[start : start + SLICE_CHARACTERS]))
                count -= TOKENS_ADDED_BY_A_CUT
                limits.check_prompt_length(count, context, "over ")
        # A chat template writes the begin token itself.
        tokens = self.vocabulary.encode(text, add_special=not query.messages)
        if not tokens:
            raise InvalidRequest("The prompt is empty once tokenised. Give some text.")
        limits.check_token_ids("The tokenised prompt", tokens, self.spec.vocab_size)
        return tokens

    def _render(self, query: Query) -> str:
        if not self._template:
            raise InvalidRequest("This model has no chat template. Send a prompt, or set --chat-template.")
        return self._template.render(query.messages, query.tools, query.chat_template_kwargs)

    def _sampling(self, query: Query, max_tokens: int) -> Sampling:
        ends = () if query.ignore_eos else self.spec.eos_token_ids
        return Sampling(
            max_tokens=max_tokens,
            temperature=query.temperature,
            top_p=query.top_p,
            top_k=query.top_k if 0 < query.top_k < self.spec.vocab_size else 0,
            min_p=query.min_p,
            seed=secrets.randbits(63) if query.seed is None else query.seed,
            stop_token_ids=tuple(sorted({*query.stop_token_ids, *ends})),
            min_tokens=query.min_tokens,
            presence_penalty=query.presence_penalty,
            frequency_penalty=query.frequency_penalty,
            repetition_penalty=query.repetition_penalty,
            logit_bias=tuple(sorted(query.logit_bias.items())),
            top_logprobs=query.top_logprobs,
            prompt_logprobs=query.prompt_logprobs,
        )


def _max_tokens(query: Query, prompt_tokens: int, context: int) -> int:
    room = context - prompt_tokens
    max_tokens = query.max_tokens or room
    if max_tokens > room:
        raise InvalidRequest(
            f"The prompt's {prompt_tokens} tokens and max_tokens {max_tokens} pass the maximum context "
            f"length of {context}. Ask for at most {room}, or shorten the prompt."
        )
    if query.min_tokens > max_tokens:
        raise InvalidRequest(f"min_tokens is {query.min_tokens}, but at most {max_tokens} can be generated.")
    return max_tokens
