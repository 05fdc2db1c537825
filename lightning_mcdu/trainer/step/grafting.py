"""For a step without a usable loss: the prediction that another step's loss defines, on this step's module calls."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from torch import nn

from lightning_mcdu.batch_tree import KeyPath, get_by_path, map_leaves
from lightning_mcdu.trainer.step.combination import find_combined_scores, find_mean_of_views, is_mean
from lightning_mcdu.trainer.step.comparisons import Comparison, Decision, find_comparisons, find_decisions
from lightning_mcdu.trainer.step.criteria import Criterion
from lightning_mcdu.trainer.step.graph import EXTERNAL, Signatures, StepGraph, Value, find_ancestors
from lightning_mcdu.trainer.step.layout import trace_samples
from lightning_mcdu.trainer.step.outputs import Output, map_values
from lightning_mcdu.trainer.step.parts import Part, locate_samples
from lightning_mcdu.trainer.step.references import Reference
from lightning_mcdu.trainer.step.selection import narrow_output
from lightning_mcdu.trainer.step.subgraph import find_view, is_whole, replace_length
from lightning_mcdu.trainer.step.substitution import (
    find_substitute_leaves,
    find_used_paths,
    has_other_labels,
    transfer_criteria,
)


@dataclass(frozen=True)
class Graft:
    """The ``values`` of a reference that follow its module outputs, to be appended to the graphs of another step."""

    reference: Reference
    values: list[Value]
    anchors: Mapping[Value, Value]  # what stands for each of the reference's module outputs
    substitute_paths: Mapping[KeyPath, KeyPath]  # the leaf of the batch that replaces one of the reference's

    def append_to(self, graph: StepGraph, is_reference_batch: bool = False) -> dict[Value, Value] | None:
        """Append copies of ``values``, and return the copy of each. ``None``: the other step differs on this batch."""
        source, template, batch = self.reference.graph, self.reference.batch_template, graph.batch
        reads_batch = needs_step(self.values) or any(value.sources and not value.is_predicted for value in self.values)
        if reads_batch and not template.has_labels(batch):
            batch = template.fill(batch)
        if self.substitute_paths:
            leaves = {old: get_by_path(batch, new) for old, new in self.substitute_paths.items()}
            batch = map_leaves(batch, leaves.get)
        if needs_step(self.values) and not is_reference_batch:
            source, is_alike = self.reference.rebuild_graph(batch, self.values)
            if not is_alike:
                return None
        mapping = {source.values[old.index]: graph.values[new.index] for old, new in self.anchors.items()}
        values = [source.values[each.index] for each in self.values]
        graph.copy_operations(values, mapping)
        for leaf in (each for each in values if each.node is None and each.sources == {each.path}):
            mapping[leaf].stored = get_by_path(batch, leaf.path)
        return {each: mapping[source.values[each.index]] for each in (*self.anchors, *self.values)}


def needs_step(values: Iterable[Value]) -> bool:
    """Return whether a step's code must run for each batch, since it computes arguments for ``values``."""
    return any(value.node.needs_step if value.node else EXTERNAL in value.sources for value in values)


def find_module_outputs(graph: StepGraph, root: Value) -> list[Value]:
    """Return the different values in ``graph`` that the head of ``root`` gave, or else that a copy of it gave."""
    if root.head is None:
        return []
    outputs = [value for value in graph.values if value.is_model_output and value.is_float]
    if all(value.head is not root.head for value in outputs):  # `graph` may show the operations inside that head
        outputs += [value for value in graph.values if value.inner and value.head is root.head]
    # Only the path tells apart the outputs of a module that is the head of them all.
    if root.head is root.func.module:
        outputs = [value for value in outputs if value.path == root.path or value.head is not value.func.module]
    found = [value for value in outputs if value.head is root.head]
    found = found or [value for value in outputs if _describe_module(value.head) == _describe_module(root.head)]
    signatures = Signatures()
    return list({signatures.get(value): value for value in reversed(found)}.values())[::-1]


def _describe_module(module: nn.Module | None) -> object:
    return module is not None and (type(module), [weight.shape for weight in module.parameters()])


def find_enclosing_modules(graph: StepGraph, reference: Reference) -> set[nn.Module]:
    """Return the modules to expand, so that ``graph`` and the reference show a call of the same head."""
    called = {value.func.module for value in graph.values if value.is_model_output}
    modules: set[nn.Module] = set()
    for root in (output.root for output in reference.outputs):
        if root.head is not None and not find_module_outputs(graph, root):
            modules.update(module for module in called if root.head in module.modules())
            if reference.graph.batch is not None and not called.isdisjoint(root.head.modules()):
                modules.add(root.head)
    return modules


