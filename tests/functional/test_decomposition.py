"""Per-sample scores against their definitions."""

import math

import numpy as np
import pytest
import torch
from naive_scores import SCORES, assert_close, assert_results_close, compute_reference_scores, compute_result
from scipy import special

from lightning_mcdu import functional
from lightning_mcdu.functional import decomposition

LN2 = math.log(2)


@pytest.mark.parametrize(
    ("passes", "entropy", "bald"),
    [([[1.0, 0.0]] * 10, 0, 0), ([[0.5, 0.5]] * 10, LN2, 0), ([[1.0, 0.0], [0.0, 1.0]] * 5, LN2, LN2)],
    ids=["certain", "aleatoric", "epistemic"],
)
def test_three_textbook_cases(passes, entropy, bald):
    probs = torch.tensor(passes)[:, None]
    for scores in (
        functional.decompose(probs),
        compute_result(probs, head="probs"),
        compute_result(probs[..., 1], head="probs"),
    ):
        assert_close([scores.predictive_entropy, scores.bald], [[entropy], [bald]], 1e-7)


@pytest.mark.parametrize("classes", [1, 3, 37, 1000])
@pytest.mark.parametrize("passes", [1, 7, 30])
def test_identical_passes_have_exactly_zero_epistemic_scores(passes, classes):
    torch.manual_seed(0)
    logits = 3 * torch.randn(53, classes).repeat(passes, 1, 1)
    for preds in (logits, logits[:, :1], logits.permute(1, 2, 0).contiguous().permute(2, 0, 1)):
        probs = (preds[:1].sigmoid() if classes == 1 else preds[:1].softmax(-1)).repeat(passes, 1, 1)
        variants = [(preds, "logits", 0.7), (iter(preds.split(4)), "logits", 1), (probs, "probs", 1)]
        for passes_input, head, temperature in [*variants, (iter(probs.split(4)), "probs", 1)]:
            result = compute_result(passes_input, head=head, temperature=temperature)
            for name in ("bald", "top_variance", "flip_rate"):
                assert not result.columns[name].any(), name
            assert torch.equal(result.predictive_entropy, result.expected_entropy)


def test_passes_that_agree_only_on_the_top_class_have_an_epistemic_part():
    probs = torch.tensor([[0.5, 0.25, 0.25], [0.5, 0.5, 0.0], [0.5, 0.0, 0.5]])
    expected = compute_reference_scores(probs.numpy())["bald"]
    assert_close([functional.decompose(probs).bald, decomposition.compute_bald(probs)], [expected] * 2)


@pytest.mark.parametrize("chunk", [30, 4])
def test_bald_ranks_samples_whose_top_probability_rounds_to_one(chunk):
    torch.manual_seed(0)
    logits = torch.randn(30, 6, 1) + 20 + 2 * torch.arange(6)[:, None]
    probs = special.softmax(np.concatenate([0 * logits, logits], -1).astype(float), -1)
    expected = [compute_reference_scores(probs[:, sample])["bald"] for sample in range(6)]
    assert_close(compute_result(iter(logits.split(chunk))).bald, expected, atol=0, rtol=0.01)


def _mask_logits(logits):
    masked = torch.rand_like(logits) < 0.4
    masked[..., -1] = False
    return logits.masked_fill(masked, -math.inf)


_INPUTS = {
    "plain": lambda logits: logits,
    "flat": lambda logits: logits / 100,
    "saturated": lambda logits: logits * 20,
    "huge": lambda logits: logits * 1e4,
    "offset": lambda logits: logits + 1e4,
    "masked": _mask_logits,
    "one-hot": lambda logits: torch.eye(logits.shape[-1]).log()[logits.argmax(-1)],
    "float16": lambda logits: logits.half(),
    "bfloat16": lambda logits: logits.bfloat16(),
    "float64": lambda logits: logits.double(),
    "tied votes": lambda logits: logits.round(),
}


@pytest.mark.parametrize("kind", _INPUTS)
@pytest.mark.parametrize(("passes", "classes", "temperature"), [(30, 2, 1), (7, 10, 0.3), (200, 40, 2.5), (9, 1000, 1)])
def test_every_score_matches_float64(kind, passes, classes, temperature):
    torch.manual_seed(classes)
    logits = _INPUTS[kind](2 * torch.randn(12, classes) + torch.randn(passes, 12, classes))
    probs = special.softmax(logits.double().numpy() / temperature, -1)
    expected = [compute_reference_scores(probs[:, sample]) for sample in range(12)]
    variants = [
        compute_result(logits, temperature=temperature).columns,
        functional.decompose(functional.to_probabilities(logits, "logits", temperature))._asdict(),
        *(compute_result(iter(logits.split(size)), temperature=temperature).columns for size in (1, 4)),
    ]
    for columns in variants:
        assert (columns["bald"] >= 0).all()
        for name in ("pred", *SCORES):
            assert_close(columns[name], [scores[name] for scores in expected], name=name)


