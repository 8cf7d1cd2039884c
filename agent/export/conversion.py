"""From a network file to an ONNX model that has been run and found to agree with it."""

import contextlib
import importlib
import importlib.metadata
import io
import logging
import os
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from glueq.agent.export import checking
from glueq.agent.export.frames import Normalised
from glueq.agent.export.graphs import graph_of
from glueq.agent.export.metadata import metadata, steps_outside
from glueq.agent.networks import fit
from glueq.agent.networks.user_network import ModuleMaker
from glueq.glue.errors import BadInputError
from glueq.glue.extras import require_extra
from glueq.storage.network_file import NetworkFile

OPSET = 18
CHECKED_ROWS = 16
TOLERANCE = 1e-4  # for values above 1, as a share of the greatest

_TRACED_ROWS = 3  # torch would fix a batch axis of 1, and the check needs another size


class Exported(NamedTuple):
    content: bytes
    inputs: list[str]  # each in words
    outputs: list[str]
    steps_outside: list[str]
    difference: float


def export(stored: NetworkFile, network_module: Any = "") -> Exported:
    require_extra("onnx", "glueq export")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or it reports to its makers
    onnxruntime = importlib.import_module("onnxruntime")

    maker = ModuleMaker.load(network_module)
    subject = f"the module {maker.name}" if maker else "the network"
    graph = graph_of(stored, maker)
    state = fit.normaliser_state(stored)
    inputs = checking.as_inputs(checking.random_stacks(stored, _TRACED_ROWS))
    try:
        with _quiet(), torch.no_grad():
            batch = torch.export.Dim("batch")
            program = torch.onnx.export(
                Normalised(graph, state).eval() if state else graph,
                tuple(map(torch.tensor, inputs.values())),
                input_names=list(inputs),
                output_names=graph.output_names,
                dynamic_shapes=(({0: batch},) * len(inputs),),
                opset_version=OPSET,
                verbose=False,
            )
        assert program is not None
        content = _labelled(program.model_proto, stored)
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        difference, size = checking.compare(session, stored, maker, CHECKED_ROWS)
    except Exception as error:
        raise BadInputError(f"ONNX cannot express {subject}: {_first_cause(error)}") from None
    if not difference <= TOLERANCE * max(size, 1):
        raise BadInputError(
            f"as ONNX, {subject} gives other values than in glueq, by up to {difference:.2g}"
        )
    return Exported(
        content,
        list(map(_in_words, session.get_inputs())),
        list(map(_in_words, session.get_outputs())),
        steps_outside(stored),
        difference,
    )


def _labelled(model: Any, stored: NetworkFile) -> bytes:
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        part.ClearField("metadata_props")  # torch's tracebacks, with this machine's paths
    model.producer_name, model.producer_version = "glueq", importlib.metadata.version("glueq")
    steps = steps_outside(stored)
    model.doc_string = "The graph scales and normalises its inputs itself."
    model.doc_string += f" Before it: {'; '.join(steps)}." if steps else ""
    for key, value in metadata(stored).items():
        model.metadata_props.add(key=key, value=value)
    return model.SerializeToString()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter remarks on its own insides, and on failing prints whole graphs."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _first_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    lines = [line for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    # A failure in a user's module comes as its traceback, in which the cause follows the frames.
    return next((line for line in lines if "Error" in line.partition(":")[0]), lines[0])[:200]


def _in_words(port: Any) -> str:
    dtype = port.type.removeprefix("tensor(").removesuffix(")")
    dtype = {"float": "float32", "double": "float64"}.get(dtype, dtype)
    return f"{port.name}, {'×'.join(map(str, port.shape))} {dtype}"
