"""The base class of all cluster environments."""

import inspect
import os
import signal
from abc import ABCMeta
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from .._utils.signatures import takes_positional
from ..errors import ConfigurationError
from .detection.topology import Topology, TopologyBuilder
from .detection.variables import DEFAULT_PORT, LOOPBACK, Variables

# Where the flags count the ranks, and no launcher does.
_COUNTED_BY_FLAGS = ("nothing", "by_hand")


@contextmanager
def as_environ(variables: Variables) -> Iterator[None]:
    """Lets methods that take no variables read these as `os.environ`. The process's real ones stay as they are."""
    real = os.environ
    if variables is not real:
        os.environ = dict(variables)  # type: ignore[assignment]  # noqa: B003
    try:
        yield
    finally:
        os.environ = real  # noqa: B003


class _DetectDescriptor:
    """Lets a subclass's `detect` be called on the class or an object, with or without the variables."""

    def __init__(self, method: Any) -> None:
        has_no_self = inspect.isfunction(method) and not takes_positional(method, 1) and takes_positional(method, 0)
        self._method = staticmethod(method) if has_no_self or not hasattr(method, "__get__") else method
        self._needs_object = not isinstance(self._method, staticmethod | classmethod)
        self._takes_variables = takes_positional(self._method.__get__(object(), object), 1)
        self._is_like_the_base = self._takes_variables and getattr(method, "__defaults__", None) == (os.environ,)

    def __get__(self, instance: object, owner: type) -> Callable[..., bool]:
        if instance is not None and self._is_like_the_base:  # Detection calls twenty of these.
            return self._method.__get__(instance, owner)
        return partial(self._detect, instance, owner)

    def _detect(self, instance: object, owner: type, variables: Variables | None = None) -> bool:
        variables = os.environ if variables is None else variables
        bound = self._method.__get__(owner() if instance is None and self._needs_object else instance, owner)
        if self._takes_variables:
            return bool(bound(variables))
        with as_environ(variables):
            return bool(bound())


class _ResultOf:
    """An attribute that reads as a method's result. Unlike a property, it can be assigned."""

    def __init__(self, method: str) -> None:
        self._method = method

    def __get__(self, instance: object, owner: type) -> Any:
        return self if instance is None else getattr(instance, self._method)()


class _EnvironmentType(ABCMeta):
    """Wraps any `detect` that is assigned to a class, as scripts do to turn a scheduler's detection off."""

    def __setattr__(cls, name: str, value: Any) -> None:
        is_plain = name == "detect" and not isinstance(value, _DetectDescriptor)
        super().__setattr__(name, _DetectDescriptor(value) if is_plain else value)


class ClusterEnvironment(metaclass=_EnvironmentType):
    """Reads one launcher's variables, and writes none.

    A subclass defines `detect(variables)` and `topology(variables)`, or overrides any of the methods below them, as
    for Lightning. Those read `os.environ` at the time of the call, and give None where the variables do not say.
    """

    #: By default it follows the class: FluxEnvironment is "flux".
    name: str
    #: Whether `requeue_signal` puts the job back in its scheduler's queue, once it has saved.
    auto_requeue = True
    requeue_signal: int | str = signal.SIGUSR1
    _set_world_size: int | None = None
    _set_global_rank: int | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        method = next(vars(parent)["detect"] for parent in cls.__mro__ if "detect" in vars(parent))
        if not isinstance(method, _DetectDescriptor) and not getattr(method, "__isabstractmethod__", False):
            cls.detect = method  # type: ignore[method-assign]
        if not hasattr(cls, "name"):
            cls.name = cls.__name__.removesuffix("Environment").lower()

    def detect(self, variables: Variables) -> bool:
        """Whether this launcher started the process. With no argument, it reads `os.environ`."""
        return False

    def topology(self, variables: Variables) -> Topology:
        """This process's ranks, the job's size and the rendezvous address."""
        return TopologyBuilder(variables, started="nothing", node_rank=0).build()

    def global_rank(self) -> int | None:
        topology = self.topology(os.environ)
        if self._set_global_rank is not None and topology.started in _COUNTED_BY_FLAGS:
            return self._set_global_rank
        if topology.global_rank is None and not topology.node_rank:
            return topology.local_rank
        return topology.global_rank

    def local_rank(self) -> int:
        return self.topology(os.environ).local_rank

    def node_rank(self) -> int | None:
        return self.topology(os.environ).node_rank

    def world_size(self) -> int | None:
        topology = self.topology(os.environ)
        if self._set_world_size is not None and topology.started in _COUNTED_BY_FLAGS:
            return self._set_world_size
        return 1 if topology.started == "nothing" and not topology.node_rank else topology.world_size

    def master_address(self) -> str:
        topology = self.topology(os.environ)
        if topology.main_address:
            return topology.main_address
        local, world = topology.local_world_size, topology.world_size
        if topology.node_rank or (topology.num_nodes or 1) > 1 or (local and world and local < world):
            raise ConfigurationError(
                f"The job spans several nodes, and no variable of the {self.name} environment names rank 0's host.",
                "Set MASTER_ADDR to that host on every node.",
            )
        return LOOPBACK

    def master_port(self) -> int:
        return int(self.topology(os.environ).main_port or DEFAULT_PORT)

    def creates_children(self) -> bool:
        """Whether something else started the ranks."""
        return self.topology(os.environ).started != "nothing"

    # Lightning 2's names.
    main_address = _ResultOf("master_address")
    main_port = _ResultOf("master_port")
    creates_processes_externally = _ResultOf("creates_children")

    def set_world_size(self, size: int) -> None:
        """Sets what `world_size` gives, unless a launcher has counted the ranks."""
        self._set_world_size = size

    def set_global_rank(self, rank: int) -> None:
        """Sets what `global_rank` gives, unless a launcher has numbered the ranks."""
        self._set_global_rank = rank

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Called with a connector's plan, which a subclass may refuse by raising."""

    def teardown(self) -> None:
        """Called on each rank when a Trainer's call or a launched function ends."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"
