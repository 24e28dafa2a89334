"""Show warnings to a person at a terminal, who has no use for a path or a line of source."""

import warnings

from hf_copt.common.terminal import printable


def show_warnings_plainly(program: str) -> None:
    """From now on, write each warning of this process as one line that starts with `program`."""

    def one_line(
        message: Warning | str, category: type[Warning], filename: str, lineno: int, line: str | None = None
    ) -> str:
        return f"{program}: warning: {printable(' '.join(str(message).split()))}\n"

    warnings.formatwarning = one_line
