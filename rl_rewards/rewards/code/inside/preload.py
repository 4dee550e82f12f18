"""The names that a program may use without importing them, as in LiveCodeBench's and verl's harnesses."""

import builtins
import importlib
import site

# Where two modules have a name, the later wins. The modules themselves, and then the built-ins, beat all.
STARRED = (
    *("string", "re", "datetime", "collections", "heapq", "bisect", "copy", "math", "random"),
    *("statistics", "itertools", "functools", "operator", "io", "sys", "json", "typing"),
)
_MODULES = (*STARRED, "os", "time", "threading", "decimal", "fractions", "array")

AS_SOURCE = "".join(f"from {name} import *\n" for name in (*STARRED, "builtins"))
AS_SOURCE += f"import {', '.join(_MODULES)}\n"

# What a test may use without importing it. These never come from the program, which could redefine them.
TEST_HELPERS = {
    "math": ("isclose", "inf", "nan", "pi", "fabs"),
    "collections": ("Counter", "OrderedDict", "defaultdict", "deque", "namedtuple"),
    "copy": ("deepcopy",),
    "decimal": ("Decimal",),
    "fractions": ("Fraction",),
    "typing": ("Any", "Callable", "Dict", "List", "Optional", "Set", "Tuple", "Union"),
}


def star_import(module_name: str) -> dict[str, object]:
    module = importlib.import_module(module_name)
    public = getattr(module, "__all__", [name for name in vars(module) if not name.startswith("_")])
    return {name: getattr(module, name) for name in public}


def preload() -> None:
    """They go among the built-ins, so that a program's globals are only what it defined."""
    site.setquit()
    modules = {name: importlib.import_module(name) for name in _MODULES}
    names: dict[str, object] = {}
    for module_name in STARRED:
        names |= star_import(module_name)
    for module_name, helpers in TEST_HELPERS.items():
        names |= {name: getattr(modules[module_name], name) for name in helpers}
    vars(builtins).update(names | modules | vars(builtins))
