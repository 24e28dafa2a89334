import pytest
import torch
import transformers as tf

from hf_copt.engine.decoding.sampler import TOO_MANY_TIES, Sampler, split_warpers

CHAINS = [
    [tf.TemperatureLogitsWarper(0.6), tf.TopKLogitsWarper(20), tf.TopPLogitsWarper(0.95)],
    [tf.TopKLogitsWarper(50), tf.TopPLogitsWarper(0.5), tf.MinPLogitsWarper(0.1)],
    [tf.TemperatureLogitsWarper(2.0), tf.TopKLogitsWarper(1)],
    [tf.TopKLogitsWarper(40), tf.EpsilonLogitsWarper(0.01), tf.EtaLogitsWarper(0.02), tf.LogitNormalization()],
]


@pytest.mark.parametrize("warpers", CHAINS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["distinct", "with ties"])
def test_the_candidates_have_the_tokens_and_probabilities_of_transformers_own_sampling(warpers, dtype):
    scores = (2 * torch.randn(32, 5000, generator=torch.Generator().manual_seed(0))).to(dtype).float()
    scores[0, 7:] = -torch.inf
    expected = tf.LogitsProcessorList(warpers)(None, scores).softmax(-1)
    ids, warped, overflow = Sampler(warpers, do_sample=True).candidates(scores)
    probabilities = torch.zeros_like(scores).scatter(1, ids, warped.softmax(-1))
    assert not overflow.any()
    # Where top-p cuts through equal scores, transformers' unstable sort leaves open which of them stay.
    kept, wanted = (scores.where(p > 0, -torch.inf).sort().values for p in (probabilities, expected))
    assert torch.equal(kept, wanted)
    torch.testing.assert_close(probabilities.sort().values, expected.sort().values)
    assert dtype is torch.bfloat16 or torch.equal(probabilities > 0, expected > 0)


def test_draws_follow_the_probabilities():
    torch.manual_seed(0)
    scores = 2 * torch.randn(1, 500)
    draws = Sampler(CHAINS[0], do_sample=True).draw(scores.expand(8000, -1))
    expected = tf.LogitsProcessorList(CHAINS[0])(None, scores).softmax(-1)[0]
    torch.testing.assert_close(draws.bincount(minlength=500) / 8000, expected, atol=0.02, rtol=0)


def test_a_tie_beyond_the_candidates_is_drawn_from_the_whole_vocabulary():
    sampler, flat = Sampler([tf.TopKLogitsWarper(2)], do_sample=True), torch.zeros(400, 500)
    assert (sampler.draw(flat) == TOO_MANY_TIES).all()
    assert len(sampler.draw(flat, narrow=False).unique()) > 100


def test_warpers_before_another_processor_keep_their_place():
    chain = [tf.TopKLogitsWarper(5), tf.SuppressTokensLogitsProcessor([1]), tf.TopPLogitsWarper(0.9)]
    assert split_warpers(chain) == (chain[:2], chain[2:])
