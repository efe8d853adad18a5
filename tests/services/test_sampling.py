"""Sampling parameters through the services, against transformers' logits."""

import pytest
import torch

from latentserve.proto.inference_pb2 import FINISH_REASON_STOP
from tests.fleet import Fleet
from tests.services.checks import EXACT, PROMPTS, generate_all
from tests.tiny_models import Oracle, make_tiny

PROMPT = PROMPTS[2]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_tiny("v3", tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def ask(folder):
    with Fleet(folder, **EXACT) as fleet:
        yield lambda prompts=(PROMPT,), **fields: generate_all(fleet, prompts, **{"max_tokens": 30} | fields)[
            0
        ]


@pytest.fixture(scope="module")
def logits_of(folder):
    oracle = Oracle(folder)
    return lambda answer: oracle.logits([*PROMPT, *answer.token_ids])[len(PROMPT) - 1 : -1].clone()


def test_a_seed_fixes_the_answer_whatever_else_is_in_the_batch(ask):
    alone = ask(temperature=1, seed=0).token_ids
    assert ask([PROMPT, *PROMPTS], temperature=1, seed=0).token_ids == alone
    assert ask(temperature=1, seed=-1).token_ids != alone
    assert ask(temperature=1).token_ids != ask(temperature=1).token_ids


@pytest.mark.parametrize("limit", [{"top_k": 3}, {"top_p": 0.1}, {"min_p": 0.6}])
def test_filters_keep_sampling_among_the_likeliest_tokens(ask, logits_of, limit):
    answer = ask(temperature=1, seed=1, **limit)
    probabilities = logits_of(answer).softmax(-1)
    chosen = probabilities[range(30), list(answer.token_ids)][:, None]
    likelier = probabilities > chosen
    assert likelier.any()
    assert likelier.sum(1).max() < limit.get("top_k", 256)
    assert (probabilities * likelier).sum(1).max() < limit.get("top_p", 1)
    assert (chosen[:, 0] / probabilities.amax(1)).min() >= limit.get("min_p", 0)


@pytest.mark.parametrize(
    ("repetition", "frequency", "presence"), [(1.5, 0, 0), (1, 0.3, 0), (0.8, -0.1, 0.7)]
)
def test_penalties_and_biases_change_the_choice_but_not_the_log_probability(
    ask, logits_of, repetition, frequency, presence
):
    answer = ask(
        repetition_penalty=repetition,
        frequency_penalty=frequency,
        presence_penalty=presence,
        logit_bias={7: 2.5},
    )
    output = list(answer.token_ids)
    for index, logits in enumerate(logits_of(answer)):
        assert answer.logprobs[index] == pytest.approx(float(logits.log_softmax(0)[output[index]]), abs=1e-3)
        logits[7] += 2.5
        for token in {*PROMPT, *output[:index]}:
            logits[token] *= 1 / repetition if logits[token] > 0 else repetition
            logits[token] -= frequency * output[:index].count(token) + presence * (token in output[:index])
        assert output[index] == logits.argmax()
    assert output != list(ask(logit_bias={7: 2.5}).token_ids)


@pytest.mark.parametrize("min_tokens", [0, 1, 5])
def test_a_stop_token_ends_the_answer_as_soon_as_min_tokens_allows(ask, min_tokens):
    answer = ask(stop_token_ids=[9], logit_bias={9: 100}, min_tokens=min_tokens)
    assert (list(answer.token_ids).index(9), len(answer.token_ids)) == (min_tokens, min_tokens + 1)
    assert answer.finish_reason == FINISH_REASON_STOP


def test_alternatives_and_prompt_log_probabilities_match(ask, logits_of, folder):
    answer = ask(top_logprobs=3, prompt_logprobs=True)
    wanted = logits_of(answer).log_softmax(-1).topk(3)
    assert [list(top.token_ids) for top in answer.top_logprobs] == wanted.indices.tolist()
    assert torch.tensor([list(top.logprobs) for top in answer.top_logprobs]).allclose(
        wanted.values, atol=1e-3
    )
    scores = Oracle(folder).logprobs(PROMPT[:1], PROMPT[1:])
    assert list(answer.prompt_logprobs) == pytest.approx(scores, abs=1e-3)