def graft_outputs(
    graph: StepGraph, reference: Reference, has_labels: bool, may_narrow: bool
) -> tuple[list[Output], Graft | None]:
    """Return those of the reference's outputs whose heads ``graph`` calls, and what computes them.

    Args:
        has_labels: Whether the reference was recorded on the graph's own batch, with its labels.
        may_narrow: Whether the step's metrics may select or pool the positions of a prediction.
    """
    decisions, comparisons, step_values = find_decisions(graph), find_comparisons(graph), list(graph.values)
    anchors: dict[Value, Value] = {}
    grafted: list[Output] = []
    outputs: list[Output] = []
    for output in reference.outputs:
        part = output.parts[0]
        found = {root: find_module_outputs(graph, root) for root in part.prediction.find_roots()}
        if len(found) > 1:  # a Siamese model calls one head on each of its inputs
            found = {
                root: [each for each in calls if each.sources == root.sources] or calls for root, calls in found.items()
            }
        has_one_call = all(len(each) == 1 for each in found.values())
        if has_one_call and (mean := find_mean_of_views(output, found[output.root])):
            outputs.append(replace_prediction(output, mean, part.class_axis))
        elif has_one_call and (len(output.parts) == 1 or (has_labels and _can_graft_tiles(output, found, comparisons))):
            anchors |= {root: calls[0] for root, calls in found.items()}
            anchor = anchors[output.root]
            counterpart = part.prediction if _is_split_from_batch(part, anchor) else output.root
            anchors[counterpart] = anchor
            keeps_labels = has_labels and _are_labels_usable(output, counterpart, anchor, comparisons)
            unlabelled = tuple(replace(each, criteria=()) for each in output.parts)
            grafted.append(
                output if keeps_labels else replace(output, parts=unlabelled, reference_label_paths=output.label_paths)
            )
        elif scores := find_combined_scores(output, found[output.root], decisions):
            is_decided = has_labels and any(scores is each.scores for each in decisions)
            criteria = transfer_criteria(output, scores, comparisons) if is_decided else ()
            outputs.append(replace_prediction(output, scores, part.class_axis, criteria))
        elif has_one_call and output.tiles_root and not has_labels:
            outputs.append(replace_prediction(output, found[output.root][0], None))
    if not grafted:
        return outputs, None
    needed = [value for output in grafted for value in output.list_values(with_labels=True)]
    values = find_ancestors(needed, lambda value: value not in anchors, "inner_inputs")
    values = [each for each in values if each not in anchors]
    graft = Graft(reference, values, anchors, find_substitute_leaves(graph, values) if has_labels else {})
    mapping = graft.append_to(graph, is_reference_batch=reference.graph.batch is not None)
    if mapping is None:
        return [], None
    for output in map_values(tuple(grafted), lambda value: mapping.get(value, value)):
        if len(output.parts) > 1:
            outputs.append(output)
        elif located := _relocate_samples(output.parts[0]):
            output = replace(output, parts=(located,))
            output = narrow_output(output, step_values) if has_labels and may_narrow else output
            outputs.append(_follow_decision(output, decisions, comparisons, may_narrow))
    # The members of an ensemble may all be replaced by their mean.
    return list({output.parts[0].prediction: output for output in outputs}.values()), graft


def _can_graft_tiles(output: Output, calls: Mapping[Value, list[Value]], comparisons: list[Comparison]) -> bool:
    """Whether the parts are the columns or channels of an output that the step has too, and compares with nothing."""
    (call,) = calls[output.root]
    is_compared = any(call in each.compared.find_roots() for each in comparisons)
    has_all_samples = call.shape == output.root.shape and all(part.order == "single" for part in output.parts)
    return output.tiles_root and has_all_samples and not is_compared


def _relocate_samples(part: Part) -> Part | None:
    """Locate the samples of a grafted part, whose reference may have had a batch of another size."""
    shape = part.prediction.shape
    if len(shape) == len(part.shape):
        return locate_samples(replace(part, shape=shape))
    return part if part.prediction.graph.size == 1 else None  # `squeeze()` drops the axis of a single sample


def _is_split_from_batch(part: Part, anchor: Value) -> bool:
    """Whether the reference joins its labelled samples with others for one call, and the step calls them alone."""
    root = part.root
    if root.graph.batch is None:  # its data is released
        return False
    has_fewer_rows = part.shape == anchor.shape != root.shape and anchor.shape[1:] == root.shape[1:]
    return has_fewer_rows and part.sample_axis == 0 and find_view(part.prediction, root) is not None


def _are_labels_usable(output: Output, counterpart: Value, anchor: Value, comparisons: list[Comparison]) -> bool:
    """Whether the labels of ``counterpart`` belong to the step's ``anchor``, and tell more than its comparisons."""
    part = output.parts[0]
    if not part.criteria or counterpart.shape != anchor.shape or has_other_labels(output, anchor):
        return False
    if counterpart is not output.root and output.label_paths.isdisjoint(find_used_paths(anchor.graph)):
        return False  # the step may have called the unlabelled samples
    layouts = list(filter(None, map(trace_samples, (counterpart, anchor))))
    if any(layout.depends_on_data or not layout.samples.equal(layouts[0].samples) for layout in layouts):
        return False
    # An augmentation may have mixed or moved the labels with the inputs. One on a schedule leaves no whole numbers.
    is_random, changes_module = output.root.graph.effects
    labels = [each.criteria[0].label for each in output.parts]
    may_vary = is_random or (changes_module and not all(is_whole(label.tensor) for label in labels))
    if may_vary and not all(map(_is_unchanged, find_ancestors(labels))):
        return False
    comparisons = [each for each in comparisons if anchor in find_ancestors([each.compared])]
    criteria = [criterion for each in comparisons if not each.is_ranking and (criterion := each.make_criterion(part))]
    criteria = [each for each in criteria if each.prediction.is_float or output.family != "regression"]
    return not (criteria and (part.criteria[0].is_direct or not any(each.is_direct for each in criteria)))


