"""The feed behind `data_iterator`: it builds its pipelines from a function, so it can resume."""

import base64
import dataclasses
import inspect
import secrets
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from nvidia.dali import Pipeline, pipeline_def

from dali_jax_sharding._util import arguments, hashing, processes
from dali_jax_sharding.dali import private
from dali_jax_sharding.feed import state
from dali_jax_sharding.feed.contract import Feed, State
from dali_jax_sharding.placement.layout import Layout
from dali_jax_sharding.readers import pipeline_feed
from dali_jax_sharding.readers.epochs import Epochs
from dali_jax_sharding.readers.pipeline_feed import Checkpoints, PipelineFeed

_PIPELINE_OPTIONS = {*inspect.signature(Pipeline).parameters, "enable_conditionals"}


@dataclasses.dataclass(frozen=True)
class Call:
    """A pipeline function, and the arguments of one call sorted by who takes them."""

    function: Callable[..., Any]
    own: Mapping[str, Any]
    """The arguments given for the function's parameters."""
    options: Mapping[str, Any]
    """The arguments of `Pipeline`."""
    shard: Mapping[str, int]
    """`shard_id` and `num_shards`, where given."""

    @classmethod
    def parse(
        cls, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Self:
        signature = inspect.signature(function)
        known = {*signature.parameters, *_PIPELINE_OPTIONS, "shard_id", "num_shards"}
        if unknown := sorted(set(kwargs) - (known - {"checkpoint"})):
            raise TypeError(
                f"unexpected arguments {unknown}: give the function's own "
                f"{list(signature.parameters)}, those of Pipeline, num_shards or checkpoints"
            )
        taken = {key: value for key, value in kwargs.items() if key in signature.parameters}
        own = signature.bind_partial(*args, **taken).arguments
        defaults = {
            name: parameter.default
            for name, parameter in signature.parameters.items()
            if name in ("seed", "batch_size") and parameter.default is not parameter.empty
        }
        given = {key: v for key, v in {**defaults, **kwargs, **own}.items() if v is not None}
        if "batch_size" not in given:
            raise TypeError("batch_size is missing; give the size of the global batch")
        options = {key: value for key, value in given.items() if key in _PIPELINE_OPTIONS}
        options["batch_size"] = arguments.integer("batch_size", given["batch_size"], least=1)
        if "device_id" in kwargs:
            options["device_id"] = kwargs["device_id"]  # None too: it asks for the CPU
        if "seed" in options:
            options["seed"] = arguments.integer("seed", options["seed"], least=-1)
        shard = {
            key: arguments.integer(key, given[key], least=least)
            for key, least in (("shard_id", 0), ("num_shards", 1))
            if key in given
        }
        return cls(function, own, options, shard)

    def define(self, supplied: Mapping[str, Any], options: Mapping[str, Any]) -> Pipeline:
        """Calls the function in a new pipeline, with those of `supplied` that it takes."""
        signature = inspect.signature(self.function)
        bound = signature.bind_partial()
        bound.arguments.update(self.own)
        bound.arguments.update({k: v for k, v in supplied.items() if k in signature.parameters})
        bound.apply_defaults()
        if missing := [name for name in signature.parameters if name not in bound.arguments]:
            raise TypeError(f"the pipeline function's arguments {missing} are missing")
        return pipeline_def(**options)(self.function)(*bound.args, **bound.kwargs)


def agreed_call(parse: Callable[[], Call], among: tuple[int, ...]) -> tuple[Call, int]:
    """Parses on every process, and returns the user's seed or one that the first process draws."""

    def propose(call: Call) -> dict[str, int | None]:
        given = call.options.get("seed", -1)
        return {"seed": given if given >= 0 else None, "drawn": secrets.randbits(31)}

    call, proposals = processes.exchange(among, parse, propose)
    processes.require_same(proposals, ["seed"])
    first = proposals[among[0]]
    return call, first["drawn"] if first["seed"] is None else first["seed"]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that is needed to build the pipelines again."""

    call: Call
    output_map: Sequence[str]
    epochs: Epochs
    layout: Layout
    placed: bool
    """A sharding or devices were given; otherwise the call's own shard and device hold."""

    @property
    def own_shard(self) -> dict[str, int]:
        return {} if self.placed else dict(self.call.shard)


class FunctionFeed(PipelineFeed):
    """One pipeline for each local block, with a seed that depends on the block alone."""

    made_by = "data_iterator"

    def __init__(
        self, recipe: Recipe, count: int, seed: int, checkpoints: Sequence[bytes] | None
    ) -> None:
        self._recipe, self._seed = recipe, seed
        self.blocks = recipe.layout.blocks(recipe.call.options["batch_size"], count)
        local = len(self.blocks.local)
        if checkpoints is not None and (
            len(checkpoints) != local or not all(isinstance(one, bytes) for one in checkpoints)
        ):
            raise ValueError(
                f"checkpoints must be the bytes of {local} checkpoints, one for each pipeline of "
                f"this process, got {len(checkpoints)}; set num_shards as it was when they were "
                "saved, or resume with set_state"
            )
        try:
            built, names = self._build(checkpoints, try_checkpointing=True)
        except (ValueError, RuntimeError) as error:
            if checkpoints is not None or "checkpoint" not in str(error).lower():
                raise
            built, names = self._build(None, try_checkpointing=False)
        super().__init__(built, names, recipe.epochs, recipe.layout)

    def _build(
        self, checkpoints: Sequence[bytes] | None, *, try_checkpointing: bool
    ) -> tuple[list[Pipeline], Any]:
        gpus = self._recipe.layout.gpus(self.blocks.count)
        defined = []
        for i, block in enumerate(self.blocks.local):
            pipeline = self._define(block, gpus[i], checkpoints[i] if checkpoints else None)
            names = self._name_outputs(pipeline)
            wanted = try_checkpointing and "enable_checkpointing" not in self._recipe.call.options
            if checkpoints or (wanted and all(s.indexed for s in private.sources(pipeline))):
                private.enable_checkpointing(pipeline)
            defined.append(pipeline)
        built = pipeline_feed.build(defined)
        if private.is_checkpointing(built[0]):
            built[0].checkpoint()  # an operator that cannot be saved says so only now
        return built, names

    def _define(self, block: int, gpu: int | None, checkpoint: bytes | None) -> Pipeline:
        call = self._recipe.call
        shard = {"shard_id": block, "num_shards": self.blocks.count, **self._recipe.own_shard}
        options = {
            "num_threads": max(1, arguments.usable_cores() // len(self.blocks.local)),
            "py_start_method": "spawn",  # JAX's threads and CUDA do not survive a fork
            "device_id": gpu,
            **call.options,
            "batch_size": self.blocks.rows,
            "seed": hashing.key64("block", self._seed, shard["shard_id"]) >> 1,
            "checkpoint": checkpoint,
        }
        # The function gets the common seed: a shuffle that it makes must be equal in all shards.
        supplied = {key: options[key] for key in ("batch_size", "device_id")}
        return call.define({**supplied, **shard, "seed": self._seed}, options)

    def _name_outputs(self, pipeline: Pipeline) -> Any:
        returned, output_map = private.returned(pipeline), self._recipe.output_map
        if len(returned) != 1 or not isinstance(returned[0], Mapping):
            if not output_map:
                raise ValueError(
                    "the outputs have no names: return a dict from the pipeline function, or "
                    "pass output_map"
                )
            return output_map
        names = list(output_map or returned[0])
        if set(names) != set(returned[0]):
            raise ValueError(
                f"output_map is {names}, but the function returns {list(returned[0])}; leave "
                "output_map out"
            )
        pipeline.set_outputs(*(returned[0][name] for name in names))
        return names

    def _seat(self, pipelines: Sequence[Pipeline], layout: Layout) -> tuple[int, list[int]]:
        return self.blocks.count, list(self.blocks.local)

    def _sized_pipelines(self) -> int:
        return self.blocks.count  # like batch_size, it is global, so any process count agrees

    def check_claims(self, claims: Sequence[Any]) -> None:
        super().check_claims(claims)
        parameters = inspect.signature(self._recipe.call.function).parameters
        reads = self._sources or any("reader" in kind.lower() for kind in self._operators)
        if self.blocks.count > 1 and reads and "shard_id" not in parameters:
            warnings.warn(
                f"the pipeline function takes no shard_id, so its {self.blocks.count} pipelines "
                "cannot tell their sources apart and may all give the same rows",
                stacklevel=2,
            )

    def identity(self) -> State:
        return {**super().identity(), "seed": self._seed, "own_shard": self._recipe.own_shard}

    def restored(self, states: Sequence[State]) -> Feed[Checkpoints]:
        saved = states[0]
        # Before DALI sees a checkpoint: it accepts most that do not fit.
        fixed = ["dataset_size", "size", "batch_size", "outputs", "own_shard"]
        state.require_match(saved, self.identity(), fixed)
        count, seed = saved["num_shards"], saved["seed"]
        fresh: Feed[Checkpoints] = self
        if (count, seed) != (self.blocks.count, self._seed):
            fresh = FunctionFeed(self._recipe, count, seed, None)
            fresh.close()
        state.require_match(saved, fresh.identity())
        found = {int(block): text for one in states for block, text in one["checkpoints"].items()}
        if missing := [block for block in fresh.blocks.local if block not in found]:
            raise ValueError(
                f"the state has the blocks {sorted(found)} of {count}, and blocks {missing} are "
                "missing; pass set_state the list of all processes' states"
            )
        checkpoints = [base64.b64decode(found[block]) for block in fresh.blocks.local]
        feed = FunctionFeed(self._recipe, count, seed, checkpoints)
        # DALI counts the times that a source ended, and `size` may make that fewer than epochs.
        feed._cursor = dataclasses.replace(feed._cursor, epoch=saved["epoch"])
        feed.start = feed._position()
        return feed

    def close(self) -> None:
        for runner in self._runners:
            private.shut_down(runner.pipeline)
        super().close()


def current_gpu() -> int | None:
    """Gives the CUDA ordinal of the pipeline that is being defined."""
    pipeline = Pipeline.current()
    return None if pipeline is None else pipeline.device_id
