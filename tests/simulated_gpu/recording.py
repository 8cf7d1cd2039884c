"""What a CUDA graph does, on CPU tensors: record operations, and replay them without the Python."""

import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

NOT_WHILE_CAPTURING = "CUDA error: operation not permitted when stream is capturing"


def tensors_in(*values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(*value)
    return found


def _addresses(tensors):
    return {each.untyped_storage().data_ptr() for each in tensors}


def _waits_for_a_result(operation, arguments):
    if operation is torch.ops.aten.index.Tensor:  # its shape depends on values only with a mask
        return any(each.dtype == torch.bool for each in tensors_in(arguments[1]))
    return {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operation.tags}


class Recording(TorchDispatchMode):
    """As in a real graph, numbers are frozen and each tensor is a fixed piece of memory.

    The operations must run to be seen, so on leaving, all that they did is taken back. A replay
    keeps only the order that the streams ask for, and otherwise runs the last step first.
    A capture draws no random numbers, and a replay draws from the generator as it then is. What
    the host computes during a capture happens once, and no replay repeats it.
    """

    def __init__(self, steps_before):
        super().__init__()
        self._steps_before, self._predecessors = steps_before, []
        self.is_spoilt = self.is_on_host = False
        self._generator_state = torch.get_rng_state()
        self._steps, self._overwritten, self._made = [], [], []

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # which would import torch's compiler, for seconds

    def refuse(self):
        self.is_spoilt = True
        raise torch.AcceleratorError(NOT_WHILE_CAPTURING)

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if self.is_on_host:
            return operation(*arguments, **keywords)
        if _waits_for_a_result(operation, arguments):
            self.refuse()
        if operation.is_view or torch.Tag.inplace_view in operation.tags:
            return operation(*arguments, **keywords)
        # Aliases, whose shapes no later operation can change.
        fixed, named = tree_map_only(torch.Tensor, torch.Tensor.detach, (arguments, keywords))
        parameters = operation._schema.arguments
        given = {each.name: value for each, value in zip(parameters, fixed, strict=False)} | named
        for each in parameters:
            # Batch normalisation does not declare that it writes its statistics.
            if (each.alias_info and each.alias_info.is_write) or each.name.startswith("running_"):
                self._overwritten += [(x, x.clone()) for x in tensors_in(given.get(each.name))]
        result = operation(*arguments, **keywords)
        inputs = _addresses(tensors_in(*given.values()))
        made = {
            index: each.detach()
            for index, each in enumerate(tree_leaves(result))
            if isinstance(each, torch.Tensor) and not _addresses([each]) & inputs
        }
        self._made += made.values()
        self._predecessors.append(self._steps_before(len(self._steps)))
        self._steps.append((operation, fixed, named, made))
        return result

    def __exit__(self, *error):
        super().__exit__(*error)
        with torch._C.DisableTorchFunction():
            torch.set_rng_state(self._generator_state)
            for tensor, before in reversed(self._overwritten):
                tensor.data.copy_(before)
            for tensor in self._made:
                tensor.untyped_storage().fill_(0xFF)  # NaN, until a replay writes it

    def longest_chain(self):
        depths = []
        for before in self._predecessors:
            depths.append(1 + max((depths[each] for each in before), default=0))
        return max(depths)

    @functools.cached_property
    def _order(self):
        waiting, done = list(reversed(range(len(self._steps)))), {}
        while waiting:
            step = next(each for each in waiting if self._predecessors[each] <= done.keys())
            waiting.remove(step)
            done[step] = self._steps[step]
        return list(done.values())

    def replay(self):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for operation, arguments, keywords, made in self._order:
                result = operation(*arguments, **keywords)
                results = result if isinstance(result, list | tuple) else [result]
                for index, tensor in made.items():
                    tensor.copy_(results[index])
