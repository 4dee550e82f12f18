"""The names that a program may use without importing them, as in LiveCodeBench's and verl's harnesses."""

import builtins
import functools
import importlib
import site

# If two of these modules export the same name, the later module wins. A module's own name beats an exported
# name, and a built-in beats both.
STAR_IMPORTED = (
    *("string", "re", "datetime", "collections", "heapq", "bisect", "copy", "math", "random"),
    *("statistics", "itertools", "functools", "operator", "io", "sys", "json", "typing"),
)
_MODULES = (*STAR_IMPORTED, "os", "time", "threading", "decimal", "fractions", "array")

# The same imports as source code, for a program that runs on a SandboxFusion server.
IMPORTS_SOURCE = "".join(f"from {name} import *\n" for name in (*STAR_IMPORTED, "builtins"))
IMPORTS_SOURCE += f"import {', '.join(_MODULES)}\n"

# A test may use these names without importing them. The test never takes them from the program, because the
# program could redefine them.
TEST_HELPERS = {
    "math": ("isclose", "inf", "nan", "pi", "fabs"),
    "collections": ("Counter", "OrderedDict", "defaultdict", "deque", "namedtuple"),
    "copy": ("deepcopy",),
    "decimal": ("Decimal",),
    "fractions": ("Fraction",),
    "typing": ("Any", "Callable", "Dict", "List", "Optional", "Set", "Tuple", "Union"),
}


def preload_names() -> None:
    """Add the names to the built-ins, so that a program's globals hold only what the program defines."""
    site.setquit()  # Defines `exit` and `quit`, which an interpreter that is started with -S lacks.
    vars(builtins).update(preloaded_names() | vars(builtins))


@functools.cache
def preloaded_names() -> dict[str, object]:
    modules = {name: importlib.import_module(name) for name in _MODULES}
    names: dict[str, object] = {}
    for module_name in STAR_IMPORTED:
        names |= star_import(module_name)
    for module_name, helpers in TEST_HELPERS.items():
        names |= {name: getattr(modules[module_name], name) for name in helpers}
    return names | modules


def star_import(module_name: str) -> dict[str, object]:
    """Return the names and values that `from module import *` would define."""
    module = importlib.import_module(module_name)
    public = getattr(module, "__all__", [name for name in vars(module) if not name.startswith("_")])
    return {name: getattr(module, name) for name in public}
