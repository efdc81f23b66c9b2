"""A GAN with a step of its own and two optimizers, which learns to draw from a cloud of points.

kps run -n 2 examples/gan.py
"""

import keras
import numpy as np
import tensorflow as tf

import kps

NOISE, CENTRE = 4, (2.0, -1.0)


def network(inputs: int, outputs: int) -> keras.Model:
    hidden = [keras.layers.Dense(32, "leaky_relu") for _ in range(2)]
    return keras.Sequential([keras.Input((inputs,)), *hidden, keras.layers.Dense(outputs)])


class Gan(keras.Model):
    def __init__(self) -> None:
        super().__init__()
        self.generator, self.critic = network(NOISE, 2), network(2, 1)
        self.seed = keras.random.SeedGenerator(0)
        self.generator_optimizer = keras.optimizers.Adam(5e-4, 0.5)
        self.critic_optimizer = keras.optimizers.Adam(2e-3, 0.5)

    def train_step(self, real: tf.Tensor) -> dict[str, tf.Tensor]:
        noise = keras.random.normal((tf.shape(real)[0], NOISE), seed=self.seed)
        with tf.GradientTape(persistent=True) as tape:
            for_fake, for_real = self.critic(self.generator(noise)), self.critic(real)
            critic_loss = tf.reduce_mean(tf.nn.softplus(for_fake) + tf.nn.softplus(-for_real))
            generator_loss = tf.reduce_mean(tf.nn.softplus(-for_fake))
        for optimizer, loss, weights in (
            (self.critic_optimizer, critic_loss, self.critic.trainable_weights),
            (self.generator_optimizer, generator_loss, self.generator.trainable_weights),
        ):
            optimizer.apply(tape.gradient(loss, weights), weights)
        return {"critic_loss": critic_loss, "generator_loss": generator_loss}


def main() -> None:
    kps.distribute()
    keras.utils.set_random_seed(0)
    random = np.random.default_rng(0)
    points = random.normal(CENTRE, 0.5, size=(12_800, 2)).astype("float32")
    gan = Gan()
    gan.compile()
    gan.fit(points, batch_size=128, epochs=10, verbose=2)
    if kps.rank() == 0:
        centre = gan.generator(random.normal(size=(1000, NOISE))).numpy().mean(axis=0)
        print(f"Distance from the true centre: {np.linalg.norm(centre - CENTRE):.4f}")


if __name__ == "__main__":
    main()
