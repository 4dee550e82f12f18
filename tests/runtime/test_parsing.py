import ast
import gc

from rl_rewards import Sample


def test_a_call_in_python_is_read_though_another_parse_cuts_in(monkeypatch):
    """The garbage collector is where another thread gets its turn in the middle of a parse."""
    parse, cut_in = ast.parse, []

    def other_parse(*_):
        cut_in.append(parse("1"))

    def interrupted_parse(*arguments, **options):
        if not cut_in:
            gc.callbacks.append(other_parse)
        try:
            return parse(*arguments, **options)
        finally:
            if other_parse in gc.callbacks:
                gc.callbacks.remove(other_parse)

    monkeypatch.setattr(ast, "parse", interrupted_parse)
    rows = [[1]] * 2000  # enough objects to start the collector
    (call,) = Sample("p", f"<function_calls>f(rows={rows})</function_calls>").tool_calls
    assert call.arguments == {"rows": rows}
