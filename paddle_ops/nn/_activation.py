from collections.abc import Collection

GRU_ACTIVATIONS = ("identity", "relu", "sigmoid", "tanh")
LINEAR_ACTIVATIONS = (*GRU_ACTIVATIONS, "gelu", "gelu_tanh", "silu")


def check_activation(name: str, value: str, allowed: Collection[str]) -> str:
    """Lets a constructor refuse what its first call would."""
    if value not in allowed:
        raise ValueError(f"{name} must be one of [{', '.join(allowed)}], but is {value!r}")
    return value