def _is_unchanged(value: Value) -> bool:
    """Whether ``value`` is a leaf, or has the elements of its only parent."""
    if not value.node or value.node.is_unique or len(value.parents) != 1:
        return not value.node
    return bool(value.data.flatten().equal(value.parents[0].data.flatten().to(value.data.dtype)))


def _follow_decision(
    output: Output, decisions: list[Decision], comparisons: list[Comparison], may_pool: bool
) -> Output:
    """Return ``output``, or the scores whose argmax the step takes if those give other classes, as negated ones do."""
    part = output.parts[0]
    compared = [each.decision for each in comparisons if each.decision and output.root in each.compared.find_roots()]
    may_pool &= all(len(each.scores.shape) <= 2 for each in decisions if output.root in each.scores.find_roots())
    if compared and all(_has_other_layout(decision, part, may_pool) for decision in compared):
        return replace_prediction(output, compared[0].scores, compared[0].class_axis)
    criteria = tuple(each for each in part.criteria if not (each.origin or part.whole))
    for scores, axis, classes in decisions if part.class_axis is not None and not output.margin_label else ():
        if classes and axis == part.class_axis and scores.shape == part.shape and output.root in scores.find_roots():
            decided = part.prediction.data.gather(axis, scores.data.argmax(axis, keepdim=True))
            is_same = (part.prediction.data.amax(axis, keepdim=True) - decided <= 0.01 * decided.abs()).all()
            top_scores = scores.data.gather(axis, part.prediction.data.argmax(axis, keepdim=True))
            is_same |= top_scores.equal(scores.data.amax(axis, keepdim=True))  # rounding may have made ties
            is_same &= set(scores.find_roots()) <= set(part.prediction.find_roots())  # an ensemble may agree by chance
            return output if is_same else replace_prediction(output, scores, axis, criteria)
    for scores in (each.scores for each in decisions if each.class_axis is None and output.family == "sigmoid"):
        roots = scores.find_roots()
        is_ensemble = scores.shape == part.shape and set(roots) > set(part.prediction.find_roots())
        if is_ensemble and is_mean(scores, roots, None):
            return replace_prediction(output, scores, None, criteria)
    return output


def _has_other_layout(decision: Decision, part: Part, may_pool: bool) -> bool:
    """Whether it has another number of classes than ``part``, has more pixels, or pools each sample's frames."""
    scores, axis, _ = decision
    has_same_rows = axis == part.class_axis and replace_length(scores.shape, axis) == part.label_shape
    has_frames = len(part.shape) > 2 or part.order in ("grouped", "interleaved")
    is_pooled = has_frames and len(scores.shape) <= 2 and (axis is None) == (part.class_axis is None)
    is_pooled &= may_pool and scores.sources <= part.prediction.sources  # a pool has no labels to select by
    is_pooled = is_pooled and locate_samples(Part(scores, scores.shape, axis)).order == "single"
    is_upsampled = len(scores.shape) == len(part.shape) > 3 and scores.shape[:2] == part.shape[:2]
    is_upsampled &= axis == part.class_axis and scores.shape.numel() > part.shape.numel()
    return (has_same_rows or is_pooled or is_upsampled) and scores.shape.numel() != part.shape.numel()


def replace_prediction(
    output: Output, scores: Value, class_axis: int | None, criteria: tuple[Criterion, ...] = ()
) -> Output:
    """Return ``output`` with ``scores`` as its prediction, and the labels of ``criteria``."""
    part = locate_samples(Part(scores, scores.shape, class_axis, criteria))
    root = scores.find_roots()[-1]
    return replace(
        output, head=None, parts=(part,), root=root, variance=None, margin_label=None, link=(), tiles_root=False
    )


def merge_outputs(own_outputs: list[Output], grafted: list[Output]) -> list[Output]:
    """Add the grafted outputs of other heads. Of the same prediction, the step's own stays, and gains any variance."""

    def add_variance(own: Output) -> Output:
        for other in (each for each in grafted if each.variance and each.root is own.root and len(own.parts) == 1):
            if own.parts[0].prediction.data.flatten().equal(other.parts[0].prediction.data.flatten()):
                return replace(own, variance=other.variance)
        return own

    roots = {output.root for output in own_outputs}
    return [*map(add_variance, own_outputs), *(output for output in grafted if output.root not in roots)]
