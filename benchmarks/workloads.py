"""A case as tvmconv's workload. It is separate from cases.py, which the peers import without tvmconv."""

import tvmconv
from benchmarks.cases import Case, get_keywords


def create_workload(case: Case) -> tvmconv.Workload:
    layer = case.layer
    if layer.is_pool:
        if layer.family == "avgpool":
            pool = tvmconv.AvgPool2d(case.input_shape, **get_keywords(case))
        else:
            pool = tvmconv.MaxPool2d(
                case.input_shape, return_workspace=case.direction != "forward", **get_keywords(case)
            )
        return pool if case.direction == "forward" else pool.grad_input()
    group_width = layer.cin // layer.groups
    shape = (
        (*layer.window, group_width, layer.cout) if case.layout == "NHWC" else (layer.cout, group_width, *layer.window)
    )
    conv = tvmconv.Conv2d(case.input_shape, shape, bias=case.bias_relu, **get_keywords(case))
    return {"forward": conv, "input": conv.grad_input(), "filter": conv.grad_filter()}[case.direction]
