"""In place of SGLang's compiled kernels, which it imports even where it falls back to torch."""

__path__ = []


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*args, **kwargs):
        raise NotImplementedError(f"{name} needs SGLang's compiled kernels")

    return kernel
