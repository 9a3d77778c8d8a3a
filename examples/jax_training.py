"""Trains a small Flax network to classify stripes as horizontal or vertical. Needs the `jax` extra and flax.

Run it with `python examples/jax_training.py`.
"""

import flax.linen as nn
import jax
import numpy as np
import optax

import tvmconv.jax


class Network(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu(nn.Conv(16, (1, 1))(x))
        # One argument moves a depthwise or grouped layer to tvmconv. Its parameters stay the same.
        x = nn.Conv(16, (3, 3), feature_group_count=16, conv_general_dilated=tvmconv.jax.conv_general_dilated)(x)
        x = tvmconv.jax.max_pool2d(nn.relu(x), 2)
        return nn.Dense(2)(x.mean((1, 2)))


def generate_stripes(rng: np.random.Generator, count: int = 32, size: int = 16) -> tuple[np.ndarray, np.ndarray]:
    labels = rng.integers(2, size=count)
    rows = rng.normal(size=(count, size, 1, 1)) + 0.1 * rng.normal(size=(count, size, size, 1))
    return np.where(labels[:, None, None, None], rows, rows.swapaxes(1, 2)).astype("float32"), labels


def train(steps: int = 100) -> list[float]:
    rng, network, optimizer = np.random.default_rng(0), Network(), optax.adam(0.03)
    weights = jax.jit(network.init)(jax.random.key(0), generate_stripes(rng)[0])
    state = optimizer.init(weights)

    def compute_loss(weights: optax.Params, images: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(network.apply(weights, images), labels).mean()

    @jax.jit
    def run_step(weights: optax.Params, state: optax.OptState, images: jax.Array, labels: jax.Array) -> tuple:
        value, gradients = jax.value_and_grad(compute_loss)(weights, images, labels)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(weights, updates), state, value

    losses = []
    for _ in range(steps):
        weights, state, value = run_step(weights, state, *generate_stripes(rng))
        losses.append(float(value))
    return losses


if __name__ == "__main__":
    losses = train()
    print(f"loss {losses[0]:.3f} at the first step, {losses[-1]:.3f} at the last")
