"""`kvrelay scale`. The controller does the work, so interrupting the command does not stop it."""

import time

from kvrelay.cli.commands.find_cluster import find_controller, not_found
from kvrelay.cli.flags.admin_settings import ClusterChoice, ScaleSettings
from kvrelay.cli.terminal.progress import Progress
from kvrelay.deploy.admin import outcome


def run_scale(choice: ClusterChoice, settings: ScaleSettings) -> None:
    with find_controller(choice) as controller, Progress() as progress:
        if controller is None:
            raise not_found(choice)
        began = time.monotonic()
        resizing = controller.scale.remote(settings.prefill, settings.decode)
        try:
            prefill, decode = outcome(controller, resizing, progress.show)
        except KeyboardInterrupt:
            progress.console.print("The resizing goes on. See `kvrelay status`, or scale again to change it.")
            raise
        seconds = time.monotonic() - began
    print(f"The pools have {prefill} prefill + {decode} decode workers  ({seconds:.1f} s)")
