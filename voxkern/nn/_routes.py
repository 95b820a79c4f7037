"""The classes that pickles of patched models refer to. They must not be renamed or moved."""

from typing import Any

from torch import nn

from voxkern.nn import _fused, _switch, _torch_layers

_RELEASED_METHODS = {"conv": "_conv_forward", "replicate": "_replicate_for_data_parallel"}


class Mark:
    """Marks a patched layer. Constructing it installs the switches, so an unpickled layer is patched too."""

    ran_our_ops = False  # whether the layer's last call outside a backward pass ran voxkern's ops

    def __init__(self, layer_class: type[nn.Module], channels_last: bool = False) -> None:
        self._layer_class, self.channels_last = layer_class, channels_last
        if kind := _torch_layers.kind_of(layer_class):
            kind.install()

    def __reduce__(self) -> tuple[Any, ...]:
        return Mark, (self._layer_class, self.channels_last)


def mark(layer: nn.Module, channels_last: bool = False) -> None:
    vars(layer)[_switch.MARK] = Mark(nn.utils.parametrize.type_before_parametrizations(layer), channels_last)


class FusedMark:
    """Marks a module whose methods are fused, and installs their switches as `Mark` does."""

    def __init__(self, module_class: type[nn.Module], sections: dict[str, bool]) -> None:
        self._module_class, self.sections = module_class, sections  # as `_fused.find_sections` gives them
        for name in sections:
            _fused.install(module_class, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedMark, (self._module_class, self.sections)


class Route:
    """Loads a layer of release 0.1.0, which shadowed its methods with `getattr(Route(layer, kind), kind)`."""

    def __init__(self, layer: nn.Module, kind: str) -> None:
        self._layer, self._method = layer, _RELEASED_METHODS.get(kind, "forward")

        def set_state(state: dict[str, Any]) -> None:
            del vars(layer)["__setstate__"]
            for name in "forward", *_RELEASED_METHODS.values():
                if isinstance(getattr(state.get(name), "__self__", None), Route):
                    del state[name]
            layer.__setstate__(state)
            mark(layer)

        if kind == "replicate":  # Every patched layer has this route, and it loads before the layer's state.
            vars(layer)["__setstate__"] = set_state

    def conv(self, *arguments: Any, **keywords: Any) -> Any:
        """Call the class's method. A wrapper, such as an offloading hook, may still hold this route."""
        return getattr(type(self._layer), self._method)(self._layer, *arguments, **keywords)

    conv_transpose = max_pool = avg_pool = wan = hunyuan_video = cogvideox = replicate = conv
