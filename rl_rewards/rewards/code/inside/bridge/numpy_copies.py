"""Copying numpy's arrays and scalars. Their memory is rebuilt from bytes only where it holds no objects."""

from typing import Any

from numpy import dtype, empty, frombuffer, generic, ma, matrix, ndarray, sctypeDict

from rl_rewards.rewards.code.inside.bridge.copies import Codec


def describe_dtype(kind: Any) -> Any:
    if kind.names:
        return tuple((name, describe_dtype(kind[name].base), kind[name].shape) for name in kind.names)
    return kind.str


def _build_dtype(description: Any) -> Any:
    if isinstance(description, str):
        return dtype(description)
    return dtype([(name, _build_dtype(field), shape) for name, field, shape in description])


def _shape(array: Any) -> list[Any]:
    return [describe_dtype(array.dtype), array.shape]


def _build_empty(description: Any, shape: tuple[int, ...]) -> Any:
    return empty(shape, _build_dtype(description))


def _contents(array: Any) -> list[Any]:
    if array.dtype.hasobject:
        return array.ravel().tolist()
    return [array.astype(_build_dtype(describe_dtype(array.dtype)), copy=False).tobytes()]


def _fill(array: Any, contents: list[Any]) -> None:
    if not array.flags.writeable or not array.nbytes:
        return
    if array.dtype.hasobject:
        items = empty(len(contents), array.dtype)
        for position, item in enumerate(contents):  # numpy would unpack a list that is assigned as a whole.
            items[position] = item
    else:
        items = frombuffer(contents[0], _build_dtype(describe_dtype(array.dtype)))
    array[...] = items.reshape(array.shape)


def split_array(array: Any) -> tuple[Any, ...]:
    """Return an array as immutable parts, for a value that holds one."""
    return (*_shape(array), *_contents(array))


def build_array(description: Any, shape: tuple[int, ...], *contents: Any) -> Any:
    array = _build_empty(description, shape)
    _fill(array, list(contents))
    return array


def _scalar_codec(kind: Any) -> Codec:
    if issubclass(kind, str | bytes):
        return Codec(kind, lambda value: [value.item()], kind)
    return Codec(
        kind, lambda value: split_array(generic.__array__(value)), lambda *parts: build_array(*parts)[()]
    )


CODECS = [
    Codec(ndarray, _contents, _build_empty, _fill, _shape, has_own_parts=False),
    Codec(matrix, lambda value: split_array(value.A), lambda *parts: matrix(build_array(*parts))),
    Codec(
        ma.MaskedArray,
        lambda value: [split_array(value.data), split_array(ma.getmaskarray(value))],
        lambda data, mask: ma.MaskedArray(build_array(*data), build_array(*mask)),
    ),
    Codec(dtype, lambda kind: [describe_dtype(kind)], _build_dtype),
    *map(_scalar_codec, set(sctypeDict.values())),
]
