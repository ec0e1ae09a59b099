"""Hypothesis strategies for parameter dictionaries."""

from hypothesis import strategies as st


@st.composite
def domains(draw, finite=False):
    kinds = ["int", "stepped", "choice", "fixed"] + ([] if finite else ["float"])
    kind = draw(st.sampled_from(kinds))
    if kind == "fixed":
        return {"type": "fixed", "value": draw(st.sampled_from([0, "a", None, True, 2.5]))}
    if kind == "choice":
        pool = draw(st.sampled_from([["a", "b", "", None], [8, -1, 0.5, 64], [False, True]]))
        values = draw(st.lists(st.sampled_from(pool), min_size=2, unique=True))
        return {"type": "choice", "values": values, "is_ordered": draw(st.booleans())}
    scale = draw(st.sampled_from([{}, {"log_scale": True}, {"reverse_log_scale": True}]))
    if kind == "float":
        low = draw(st.floats(1e-9, 1e3) if scale else st.floats(-1e3, 1e3))
        return {"type": "range", "bounds": [low, low + draw(st.floats(1e-2, 1e3))], **scale}
    step = draw(st.sampled_from([1, 3] if kind == "int" else [0.1, 0.25, 1e-3]))
    low = step * draw(st.integers(1 if scale else -9, 9))
    high = low + step * draw(st.integers(1, 4 if finite else 1000))
    return {"type": "range", "bounds": [low, high], "step": step, **scale}


@st.composite
def spaces(draw, finite=False):
    """Up to four parameters, each perhaps conditional on an earlier choice."""
    parameters = []
    for i in range(draw(st.integers(1, 4))):
        parameter = {"name": f"p{i}", **draw(domains(finite))}
        parents = [p for p in parameters if p["type"] == "choice"]
        if parents and draw(st.booleans()):
            parent = draw(st.sampled_from(parents))
            parameter["when"] = {parent["name"]: [draw(st.sampled_from(parent["values"]))]}
        parameters.append(parameter)
    return parameters


def values_of(parameter):
    if parameter["type"] != "range":
        return parameter.get("values") or [parameter["value"]]
    (low, high), step = parameter["bounds"], parameter["step"]
    return [low + k * step for k in range(round((high - low) / step) + 1)]


def is_active(parameter, configuration):
    return all(
        parent in configuration and configuration[parent] in values
        for parent, values in parameter.get("when", {}).items()
    )


def every_configuration(parameters):
    found = [{}]
    for p in parameters:
        found = [
            grown
            for c in found
            for grown in ([c | {p["name"]: v} for v in values_of(p)] if is_active(p, c) else [c])
        ]
    return found
