# A generator and a discriminator, as in experiment=digits_gan
_target_: runner.models.gan.GAN
shape: ${facts.input_shape}
latent: 16
width: 128
