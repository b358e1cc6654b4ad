# A small U-Net, which gives a score for each class at each pixel
_target_: runner.domains.vision.models.unet.UNet
input_shape: ${facts.input_shape}
outputs: ${facts.outputs}
channels: [16, 32, 64, 128]  # one level for each entry; each after the first halves the image
