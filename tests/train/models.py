"""One small regression problem, and a training step for it in each framework."""

import dataclasses
import functools
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

ADAM = optax.adam(1e-2)


def batch(step=0, mesh=None):
    rng = np.random.default_rng(step)
    rows = {"x": rng.normal(size=(16, 8)), "y": rng.normal(size=(16, 4))}
    rows = {name: values.astype(np.float32) for name, values in rows.items()}
    return rows if mesh is None else jax.device_put(rows, NamedSharding(mesh, P("data")))


def error(prediction, batch):
    return jnp.mean((prediction - batch["y"]) ** 2)


def weights(key, shape, dtype=jnp.float32):
    """An initialiser that ignores its key, since JAX's generator is slow to compile."""
    return jnp.asarray(np.random.default_rng(shape).normal(0, shape[0] ** -0.5, shape), dtype)


def plain_init():
    params = {"w1": weights(None, (8, 32)), "w2": weights(None, (32, 4))}
    return params, ADAM.init(params)


def plain_loss(params, batch):
    return error(jnp.tanh(batch["x"] @ params["w1"]) @ params["w2"], batch)


def plain_step(params, opt_state, batch):
    loss, grads = jax.value_and_grad(plain_loss)(params, batch)
    updates, opt_state = ADAM.update(grads, opt_state)
    return optax.apply_updates(params, updates), opt_state, loss


class Linen(nn.Module):
    names: tuple = (None, "model")
    box: Callable = nn.with_partitioning
    initializer: Callable = weights

    @nn.compact
    def __call__(self, x):
        init = self.box(self.initializer, self.names)
        hidden = nn.tanh(nn.Dense(32, kernel_init=init)(x))
        return nn.Dense(4, kernel_init=weights)(hidden)


def linen_init(tx=ADAM, **options):
    model = Linen(**options)
    params = model.init(jax.random.key(0), jnp.zeros((1, 8)))["params"]
    return (TrainState.create(apply_fn=model.apply, params=params, tx=tx),)


def linen_step(state, batch):
    def loss_of(params):
        return error(state.apply_fn({"params": params}, batch["x"]), batch)

    loss, grads = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=grads), loss


def equinox_linear(inputs, outputs):
    shapes = jax.eval_shape(lambda: eqx.nn.Linear(inputs, outputs, key=jax.random.key(0)))
    return jax.tree.map(lambda leaf: weights(None, leaf.shape), shapes)


def equinox_init():
    layers = [equinox_linear(8, 32), eqx.nn.Lambda(jnp.tanh), eqx.nn.Dropout(0.0)]
    model = eqx.nn.Sequential([*layers, equinox_linear(32, 4)])
    return model, ADAM.init(eqx.filter(model, eqx.is_array))


def equinox_step(model, opt_state, batch):
    loss, grads = eqx.filter_value_and_grad(lambda m: error(jax.vmap(m)(batch["x"]), batch))(model)
    updates, opt_state = ADAM.update(grads, opt_state)
    return eqx.apply_updates(model, updates), opt_state, loss


class Net(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(8, 32, use_bias=False, kernel_init=weights, rngs=rngs)
        self.norm = nnx.BatchNorm(32, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)
        self.last = nnx.Linear(32, 4, kernel_init=weights, rngs=rngs)

    def __call__(self, x):
        hidden = jnp.tanh(self.norm(self.first(x)))
        # On JAX 0.6.2, Flax's Dropout cannot take rows that are sharded on an Explicit axis.
        return self.last(hidden * self.dropout(jnp.ones(hidden.shape)))


class Probe(nnx.Module):
    """Shares a layer with another module."""

    def __init__(self, layer):
        self.layer = layer
        self.seen = nnx.BatchStat(jnp.zeros(()))


def nnx_init(tx=ADAM):
    model = Net(nnx.Rngs(0))
    return model, Probe(model.first), nnx.Optimizer(model, tx, wrt=nnx.Param)


def nnx_step(model, probe, optimizer, batch):
    loss, grads = nnx.value_and_grad(lambda m: error(m(batch["x"]), batch))(model)
    optimizer.update(model, grads)
    # This is the updated kernel only if the layer is still shared.
    probe.seen[...] += jnp.abs(probe.layer.kernel[...]).mean()
    return loss + probe.seen[...]


@dataclasses.dataclass
class Framework:
    init: Callable
    step: Callable
    states: int
    in_place: bool = False

    def train(self, step, states, mesh, steps):
        losses = []
        for i in range(steps):
            result = step(*states, batch(i, mesh))
            *states, loss = (*states, result) if self.in_place else result
            losses.append(float(loss))
        return states, losses


FRAMEWORKS = {
    "plain": Framework(plain_init, plain_step, 2),
    "linen": Framework(linen_init, linen_step, 1),
    "equinox": Framework(equinox_init, equinox_step, 2),
    "nnx": Framework(nnx_init, nnx_step, 3, in_place=True),
}


@functools.cache
def reference_losses(name, steps):
    """From one device, with no jit and nothing of ours."""
    framework = FRAMEWORKS[name]
    return framework.train(framework.step, framework.init(), None, steps)[1]


def arrays(tree):
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
