"""A cell-type classifier in JAX: python jax_classifier.py ADDRESS"""

import sys

import jax
import jax.numpy as jnp

import cellfeed

EPOCHS, LEARNING_RATE = 3, 0.01

cells = cellfeed.RemoteDataset(
    sys.argv[1],
    batch_size=64,
    obs=["cell_type"],
    where="cell_type != None",
    preprocess=[cellfeed.Normalize(100), cellfeed.Log1p()],
    layout="numpy",
    drop_last=True,  # Every batch has one shape, so the step compiles once.
)


def cross_entropy(weights, x, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(x @ weights), labels[:, None], axis=1).mean()


@jax.jit
def step(weights, x, labels):
    print("compiling")  # Python in a jitted function runs only then.
    loss, gradient = jax.value_and_grad(cross_entropy)(weights, x, labels)
    return weights - LEARNING_RATE * gradient, loss


weights = jnp.zeros((len(cells.genes), len(cells.categories["cell_type"])))
for epoch in range(EPOCHS):
    total = 0.0
    for batch in cells:
        weights, loss = step(weights, batch["X"], batch["obs"]["cell_type"])
        total += loss
    print(f"epoch {epoch}: loss {total / len(cells):.4f}")
