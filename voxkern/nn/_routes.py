"""What pickles of patched models hold. These names may not change or move."""

from typing import Any

from torch import nn

from voxkern.nn import _switch, _torch_layers, _video_layers


class Mark:
    """Making one installs the switches that its layer needs, so a loaded pickle is patched too."""

    def __init__(self, layer_class: type[nn.Module]) -> None:
        self._layer_class = layer_class
        if kind := _torch_layers.kind_of(layer_class):
            kind.install()
        _video_layers.install(layer_class)

    def __reduce__(self) -> tuple[Any, ...]:
        return Mark, (self._layer_class,)


def mark(layer: nn.Module) -> None:
    vars(layer)[_switch.MARK] = Mark(nn.utils.parametrize.type_before_parametrizations(layer))


class Route:
    """Loads a layer of release 0.1.0, which shadowed its methods with `getattr(Route(layer, kind), kind)`."""

    def __init__(self, layer: nn.Module, kind: str) -> None:
        Mark(type(layer))
        methods = {"conv": "_conv_forward", "replicate": "_replicate_for_data_parallel"}
        setattr(self, kind, getattr(layer, methods.get(kind, "forward")))

        def set_state(state: dict[str, Any]) -> None:
            del vars(layer)["__setstate__"]
            names = "forward", *methods.values()
            shadows = [name for name in names if state.get(name) == getattr(layer, name, False)]
            layer.__setstate__({name: value for name, value in state.items() if name not in shadows})
            mark(layer)

        if kind == "replicate":  # every patched layer has one, which is loaded before its state is set
            vars(layer)["__setstate__"] = set_state
