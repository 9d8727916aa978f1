"""Sorts the arguments of a step into state, static, donated and the rest."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from dali_jax_sharding._util import arguments

Slot = int | str
"""An argument's position, or its keyword."""


@dataclasses.dataclass(frozen=True)
class Roles:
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

        def both_ways(argument: str, slots: Iterable[Slot]) -> frozenset[Slot]:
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
        static = both_ways("static_argnums", _numbers("static_argnums", static_argnums))
        static |= both_ways("static_argnames", names)
        donated = both_ways("donate_argnums", _numbers("donate_argnums", donate_argnums))
        if static & {*range(states), *donated}:
            raise ValueError(
                f"a static argument cannot be state or donated; the first {states} are state"
            )
        return cls(states, positional, static, donated)

    def sort(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], "Rest"]:
        """Returns the states, and the other arguments."""
        states, kwargs = list(args[: self.states]), dict(kwargs)
        for name in self.positional[len(states) : self.states]:
            if name in kwargs:
                states.append(kwargs.pop(name))
        if len(states) < self.states:
            raise TypeError(f"the step needs {self.states} state argument(s), got {len(states)}")
        rest = Rest([], [], [], [], [])
        given: list[tuple[Slot, Any]] = list(enumerate(args[self.states :], self.states))
        for slot, value in given + sorted(kwargs.items()):
            if slot in self.static:
                rest.static.append((slot, type(value), value))  # 1, 1.0 and True are equal
            elif slot in self.donated:
                rest.donated_slots.append(slot)
                rest.donated.append(value)
            else:
                rest.kept_slots.append(slot)
                rest.kept.append(value)
        return tuple(states), rest

    def name(self, slot: Slot) -> str:
        if isinstance(slot, str):
            return slot
        return self.positional[slot] if slot < len(self.positional) else f"argument {slot}"


def _numbers(argument: str, given: int | Iterable[int]) -> list[int]:
    listed = list(given) if isinstance(given, Iterable) else [given]
    return [arguments.integer(argument, number, least=-255) for number in listed]


@dataclasses.dataclass
class Rest:
    """The arguments after the states."""

    static: list[tuple[Slot, type, Any]]
    donated_slots: list[Slot]
    donated: list[Any]
    kept_slots: list[Slot]
    kept: list[Any]

    def traced(self) -> dict[Slot, Any]:
        slots, values = self.donated_slots + self.kept_slots, self.donated + self.kept
        return dict(zip(slots, values, strict=True))


def call(fn: Callable[..., Any], states: Sequence[Any], rest: Mapping[Slot, Any]) -> Any:
    positions = sorted(slot for slot in rest if isinstance(slot, int))
    keywords = {slot: value for slot, value in rest.items() if isinstance(slot, str)}
    return fn(*states, *(rest[slot] for slot in positions), **keywords)
