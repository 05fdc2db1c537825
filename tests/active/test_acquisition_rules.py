"""Each acquisition rule selects what its formula says, and rejects unsupported tasks."""

import pickle
from dataclasses import replace

import pytest
import torch
from scipy import stats

from lightning_mcdu.active import Round, find_rule
from lightning_mcdu.errors import MCDropoutError
from lightning_mcdu.metric import MCDropoutUncertainty
from lightning_mcdu.tasks import get_task_type

COLUMN_WISE = ["bald", "power_bald", "margin_bald", "entropy", "margin", "variation_ratio", "random"]
SHAPES = {
    None: (4,),
    "multiclass": (4,),
    "binary": (),
    "multilabel": (3,),
    "segmentation": (3, 2, 2),
    "tokens": (5, 3),
    "regression": (),
}
INDEX = 7 + 2 * torch.arange(50)
ROUND = Round(1, 2, INDEX)


def make_result(task=None):
    metric = MCDropoutUncertainty(task, head="logits")
    metric.update(2 * torch.randn(8, 50, *SHAPES[task], generator=torch.Generator().manual_seed(0)), index=INDEX)
    return metric.result()


def get_rule(acquisition, task=None):
    return find_rule(acquisition, get_task_type(task)())


@pytest.mark.parametrize(
    ("name", "column", "sign"),
    [
        ("bald", "bald", 1),
        ("entropy", "predictive_entropy", 1),
        ("margin", "margin", -1),
        ("variation_ratio", "flip_rate", 1),
    ],
)
def test_column_rules_select_the_top_of_their_column(name, column, sign):
    result = make_result()
    values = sign * result.columns[column]
    assert torch.equal(values[result.rows(get_rule(name).pick(result, 9, ROUND, []))], values.topk(9).values)


@pytest.mark.parametrize(
    ("name", "weights"),
    [("random", [1, 1, 1]), ("variation_ratio", [1, 1, 1]), ("power_bald", [1, 2, 4]), ("margin_bald", [16, 2, 4])],
)
def test_the_first_pick_is_drawn_in_proportion_to_its_weight(name, weights):
    draw_count = 20_000
    values = {"bald": [0.1, 0.2, 0.4], "margin": [0.0, 0.5, 0.5], "flip_rate": [0.5] * 3}
    columns = {key: torch.tensor(value).repeat(draw_count) for key, value in values.items()}
    first_picks = (
        get_rule(name)
        .compute_priority(columns | {"index": torch.arange(3 * draw_count)}, ROUND)
        .view(draw_count, 3)
        .argmax(1)
    )
    torch.testing.assert_close(
        first_picks.bincount() / draw_count, torch.tensor(weights) / sum(weights), rtol=0, atol=0.012
    )


def test_noise_is_uniform_and_independent_across_seeds_steps_and_pools():
    rounds = [ROUND, Round(2, 2, INDEX), Round(1, 3, INDEX), Round(1, 2, INDEX[1:]), Round(-1, 2, INDEX[:0])]
    noise = torch.stack([round.sample_uniform(torch.arange(10_000)) for round in rounds])
    assert (noise.corrcoef() - torch.eye(5)).abs().max() < 0.04
    assert stats.kstest(noise.flatten(), "uniform").pvalue > 0.001
    assert Round(1, 2, INDEX.int()).key == ROUND.key


@pytest.mark.parametrize("name", COLUMN_WISE)
class TestColumnWise:
    def test_a_subset_gets_the_same_priorities(self, name):
        columns = make_result().columns
        rows = torch.tensor([31, 4, 17])
        subset_priority = get_rule(name).compute_priority({key: value[rows] for key, value in columns.items()}, ROUND)
        torch.testing.assert_close(
            subset_priority, get_rule(name).compute_priority(columns, ROUND)[rows], rtol=1e-14, atol=0
        )

    def test_pick_count_may_be_zero_or_exceed_the_pool(self, name):
        assert get_rule(name).pick(make_result(), 0, ROUND, []).tolist() == []
        assert sorted(get_rule(name).pick(make_result(), 99, ROUND, []).tolist()) == INDEX.tolist()
        assert get_rule(name).pick(MCDropoutUncertainty().result(), 3, ROUND, []).tolist() == []

    def test_certain_samples_have_a_finite_priority(self, name):
        metric = MCDropoutUncertainty()
        metric.update(torch.eye(3).expand(4, 3, 3))
        assert get_rule(name).compute_priority(metric.result().columns, ROUND).isfinite().all()


