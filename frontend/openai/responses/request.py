"""POST /v1/responses."""

from kvrelay.frontend.bodies import GenerationBody


class ResponsesBody(GenerationBody): ...
