from torch.utils._python_dispatch import TorchDispatchMode


class Calls(TorchDispatchMode):
    """Notes each call of a tritonkern op, with its arguments."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "tritonkern":
            self.seen.append((func, args))
        return func(*args, **kwargs or {})

    @property
    def names(self):
        return {func.name().removeprefix("tritonkern::") for func, _ in self.seen}
