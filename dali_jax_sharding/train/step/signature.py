"""Sorts the arguments of a step into states, and static, donated and kept arguments."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from dali_jax_sharding._util import arguments
from dali_jax_sharding.train.trees import PyTree

Slot = int | str
"""An argument's position, or its keyword."""


@dataclasses.dataclass(frozen=True)
class StepSignature:
    """Which of a step's parameters have which role.

    Attributes:
        states: how many of the first parameters are state.
        positional: the names of the parameters that can be given by position.
        static: the static parameters, each under its position and its name, since a caller may
            use either.
        donated: the parameters in `donate_argnums`, in the same way.
    """

    states: int
    positional: tuple[str, ...]
    static: frozenset[Slot]
    donated: frozenset[Slot]

    @classmethod
    def of(
        cls,
        fn: Callable[..., Any],
        states: int,
        static_argnums: int | Iterable[int],
        static_argnames: str | Iterable[str],
        donate_argnums: int | Iterable[int],
    ) -> Self:
        """Checks `jit_step`'s arguments against the parameters of `fn`."""
        try:
            parameters = list(inspect.signature(fn).parameters.values())
        except ValueError:  # a built-in, which may take anything
            parameters = list(inspect.signature(lambda *args, **kwargs: None).parameters.values())
        kinds = {parameter.kind for parameter in parameters}
        positional = tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)
        any_position = inspect.Parameter.VAR_POSITIONAL in kinds
        any_name = inspect.Parameter.VAR_KEYWORD in kinds
        if states > len(positional) and not any_position:
            raise ValueError(f"states={states}, but the step's arguments are {positional}")

        def resolve(argument: str, slots: Iterable[Slot]) -> frozenset[Slot]:
            """Returns the position and the name of each slot that `argument` lists."""
            found: set[Slot] = set()
            for slot in slots:
                if isinstance(slot, str):
                    known = any_name or any(p.name == slot for p in parameters)
                    slot = positional.index(slot) if slot in positional else slot
                else:
                    slot += len(positional) if slot < 0 and not any_position else 0
                    known = slot >= 0 and (any_position or slot < len(positional))
                if not known:
                    raise ValueError(f"{argument} has {slot!r}, which the step does not take")
                found.add(slot)
                if isinstance(slot, int) and slot < len(positional):
                    found.add(positional[slot])
            return frozenset(found)

        names = [static_argnames] if isinstance(static_argnames, str) else list(static_argnames)
        static = resolve("static_argnums", _numbers("static_argnums", static_argnums))
        static |= resolve("static_argnames", names)
        donated = resolve("donate_argnums", _numbers("donate_argnums", donate_argnums))
        if static & {*range(states), *donated}:
            raise ValueError(
                f"a static argument cannot be state or donated; the first {states} are state"
            )
        return cls(states, positional, static, donated)

    def sort(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[tuple[PyTree, ...], "OtherArguments"]:
        """Returns the states, and the other arguments."""
        states, kwargs = list(args[: self.states]), dict(kwargs)
        for name in self.positional[len(states) : self.states]:
            if name in kwargs:
                states.append(kwargs.pop(name))
        if len(states) < self.states:
            raise TypeError(f"the step needs {self.states} state argument(s), got {len(states)}")
        others = OtherArguments([], [], [], [], [])
        given: list[tuple[Slot, Any]] = list(enumerate(args[self.states :], self.states))
        for slot, value in given + sorted(kwargs.items()):
            if slot in self.static:
                others.static.append((slot, type(value), value))
            elif slot in self.donated:
                others.donated_slots.append(slot)
                others.donated.append(value)
            else:
                others.kept_slots.append(slot)
                others.kept.append(value)
        return tuple(states), others

    def name(self, slot: Slot) -> str:
        """Returns what error messages call an argument."""
        if isinstance(slot, str):
            return slot
        return self.positional[slot] if slot < len(self.positional) else f"argument {slot}"


def _numbers(argument: str, given: int | Iterable[int]) -> list[int]:
    listed = list(given) if isinstance(given, Iterable) else [given]
    return [arguments.integer(argument, number, least=-255) for number in listed]


@dataclasses.dataclass
class OtherArguments:
    """The arguments of one call that come after the states.

    Attributes:
        static: each with its slot and its type. They go into a cache key, where 1, 1.0 and True
            would otherwise be equal.
        donated_slots: the slot of each of `donated`.
        donated: those in `donate_argnums`.
        kept_slots: the slot of each of `kept`.
        kept: those that are traced and not donated, such as the batch.
    """

    static: list[tuple[Slot, type, object]]
    donated_slots: list[Slot]
    donated: list[PyTree]
    kept_slots: list[Slot]
    kept: list[PyTree]

    def static_values(self) -> dict[Slot, object]:
        return {slot: value for slot, _, value in self.static}

    def traced(self) -> dict[Slot, PyTree]:
        slots, values = self.donated_slots + self.kept_slots, self.donated + self.kept
        return dict(zip(slots, values, strict=True))


def call_with(
    fn: Callable[..., Any], states: Sequence[PyTree], others: Mapping[Slot, object]
) -> PyTree:
    """Calls the step with the arguments that `StepSignature.sort` took apart."""
    positions = sorted(slot for slot in others if isinstance(slot, int))
    keywords = {slot: value for slot, value in others.items() if isinstance(slot, str)}
    return fn(*states, *(others[slot] for slot in positions), **keywords)
