"""Running the `console` blocks of the docs."""

import re


def check_transcript(transcript, shell):
    """Each `$ command`, given to `shell`, prints the lines under it; `...` stands for any text."""
    for step in re.split(r"^\$ ", transcript, flags=re.MULTILINE)[1:]:
        command, _, shown = step.partition("\n")
        shown = re.sub(r"^\.\.\.\n\Z", "...", shown, flags=re.MULTILINE)  # there may be no more lines
        printed = shell(f"{{ {command}\n}} 2>&1").stdout
        assert re.fullmatch(".*".join(map(re.escape, shown.split("..."))), printed, re.DOTALL), printed
