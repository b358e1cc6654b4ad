# A small residual network for images of any size
_target_: runner.domains.vision.models.resnet.ResNet
input_shape: ${facts.input_shape}
outputs: ${facts.outputs}
channels: [16, 32, 64]
blocks: 1
dropout: 0.0