@pytest.mark.parametrize("name", [*COLUMN_WISE, "batch_bald", "epig", "coverage"])
def test_rule_flags_are_preserved_by_pickling(name):
    restored = pickle.loads(pickle.dumps(get_rule(name)))
    assert restored.name == name
    assert restored.needs.passes == restored.needs.shared_masks == (name in ("batch_bald", "epig"))
    assert restored.needs.embeddings == (name == "coverage")
    assert (restored.create_collector(torch.ones(2, 1, 1)) is not None) == (
        restored.needs.passes or restored.needs.embeddings
    )
    assert restored.needs.validation == (name == "epig")
    assert restored.adaptive == (name in ("bald", "power_bald", "margin_bald"))


@pytest.mark.parametrize("task", SHAPES)
def test_the_default_supports_every_task(task):
    default = get_rule(None, task)
    assert default.name == "coverage"
    assert len(default.pick(make_result(task), 5, ROUND, []).unique()) == 5


def test_regression_ranks_by_epistemic_variance():
    result = make_result("regression")
    assert torch.equal(get_rule("bald", "regression").pick(result, 10, ROUND, []), result.queue)


@pytest.mark.parametrize(
    ("name", "task"), [("margin", "regression"), ("batch_bald", "segmentation"), ("epig", "multilabel")]
)
def test_an_unsupported_task_lists_the_supported_rules(name, task):
    with pytest.raises(ValueError, match=rf"does not fit task='{task}'.*'power_bald'"):
        get_rule(name, task)


@pytest.mark.parametrize("name", ["BALD", 3, ["bald"]])
def test_an_unknown_name_lists_the_valid_ones(name):
    with pytest.raises(ValueError, match=r"'bald', 'power_bald'.*'random'"):
        get_rule(name)


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy])
def test_a_callable_ranks_highest_first(convert):
    def rank_by_index(result):
        return convert(result.index)

    assert get_rule(rank_by_index).name == "rank_by_index"
    assert get_rule(rank_by_index).pick(make_result(), 2, ROUND, []).tolist() == [105, 103]


@pytest.mark.parametrize(
    ("acquisition", "error", "message"),
    [
        (lambda result: result.queue, ValueError, r"shaped \[50\].*returned \[10\]"),
        (lambda result: result.bald * torch.nan, ValueError, "NaN for 50"),
        (lambda result: None, TypeError, "NoneType"),
    ],
)
def test_invalid_output_of_a_callable_raises(acquisition, error, message):
    with pytest.raises(error, match=message):
        get_rule(acquisition).pick(make_result(), 2, ROUND, [])


@pytest.mark.parametrize("column", ["target", "error", "target_prob"])
def test_a_callable_that_reads_labels_raises(column):
    with pytest.raises(MCDropoutError, match=rf"result\.{column}.*labels are never read"):
        get_rule(lambda result: result.pred != getattr(result, column)).pick(make_result(), 2, ROUND, [])


def make_deterministic_result(task):
    result = make_result(task)
    return replace(result, info=replace(result.info, sites=()))


@pytest.mark.parametrize("name", COLUMN_WISE)
def test_without_dropout_only_rules_that_need_no_disagreement_pick(name):
    picks = get_rule(name).pick(make_deterministic_result(None), 5, ROUND, [])
    assert len(picks) == (5 if name in ("entropy", "margin", "random") else 0)


@pytest.mark.parametrize("options", [{"adaptive": True}, {"embeddings": False}])
@pytest.mark.parametrize(
    ("task", "name", "substitute"),
    [("binary", "margin_bald", "margin"), ("tokens", "power_bald", "entropy"), ("regression", "power_bald", "random")],
)
def test_the_default_without_embeddings_picks_with_and_without_dropout(options, task, name, substitute):
    default = find_rule(None, get_task_type(task)(), **options)
    assert not default.needs.disagreement
    for result, expected in ((make_result(task), name), (make_deterministic_result(task), substitute)):
        assert default.adapt_to_model(result.stochastic).name == expected
        assert torch.equal(default.pick(result, 5, ROUND, []), get_rule(expected, task).pick(result, 5, ROUND, []))


@pytest.mark.parametrize(
    ("options", "message"), [({"adaptive": True}, "adaptive=True.*'power_bald'"), ({"embeddings": False}, "last layer")]
)
def test_coverage_rejects_adaptive_passes_and_missing_embeddings(options, message):
    with pytest.raises(MCDropoutError, match=message):
        find_rule("coverage", get_task_type(None)(), **options)
