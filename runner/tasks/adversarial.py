"""Training a GAN: an example of a task with its own `fit_step`."""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from runner.common.types import Batch
from runner.tasks.base import Step, Task


class Adversarial(Task):
    """Updates the discriminator and then the generator, on the non-saturating loss.

    The model has a `generator`, a `discriminator` and `latent`, the length of its noise. The
    optimizers have the first two names, and a batch is (samples, labels), of which the labels
    aren't used.
    """

    standard_batches = True

    def fit_step(self, model: nn.Module, step: Step) -> None:
        generator = model.get_submodule("generator")
        discriminator = model.get_submodule("discriminator")

        def fake(real: Tensor) -> Tensor:
            return generator(torch.randn(len(real), cast(int, model.latent), device=real.device))

        def discriminator_loss(batch: Batch) -> Tensor:
            real = batch[0]
            on_fake = softplus(discriminator(fake(real).detach()))
            return (softplus(-discriminator(real)) + on_fake).mean()

        def generator_loss(batch: Batch) -> Tensor:
            return softplus(-discriminator(fake(batch[0]))).mean()

        step.update("discriminator", discriminator_loss)
        step.update("generator", generator_loss)
