# Convolutions that score each label at every position of an image, and keep the highest
_target_: runner.domains.vision.models.strip_readers.Spotter
input_shape: ${facts.input_shape}
outputs: ${facts.outputs}
channels: 32
hidden: 128
