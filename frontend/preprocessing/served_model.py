"""A model under one version of the settings: all that turns a request into tokens for it."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.protocol.wire import Adapter
from kvrelay.core.tenants import Tenant
from kvrelay.core.tokenizer import Tokenizer
from kvrelay.frontend.families.selection import select_family
from kvrelay.frontend.preprocessing.preprocessor import Preprocessor

_MAX_NAME_CHARS = 1024


class ServedModel:
    """Making one is slow, and safe on any thread."""

    def __init__(
        self,
        config: ServeConfig,
        checkpoint: Checkpoint,
        tokenizer_folder: Path,
        beside: "ServedModel | None" = None,
        adapters: Sequence[Adapter] = (),
    ) -> None:
        """It shares the tokenizer of `beside` if that is the same, and so its caches."""
        self._source = tokenizer_folder, config.trust_remote_code
        self.config, self.name = config, config.model_name
        self.tokenizer: Tokenizer = (
            beside.tokenizer if beside and beside._source == self._source else Tokenizer(*self._source)
        )
        self.tokenizer.speed_up_chats()
        self.family = select_family(config, checkpoint, self.tokenizer)
        self.preprocessor = Preprocessor(config, checkpoint, self.tokenizer, self.family)
        self.names = [name for name in config.model_names if "*" not in name] or [config.model_name]
        self._patterns = [name for name in config.model_names if "*" in name]
        self.adapters = {adapter.name: adapter for adapter in adapters}

    def adapter_for(self, name: str | None, tenant: Tenant | None) -> Adapter | None:
        """None if there is none of that name, and likewise if the tenant may not use it."""
        adapter = self.adapters.get(name) if name else None
        return adapter if adapter and (tenant is None or tenant.may_use(adapter.name)) else None

    def answers_to(self, name: str) -> bool:
        """Whether it is a name of the base model."""
        return name in self.names or any(fnmatchcase(name[:_MAX_NAME_CHARS], it) for it in self._patterns)
