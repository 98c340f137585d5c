"""Finding an algorithm's class and its config, and building it. The built-in ones are found as the user's are."""

import inspect
import pkgutil
import typing
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

from trouper.algorithms.configs import ALGORITHMS
from trouper.algorithms.configs.base import AlgorithmConfig
from trouper.algorithms.configs.on_policy import OwnConfig
from trouper.errors import JobError
from trouper.objects import Objects
from trouper.user_code import UserCode

KEY = ("algorithm", "name")
_CONFIG = "the algorithm's config class"


def find_algorithm(name: str, code: UserCode) -> Callable[..., Any]:
    if name not in ALGORITHMS:
        return code.find(name, KEY)
    found: Callable[..., Any] = pkgutil.resolve_name(ALGORITHMS[name].implementation)
    return found


def config_class(algorithm: Callable[..., Any]) -> type[AlgorithmConfig]:
    """Gives the class that annotates its argument `config`. Without one, the job's keys are its arguments."""
    parameter = inspect.signature(algorithm).parameters.get("config")
    annotation = parameter.annotation if parameter else None
    if isinstance(annotation, str):
        inner = algorithm.func if isinstance(algorithm, partial) else algorithm
        function = inner.__init__ if inspect.isclass(inner) else inner
        with suppress(NameError):
            holder = SimpleNamespace(__annotations__={"config": annotation})
            annotation = typing.get_type_hints(holder, function.__globals__)["config"]
    return annotation if inspect.isclass(annotation) and issubclass(annotation, AlgorithmConfig) else OwnConfig


@dataclass(frozen=True)
class AlgorithmSpec:
    """An algorithm and its keys as plain data, which a worker can receive before it has found the user's module."""

    keys: dict[str, Any]
    code: UserCode

    @staticmethod
    def of(config: AlgorithmConfig, code: UserCode) -> "AlgorithmSpec":
        if config.name in code.objects:  # A worker has no script in which to look up an annotation that is text.
            code.objects = Objects(code.objects.as_dict() | {_CONFIG: type(config)})
        return AlgorithmSpec(config.model_dump(by_alias=True) | (config.model_extra or {}), code)

    @property
    def name(self) -> str:
        return str(self.keys["name"])

    def config(self) -> AlgorithmConfig:
        code = self.code
        kind = code.object(_CONFIG) if _CONFIG in code.objects else config_class(find_algorithm(self.name, code))
        names = {key: self.keys[key] for key in ("name", "symmetry") if key in self.keys and key in kind.model_fields}
        keys = code.arguments({key: value for key, value in self.keys.items() if key not in names})
        config: AlgorithmConfig = kind.model_validate(keys | names)
        return config

    def build(self, model: Any, **helpers: Any) -> Any:
        """The `helpers` are what the job names for it, such as a `teacher`."""
        algorithm, config = find_algorithm(self.name, self.code), self.config()
        signature = inspect.signature(algorithm)
        arguments: dict[str, Any] = {"config": config}
        if isinstance(config, OwnConfig):
            arguments = (config.model_extra or {}) | (
                {"gamma": config.gamma} if "gamma" in signature.parameters else {}
            )
        for name, helper in helpers.items():
            if name not in signature.parameters:
                raise JobError(f"the job names a {name}, so the constructor of {self.name} must take `{name}`", KEY)
            arguments[name] = helper
        try:
            signature.bind(model, **arguments)
        except TypeError as error:
            takes = ", ".join(list(signature.parameters)[1:]) or "nothing"
            hint = (
                ". Annotate `config` with its class, as in config: PpoConfig"
                if "config" in signature.parameters
                else ""
            )
            raise JobError(f"{self.name}: {error}. After the model, it takes: {takes}{hint}", KEY) from None
        built = algorithm(model, **arguments)
        if not callable(getattr(built, "update", None)):
            raise JobError(f"{self.name} needs a method named update", KEY)
        return built
