import threading
import time

import pytest
import torch

import otel_torch
from tests.support.training import Learner
from tests.workloads.support import MARKS

pytestmark = MARKS
ONE_CALL = "generate(prefill, decode)"
PROMPTS = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]])


@pytest.fixture
def model():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=64, pad_token_id=0, **sizes)).eval()


def counts(span):
    return tuple(span[f"gen_ai.usage.{side}_tokens"] for side in ("input", "output"))


def test_one_span_with_counts_that_leave_out_padding(instrumented, model):
    def end_the_first_early(tokens, scores):
        scores[:, 2] = -torch.inf
        scores[0, 2] = torch.inf if tokens.shape[1] == 6 else -torch.inf
        return scores

    options = {"attention_mask": PROMPTS != 0, "max_new_tokens": 7, "logits_processor": [end_the_first_early]}
    output = model.generate(PROMPTS, eos_token_id=2, **options)
    spans = instrumented()
    assert spans.trees() == [ONE_CALL]
    call = spans.one("generate")
    assert counts(call) == (6, 3 + 7)
    assert call["gen_ai.response.time_to_first_chunk"] == pytest.approx(spans.one("prefill").ms / 1e3)
    assert (call["gen_ai.request.model"], call["torch.generation.sequences"]) == ("LlamaForCausalLM", 2)
    assert not [value for span in spans for value in span.attributes.values() if isinstance(value, list)]
    otel_torch.uninstrument()
    assert torch.equal(model.generate(PROMPTS, eos_token_id=2, **options), output)


@pytest.mark.parametrize("way", ["beams", "assistant", "dict", "thread"])
def test_other_ways_to_decode(instrumented, model, way):
    options = {
        "beams": {"num_beams": 2},
        "assistant": {"assistant_model": model},
        "dict": {"return_dict_in_generate": True},
        "thread": {},
    }[way] | {"input_ids": PROMPTS[1:], "min_new_tokens": 5, "max_new_tokens": 5}
    if way == "assistant":
        options["assistant_model"] = type(model)(model.config).eval()
    thread = threading.Thread(target=model.generate, kwargs=options)
    (thread.start(), thread.join()) if way == "thread" else thread.run()
    assert instrumented().trees() == [ONE_CALL]
    assert counts(instrumented().one("generate")) == (4, 5)


def test_an_encoder_runs_in_the_prefill(instrumented):
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(vocab_size=64, d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0)
    T5ForConditionalGeneration(config).eval().generate(PROMPTS, min_new_tokens=3, max_new_tokens=3)
    assert instrumented().trees() == [ONE_CALL]
    assert counts(instrumented().one("generate")) == (8, 6)


def test_a_failure_leaves_nothing_open(instrumented, model):
    with pytest.raises(ValueError, match="not used by the model"):
        model.generate(PROMPTS, nonsense=1)
    model.generate(PROMPTS, max_new_tokens=2)
    assert instrumented().trees() == ["generate(prefill)", ONE_CALL]
    assert [bool(span.error) for span in instrumented().named("generate")] == [True, False]


def test_a_rollout_of_ones_own_is_in_its_step(instrumented, model):
    learner = Learner()
    for _ in range(3):
        model.generate(PROMPTS, max_new_tokens=40, min_new_tokens=40)
        learner.learn(torch.ones(2, 4))
    assert instrumented().trees() == [f"step(rank 0({ONE_CALL}, forward, backward, optimizer))"] * 3


def test_a_long_decode_is_no_stall(instrumented, model, tmp_path):
    def slowly(tokens, scores):
        time.sleep(0.1)
        return scores

    otel_torch.configure(directory=tmp_path / "traces", run_id=tmp_path.name, stall_timeout=2)
    model.generate(PROMPTS, min_new_tokens=35, max_new_tokens=35, logits_processor=[slowly])
    assert instrumented().trees() == [ONE_CALL]
