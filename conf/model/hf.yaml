# @package _global_
# Fine-tunes a Hugging Face text or image model, on data=table or data=images. Needs model.name.
defaults:
  - override /optimizer: finetune

model:
  _target_: runner.models.hf.load_classifier
  name: ??? # A name on the hub, perhaps with @revision, or a folder.
  outputs: ${facts.outputs}
  input_shape: ${facts.input_shape}
  pretrained: true # false takes only the architecture
  hf_processor: ${model.name} # Whose tokenizer, or image size and scaling, the data uses.
  config: {} # Changes to its config.json, such as {hidden_dropout_prob: 0.2}
  trust_remote_code: false
trainer:
  epochs: 3
