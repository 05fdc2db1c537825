"""For a step that evaluates only some positions of what training predicts, such as the last one or a crop."""

from dataclasses import replace

import torch

from lightning_mcdu.trainer.step.comparisons import holds_elements
from lightning_mcdu.trainer.step.graph import Value, find_descendants, get_batch_paths
from lightning_mcdu.trainer.step.outputs import Output
from lightning_mcdu.trainer.step.parts import Part, locate_samples, move_codes
from lightning_mcdu.trainer.step.subgraph import find_view, place_on_axis, reject_on_error


def narrow_output(output: Output, step_values: list[Value]) -> Output:
    """Return ``output`` with the elements of its prediction that ``step_values`` compare with labels."""
    whole = output.parts[0]
    selection = _find_selection(output.root, step_values) if whole.prediction is output.root else None
    if selection is None or output.variance:
        return output
    results = (each for each in find_descendants([selection], step_values) if each.is_metric or not each.shape)
    paths = get_batch_paths(results)
    has_same_labels = not paths.isdisjoint(output.label_paths | output.reference_label_paths)
    part = _locate_selection(whole, selection) if has_same_labels or paths - selection.sources else None
    if part is None or part.order != "single":
        return output
    if has_same_labels and whole.criteria:
        part = replace(part, criteria=whole.criteria, whole=whole)
    return replace(output, parts=(part,))


def _find_selection(root: Value, step_values: list[Value]) -> Value | None:
    """Return the smallest tensor of elements of ``root`` that all uses read, and that needs only the model's inputs."""
    value, selection = root, None
    while len(children := [each for each in step_values if value in each.parents]) == 1:
        (child,) = children
        if value in value.graph.logged or child.sources != root.sources or not child.is_float or child.is_model_output:
            break
        if find_view(child, value) is None and not holds_elements(child, value):
            break
        if child.shape.numel() < value.shape.numel():
            if child.node and child.node.has_sizes and len(child.shape) == len(value.shape):  # as padding is trimmed
                break
            selection = child
        value = child
    return selection


@reject_on_error
def _locate_selection(whole: Part, selection: Value) -> Part | None:
    """Return ``selection`` as a part, unless it lacks some of the classes, or of the channels."""
    ndim = len(whole.shape)
    whole_axis = (1 if ndim > 3 else ndim - 1) if whole.class_axis is None else whole.class_axis
    classes = torch.arange(whole.shape[whole_axis], dtype=torch.float32, device=selection.data.device)
    moved = move_codes(selection, whole.prediction, place_on_axis(classes, whole_axis, ndim))
    axes = (axis for axis, length in enumerate(moved.shape) if length == len(classes))
    axis = next((axis for axis in axes if (moved.movedim(axis, -1) == classes).all()), None)
    if axis is None and len(classes) > 1:
        return None
    return locate_samples(Part(selection, selection.shape, None if whole.class_axis is None else axis))
