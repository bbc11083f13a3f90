"""Pickles as plain data: nothing that one names is imported or called, to read or to write it."""

import io
import pickle
import struct
from typing import Any, ClassVar, NamedTuple


class Inert:
    """Stands in for an object or a call, and keeps what it was given."""

    path: ClassVar[str] = ""  # as in "argparse.Namespace"
    arguments: tuple[Any, ...]
    state: Any

    def __new__(cls, *arguments: Any, **keywords: Any) -> "Inert":
        made = super().__new__(cls)
        made.arguments, made.state = arguments, None
        return made

    def __call__(self, *arguments: Any) -> "Inert":
        return Inert(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        """The entries of an unknown container are dropped."""

    def extend(self, values: Any) -> None:
        """So are its items."""

    append = add = extend


class _Ordered(dict[Any, Any]):
    def __setstate__(self, state: Any) -> None:
        """A state dict carries its modules' versions here."""


class Persistent(NamedTuple):
    """A reference to something outside the pickle: for PyTorch, a storage."""

    identity: Any


class _Reader(pickle._Unpickler):
    """The C unpickler sizes an array by any index it meets: one wrong bit can cost gigabytes."""

    def _load_bytes(self: Any) -> None:
        self.append(self.read(int.from_bytes(self.read(8), "little")))

    # The usual reader of a bytearray would allocate it before reading it.
    dispatch: ClassVar = pickle._Unpickler.dispatch | {pickle.BYTEARRAY8[0]: _load_bytes}

    def __init__(self, content: bytes) -> None:
        super().__init__(io.BytesIO(content))
        self._classes: dict[str, type] = {"collections.OrderedDict": _Ordered}

    def find_class(self, module: str, name: str) -> type:
        path = f"{module}.{name}"
        if path not in self._classes:
            self._classes[path] = type("Inert", (Inert,), {"path": path})
        return self._classes[path]

    def persistent_load(self, identity: Any) -> Persistent:
        return Persistent(identity)


def loads(content: bytes) -> Any:
    """Raises ValueError for a damaged pickle."""
    try:
        return _Reader(content).load()
    except Exception as error:  # pickle documents no limit to what bad data may raise
        raise ValueError(error) from error


class Named(NamedTuple):
    """A class, function or constant to write."""

    path: str


class Call(NamedTuple):
    path: str
    arguments: tuple[Any, ...] = ()


class Instance(NamedTuple):
    path: str
    state: Any


def dumps(value: Any) -> bytes:
    """Protocol 2, which is what `torch.load` accepts with `weights_only`."""
    return pickle.PROTO + b"\2" + _encoded(value) + pickle.STOP


class Entries(NamedTuple):
    """A dict to write, whose keys need not be hashable here."""

    pairs: list[tuple[Any, Any]]


def _encoded(value: Any) -> bytes:
    match value:
        case None:
            return pickle.NONE
        case bool():
            return pickle.NEWTRUE if value else pickle.NEWFALSE
        case int() if abs(value) < 1 << 31:
            return pickle.BININT + struct.pack("<i", value)
        case int():
            return pickle.LONG1 + struct.pack("<Bq", 8, value)
        case float():
            return pickle.BINFLOAT + struct.pack(">d", value)
        case str():
            return pickle.BINUNICODE + struct.pack("<I", len(value.encode())) + value.encode()
        case Named(path):
            module, _, name = path.rpartition(".")
            return pickle.GLOBAL + f"{module}\n{name}\n".encode()
        case Call(path, arguments):
            return _encoded(Named(path)) + _encoded(arguments) + pickle.REDUCE
        case Instance(path, state):
            made = _encoded(Named(path)) + pickle.EMPTY_TUPLE + pickle.NEWOBJ
            return made + _encoded(state) + pickle.BUILD
        case Persistent(identity):
            return _encoded(identity) + pickle.BINPERSID
        case Entries(pairs):
            items = [each for pair in pairs for each in pair]
            return pickle.EMPTY_DICT + _marked(items) + pickle.SETITEMS
        case dict():
            return _encoded(Entries(list(value.items())))
        case list():
            return pickle.EMPTY_LIST + _marked(value) + pickle.APPENDS
        case tuple():
            return _marked(value) + pickle.TUPLE
    raise TypeError(f"cannot write a {type(value).__name__} into a checkpoint")


def _marked(values: Any) -> bytes:
    return pickle.MARK + b"".join(map(_encoded, values))
