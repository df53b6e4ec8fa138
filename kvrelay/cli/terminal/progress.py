"""Shows the stages of a long command."""

from rich.console import Console
from rich.text import Text


class Progress:
    """A line for each stage, or on a terminal a spinner beside the current one."""

    def __init__(self) -> None:
        self.console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._spinner = self.console.status("")
        self._stage = ""

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def show(self, stage: str) -> None:
        if stage != self._stage:
            self._stage = stage
            if self.console.is_terminal:
                self._spinner.update(Text(stage))
                self._spinner.start()
            else:
                self.console.print(stage if stage.endswith(".") else f"{stage} ...")

    def stop(self) -> None:
        self._spinner.stop()
