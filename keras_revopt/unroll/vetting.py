"""Reading a model's graph: can it be replayed, are its derivatives known, how should it compile?"""

import enum
import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.eager import record

from keras_revopt.unroll.derivatives import REPLACED, Operation
from keras_revopt.unroll.network import Network
from keras_revopt.unroll.program import Nest, default_device, zeros_like

LOOPS = {"While", "StatelessWhile"}
_CALLS = {*LOOPS, "If", "StatelessIf", "Case", "StatelessCase", "PartitionedCall"}
_CALLS.add("StatefulPartitionedCall")
# Operations that compile, and whose first and second derivatives are right or not needed.
_SOUND = set(
    """
    Abs Add AddN AddV2 All Any ArgMax ArgMin Assert AvgPool BatchMatMulV2 BatchMatMulV3
    BatchToSpaceND BiasAdd Bitcast BitwiseAnd BroadcastTo Cast ConcatV2 Const Conv2D
    Conv2DBackpropInput Cos DepthwiseConv2dNative DivNoNan Einsum Elu EmptyTensorList EnsureShape
    Equal Erf Erfc Exp ExpandDims Expm1 Fill Floor FloorDiv FloorMod GatherV2 Greater GreaterEqual
    Identity LeakyRelu Less LessEqual Log Log1p LogSoftmax LogicalAnd LogicalNot LogicalOr MatMul
    Max Maximum Mean Min Minimum Mul Neg NoOp NotEqual OneHot OnesLike Pack Pad PadV2 Placeholder
    Pow Prod Range Rank RealDiv Reciprocal Relu Relu6 Reshape ReverseV2 Rsqrt Select SelectV2 Shape
    Sigmoid Sign Sin Size Slice Softmax Softplus SpaceToBatchND Split SplitV Sqrt Square
    SquaredDifference Squeeze StatelessRandomGetKeyCounter StatelessRandomNormalV2
    StatelessRandomUniformFullIntV2 StatelessRandomUniformIntV2 StatelessRandomUniformV2
    StridedSlice Sub Sum Tanh TensorListFromTensor TensorListGetItem TensorListLength
    TensorListPushBack TensorListReserve TensorListSetItem TensorListStack Tile Transpose Unpack
    ZerosLike
    """.split()  # noqa: SIM905
)
_REPLAYABLE = {
    *_CALLS,
    "Assert",
    "PrintV2",
    "ReadVariableOp",
    "ResourceGather",
    "LookupTableFindV2",
}
_CONVOLUTIONS = {"Conv2D", "Conv2DBackpropInput", "Conv3D", "Conv3DBackpropInputV2"}
_DATA_SHAPED = {"Where", "Unique", "UniqueV2", "DynamicPartition"}


class Mode(enum.Enum):
    """What XLA compiles."""

    LOOP = "whole loops"
    STEP = "single steps"
    PLAIN = "nothing"


@dataclass(frozen=True)
class Survey:
    """What the training loss is made of.

    Attributes:
        unknown: Whether any operation's derivatives need a numerical check.
        beyond_mending: Whether one that XLA gets wrong lies inside a function or loop.
    """

    kinds: frozenset[str] = frozenset()
    unknown: bool = False
    beyond_mending: bool = False
    why_not_reversible: str | None = None
    device: str = "CPU"

    @property
    def has_loops(self) -> bool:
        return bool(self.kinds & LOOPS)

    @property
    def attends(self) -> bool:
        """Whether it has attention's many small products, and no loop."""
        return bool(self.kinds & {"Einsum", "BatchMatMulV2"}) and not self.has_loops

    def mode(self, jit_compile: Any, devices: Sequence[str], compiles: Callable[[], bool]) -> Mode:
        on_cpu = self.device == "CPU"
        if jit_compile is False or len(devices) > 1 or self.beyond_mending:
            return Mode.PLAIN
        if jit_compile == "auto":
            if self.kinds & _DATA_SHAPED or (on_cpu and "DepthwiseConv2dNative" in self.kinds):
                return Mode.PLAIN
            familiar = self.kinds <= {*_SOUND, *_CALLS, *REPLACED, "StopGradient", "IdentityN"}
            if (
                not familiar or any("Resize" in k or "Scale" in k for k in self.kinds)
            ) and not compiles():
                return Mode.PLAIN
        # On a CPU, XLA runs backward convolutions 25 times slower inside a loop.
        return Mode.STEP if on_cpu and self.kinds & _CONVOLUTIONS else Mode.LOOP


