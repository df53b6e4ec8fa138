"""Whether vLLM is started to take images."""

from kvrelay.core.images.layouts import layout_or_obstacle
from kvrelay.core.vllm.arguments import flags_in
from kvrelay.workers.startup.interface import WorkerSetup

# Flags among vLLM's own, with what each means for images.
_OBSTACLES = {
    "language-model-only": "vLLM was given --language-model-only",
    "mm-processor-kwargs": "vLLM was given --mm-processor-kwargs, and prompts follow the checkpoint's own processor",
}


def image_obstacle(setup: WorkerSetup) -> str | None:
    """None if it is. Otherwise as in `Limits`."""
    if isinstance(found := layout_or_obstacle(setup.checkpoint, setup.config.max_images), str):
        return found
    given = flags_in(setup.config.vllm_args_of(setup.role))
    return next((why for flag, why in _OBSTACLES.items() if flag in given), None)