@pytest.mark.parametrize("classes", [2, 5, 70])
def test_the_lowest_class_wins_a_tie(classes):
    torch.manual_seed(0)
    logits = torch.randn(15, 101, classes)
    logits[..., [0, -1]] += 8
    swapped = logits.clone()
    swapped[..., [0, -1]] = logits[..., [-1, 0]]
    result = compute_result(torch.cat([logits, swapped]))
    assert not result.pred.any()
    assert_close(result.margin, 0)
    assert (result.margin >= 0).all()


def test_flip_rate_counts_from_the_modal_class_not_the_predicted_one():
    result = compute_result(torch.tensor([0.45, 0.45, 1.0, 0.5])[:, None], head="probs")
    assert (result.pred.item(), result.flip_rate.item()) == (1, 0.25)


@pytest.mark.parametrize("temperature", [0.5, 1, np.float32(3)])
@pytest.mark.parametrize("classes", [1, 6, 50])
def test_the_three_heads_agree(classes, temperature):
    torch.manual_seed(0)
    logits, target = torch.randn(9, 40, classes), torch.randint(max(classes, 2), (40,))
    probs = logits.sigmoid() if classes == 1 else logits.softmax(-1)
    expected = compute_result(logits, target, temperature=temperature)
    for head, preds in (("probs", probs), ("log_probs", probs.log())):
        assert_results_close(compute_result(preds, target, head=head, temperature=temperature), expected, 2e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("head", ["probs", "log_probs"])
@pytest.mark.parametrize("classes", [3, 1000, 4800])
def test_half_precision_heads_are_accepted_and_renormalised(head, dtype, classes):
    torch.manual_seed(0)
    probs = (torch.randn(3, 4, classes) * torch.tensor([0, 0.1, 1, 5])[:, None]).softmax(-1)
    preds = (probs if head == "probs" else probs.log()).to(dtype)
    exact = preds.double() if head == "probs" else preds.double().exp()
    exact = (exact / exact.sum(-1, keepdim=True)).numpy()
    assert_close(
        compute_result(preds, head=head).bald, [compute_reference_scores(exact[:, row])["bald"] for row in range(4)]
    )


def test_variance_stays_exact_far_from_zero():
    torch.manual_seed(0)
    means, variances = 1e6 + torch.randn(30, 5), torch.rand(30, 5)
    exact = means.double().numpy()
    expected = exact.mean(0), variances.double().mean(0), exact.var(0)
    assert_close(torch.stack(functional.decompose_variance(means, variances)), np.stack(expected))
    assert not functional.decompose_variance(means[:1].repeat(7, 1))[2].any()


def test_functions_take_tensors_that_need_gradients_and_leave_them_unchanged():
    logits = torch.randn(4, 3, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda values: functional.entropy(functional.to_probabilities(values)), logits)
    probs = logits.softmax(-1)
    functional.decompose(probs), functional.decompose_variance(probs, probs), compute_result(probs, head="probs")
    assert torch.equal(probs, logits.softmax(-1))


def test_functions_reject_invalid_arguments():
    with pytest.raises(ValueError, match="two classes or more"):
        functional.decompose(torch.rand(5, 3, 1))
    with pytest.raises(ValueError, match="`head` must be one of"):
        functional.to_probabilities(torch.rand(3), "softmax")
    with pytest.raises(ValueError, match="`temperature` positive"):
        functional.to_probabilities(torch.rand(3), temperature=-1)


@pytest.mark.parametrize("classes", [2, 40])
def test_vote_counts_do_not_overflow(classes):
    moments, one_hot = decomposition.ProbabilityMoments(-1), torch.eye(classes)[:2]
    moments.allocate(one_hot[0])
    for winner in (0, 0, 0, 1):
        moments.add(one_hot[winner].expand(20_000, -1))
    assert moments.finish().flip_rate == 0.25


@pytest.mark.parametrize("is_preallocated", [False, True])
def test_chunks_of_gaussian_passes_give_the_moments_of_all_passes(is_preallocated):
    means, variances = torch.rand(2, 9, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    moments = decomposition.GaussianMoments()
    if is_preallocated:
        moments.allocate(means[0], with_variances=True)
    for passes in torch.arange(9).split([2, 4, 3]):
        moments.add(means[passes], variances[passes])
    torch.testing.assert_close(moments.finish(), (means.mean(0), variances.mean(0), means.var(0, correction=0)))