def survey(network: Network, concrete: Any, arguments: Nest) -> Survey:
    """Surveys the traced `Step.gradient`, and refuses a loss that cannot be replayed."""
    check_closure(network, concrete)
    loss, _, moving = tf.nest.pack_sequence_as(concrete.structured_outputs, concrete.outputs)
    # The loss's own `Identity` also waits for every stateful operation.
    feeding = ancestors([loss.op.inputs[0]])
    kinds, beyond_mending = set(), False
    for outer in feeding | ancestors(tensor.op.inputs[0] for tensor in moving.values()):
        for operation in within(outer):
            kinds.add(operation.type)
            beyond_mending |= operation is not outer and operation.type.startswith("MaxPool")
            if operation.op_def.is_stateful and operation.type not in _REPLAYABLE:
                raise ValueError(
                    f"Every step must be repeatable. Received: {culprit(network, outer.name)}, "
                    f"which uses the stateful operation {operation.type}. Draw random numbers "
                    "with `keras.random` and a `keras.random.SeedGenerator`, keep state in Keras "
                    "variables, and move Python calls into a `tf.data.Dataset`."
                )
    others = tf.nest.pack_sequence_as(arguments, concrete.inputs[: len(tf.nest.flatten(arguments))])
    plain_statistics = {
        id(variable)
        for layer in network.model._flatten_layers()
        if type(layer) is keras.layers.BatchNormalization
        for variable in (layer.moving_mean, layer.moving_variance)
    }
    obstacles = [
        f"training reads and overwrites '{network.others[index].path}'"
        for index, tensor in moving.items()
        if not tensor.dtype.is_integer
        and (
            id(network.others[index]) not in plain_statistics
            or others[1].others[index].op in feeding
        )
    ]
    return Survey(
        frozenset(kinds),
        any(map(is_unknown, feeding)),
        beyond_mending,
        obstacles[0] if obstacles else None,
        tf.DeviceSpec.from_string(devices(network.model)[0]).device_type,
    )


def is_unknown(operation: Operation) -> bool:
    if operation.type in _CALLS:
        inner = (o for o in within(operation) if o is not operation)
        return any(o.type not in _SOUND and o.type not in _CALLS for o in inner)
    mended = operation._gradient_function is not None or operation.type == "StopGradient"
    return operation.type == "IdentityN" or not (mended or operation.type in _SOUND)


def ancestors(tensors: Iterable[Any]) -> set[Operation]:
    found, pending = set(), [tensor.op for tensor in tensors]
    while pending:
        operation = pending.pop()
        if operation not in found:
            found.add(operation)
            pending += [tensor.op for tensor in operation.inputs]
    return found


def within(operation: Operation) -> Iterator[Operation]:
    """The operation, and all those in the functions that it calls."""
    yield operation
    if operation.type in _CALLS:
        for attribute in operation.node_def.attr.values():
            for function in filter(lambda f: f.name, [attribute.func, *attribute.list.func]):
                for inner in operation.graph._get_function(function.name).graph.get_operations():
                    yield from within(inner)


def check_closure(network: Network, concrete: Any) -> None:
    """Refuses a loss that closes over something differentiable, whose gradient would be lost."""
    own = {id(variable) for variable in network.model.variables}
    trainable = [v.path for v in network.others if id(v) not in own and v.trainable]
    trainable += [v.name for v in concrete.graph.variables if v.trainable]
    captured = [tensor for tensor, _ in concrete.graph.captures if tensor.dtype.is_floating]
    if (
        trainable
        or any(map(tf.is_symbolic_tensor, captured))
        or record.should_record_backprop(captured)
    ):
        raise ValueError(
            "The model, `loss` and `penalty` may not close over a trainable variable or a watched "
            f"tensor, since its gradient would be lost. Received: {trainable or 'a tensor'}. "
            "Make it an argument of `loss` or `penalty` and pass it in `hyperparameters`, or "
            "make it non-trainable."
        )


def compiles(function: Any, concrete: Any) -> bool:
    """Whether XLA takes the function."""
    inputs = concrete.inputs[: len(concrete.inputs) - len(concrete.captured_inputs)]
    if any(tensor.dtype == tf.string for tensor in inputs):
        return False
    try:
        with tf.init_scope():
            function.experimental_get_compiler_ir(*zeros_like(inputs))(stage="hlo_serialized")
    except (ValueError, tf.errors.OpError):
        return False
    return True


def devices(model: Any, shared: bool = False) -> list[str]:
    """Where to run: this worker's devices of the model's strategy, or TensorFlow's choice."""
    strategy = model.distribute_strategy
    if model._distribute_strategy is None and not tf.distribute.has_strategy():
        return [default_device()]
    found = list(strategy.extended.worker_devices)
    # Plain graphs, which sharing a batch takes, do not run on a TPU.
    return found if shared and "TPU" not in found[0] else found[:1]


def culprit(network: Network, name: str) -> str:
    """The layer that made the operation called `name`."""
    layers = {layer.name: layer for layer in network.model._flatten_layers()}
    for scope in reversed(name.split("/")[:-1]):
        for candidate in (re.sub(r"_\d+$", "", scope), scope):
            if candidate in layers:
                return f"layer '{candidate}' ({type(layers[candidate]).__name__})"
    return "the loss or a penalty"


def no_derivative(network: Network, name: str, detail: str) -> ValueError:
    return ValueError(
        f"Hypergradients need right second derivatives. Received: {culprit(network, name)}, where "
        f"{detail}. Rewrite it with other operations, or move it ahead of every trainable layer."
    )


@contextmanager
def naming_the_layer(network: Network) -> Iterator[None]:
    try:
        yield
    except LookupError as error:
        # TensorFlow's message does not always name the operation; its frames do.
        frames = (frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__))
        found = [names["op"] for names in frames if isinstance(names.get("op"), tf.Operation)]
        if not found:
            raise
        raise no_derivative(
            network, found[0].name, f"{found[-1].type} has no derivative"
        ) from error
