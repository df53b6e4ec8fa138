"""`kvrelay scale`. The controller does the work, so interrupting the command does not stop it."""

import time

from kvrelay.cli.admin_settings import ScaleSettings
from kvrelay.cli.progress import Progress
from kvrelay.core.errors import StartupError
from kvrelay.deploy.admin import outcome, running_controller


def run_scale(settings: ScaleSettings) -> None:
    with running_controller(settings.ray_address, settings.name, settings.port) as controller, Progress() as progress:
        if controller is None:
            where = f"on the Ray at {settings.ray_address}" if settings.ray_address else "on this machine, as this user"
            hint = "" if settings.ray_address else " For one on an existing Ray, add --ray-address."
            raise StartupError(f"No cluster named {settings.name!r} runs {where}.{hint}")
        began = time.monotonic()
        resizing = controller.scale.remote(settings.prefill, settings.decode)
        try:
            prefill, decode = outcome(controller, resizing, progress.show)
        except KeyboardInterrupt:
            progress.console.print("The resizing goes on. See `kvrelay status`, or scale again to change it.")
            raise
        seconds = time.monotonic() - began
    print(f"The pools have {prefill} prefill + {decode} decode workers  ({seconds:.1f} s)")
