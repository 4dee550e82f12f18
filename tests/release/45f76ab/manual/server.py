"""The examples of docs/server.md."""

from tests.release.manual import save_config

save_config(r"""
type: sum
parts: {correct: verifier}
""")
