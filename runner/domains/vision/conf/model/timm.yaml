# @package _global_
# Fine-tunes an image model of the timm library, with a new head. Needs model.name.
defaults:
  - override /optimizer: finetune

model:
  _target_: runner.domains.vision.models.from_timm.load_timm
  name: ??? # As in resnet18.a1_in1k, or a repository on the hub, or a folder.
  outputs: ${facts.outputs}
  input_shape: ${facts.input_shape}
  pretrained: true # false takes only the architecture
  hf_processor: timm:${model.name} # Whose image size, crop and scaling the data uses.
  options: {} # More arguments of timm.create_model, such as {drop_path_rate: 0.1}
