"""PEFT's adapter_config.json: which modules an adapter changes, their ranks and scales, and what is refused."""

import math
import re
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kvrelay.core.checkpoints.checkpoint import ADAPTER_CONFIG
from kvrelay.core.errors import StartupError

MERGE_ADVICE = "To serve it, merge it into the base model with PEFT's merge_and_unload()."

_REFUSED = {
    "use_dora": "DoRA",
    "modules_to_save": "whole modules that it replaces",
    "bias": "the base model's biases, trained",
    "lora_bias": "a bias on B",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "repeated layers",
    "trainable_token_indices": "trained rows of the embeddings",
    "target_parameters": "LoRA on experts and routers",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "routing between adapters",
    "kasa_config": "KaSA",
    "velora_config": "VeLoRA",
    "monteclora_config": "MonteCLoRA",
    "megatron_config": "Megatron's layers",
}
_WITHOUT_EFFECT = {
    *("task_type", "auto_mapping", "revision", "inference_mode"),
    *("model_type", "architectures", "torch_dtype", "dtype", "_name_or_path", "_commit_hash"),  # Other writers' notes.
    *("lora_dropout", "runtime_config", "layers_pattern"),
    "fan_in_fan_out",  # It describes the base weight. A and B are stored in one way.
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),  # `init_lora_weights` decides.
    *("megatron_core", "qalora_group_size", "ensure_weight_tying"),  # Options of what is refused.
}
_PLAIN_INITS = ("gaussian", "eva", "orthogonal", "mica", "nora")  # The others also change the base model's weights.

_Rank = Annotated[int, Field(ge=1)]
_Alpha = Annotated[float, Field(allow_inf_nan=False)]


class AdapterConfig(BaseModel):
    """The fields of PEFT's `LoraConfig` that are honoured, with its defaults. A `module` is named as in the file."""

    model_config = ConfigDict(frozen=True)

    base_model_name_or_path: str = ""
    r: _Rank = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, _Alpha] = {}
    target_modules: list[str] | str = []
    exclude_modules: list[str] | str = []
    layers_to_transform: list[int] | int = []

    @classmethod
    def parse(cls, settings: dict[str, Any], name: str) -> "AdapterConfig":
        settings = {field: value for field, value in settings.items() if value is not None}
        if (kind := settings.pop("peft_type", None)) != "LORA":
            found = "no peft_type" if kind is None else f"peft_type {kind!r:.60}"
            raise adapter_refusal(name, f"its {ADAPTER_CONFIG} has {found}, and only LORA is supported")
        _check_init(settings.pop("init_lora_weights", True), name)
        for field, value in settings.items():
            is_set = value and (field, value) != ("bias", "none")
            if not is_set or field in cls.model_fields or field in _WITHOUT_EFFECT or field.endswith("_version"):
                continue
            found = f"its {ADAPTER_CONFIG} has {field} {value!r:.60}"
            if field in _REFUSED:
                raise adapter_refusal(name, f"{found} ({_REFUSED[field]}), which is not supported", MERGE_ADVICE)
            advice = "If it has no effect, remove it. Otherwise merge the adapter with PEFT's merge_and_unload()."
            raise adapter_refusal(name, f"{found}, a field that kvrelay does not know", advice)
        try:
            config = cls.model_validate(settings)
        except ValidationError as error:
            first = error.errors()[0]
            reason = f"its {ADAPTER_CONFIG} has a bad {first['loc'][0]}, {first['input']!r:.60}: {first['msg'].lower()}"
            raise adapter_refusal(name, reason) from None
        config._check_expressions(name)
        return config

    def rank_of(self, module: str) -> int:
        return next((rank for key, rank in self.rank_pattern.items() if re.match(_suffix(key), module)), self.r)

    def scale_of(self, module: str) -> float:
        alphas = (alpha for key, alpha in self.alpha_pattern.items() if re.match(_suffix(key), module))
        rank = self.rank_of(module)
        return next(alphas, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    @property
    def lists_targets(self) -> bool:
        """Otherwise PEFT finds them in the model."""
        return bool(self.target_modules) and self.target_modules != "all-linear"

    def targets(self, module: str, layer: int) -> bool:
        """PEFT's `check_target_module_exists`."""
        if _is_among(module, self.exclude_modules):
            return False
        if not self.lists_targets or module in list(self.target_modules):
            return True
        layers = [it] if isinstance(it := self.layers_to_transform, int) else it
        in_layers = isinstance(self.target_modules, str) or not layers or layer in layers
        return in_layers and _is_among(module, self.target_modules)

    def _check_expressions(self, name: str) -> None:
        expressions = {
            "rank_pattern": [_suffix(key) for key in self.rank_pattern],
            "alpha_pattern": [_suffix(key) for key in self.alpha_pattern],
            "target_modules": [self.target_modules] if isinstance(self.target_modules, str) else [],
            "exclude_modules": [self.exclude_modules] if isinstance(self.exclude_modules, str) else [],
        }
        for field, patterns in expressions.items():
            try:
                list(map(re.compile, patterns))
            except re.error as error:
                reason = f"{field} in its {ADAPTER_CONFIG} has a bad regular expression: {error.msg}"
                raise adapter_refusal(name, reason) from None


def adapter_refusal(name: str, reason: str, advice: str = "") -> StartupError:
    return StartupError(f"Cannot serve the adapter {name}: {reason}. {advice}".rstrip())


def _check_init(init: Any, name: str) -> None:
    if isinstance(init, str) and init.lower() not in _PLAIN_INITS:
        reason = f"its {ADAPTER_CONFIG} has init_lora_weights {init!r:.60}, so it was trained on altered base weights"
        advice = (
            "Convert it with path_initial_model_for_weight_conversion in PEFT's save_pretrained(). "
            "If the served model has those altered weights, set the field to true."
        )
        raise adapter_refusal(name, reason, advice)


def _suffix(key: str) -> str:
    """As PEFT's `get_pattern_key` matches. The first key that does so wins."""
    return rf"(.*\.)?({key})$"


def _is_among(module: str, names: list[str] | str) -> bool:
    if isinstance(names, str):
        return re.fullmatch(names, module) is not None
    return any(f".{module}".endswith(f".{it}") for it in names)
