# @package _global_
# Fine-tunes a Hugging Face text or image model, with the head that the task needs. Needs model.name.
defaults:
  - override /optimizer: finetune

model:
  _target_: runner.integrations.hf.model.load_model
  name: ??? # A name on the hub, perhaps with @revision, or a folder. It may be an adapter.
  head: ${facts.head} # The kind of target that chooses the head.
  pad_id: ${facts.pad_id}
  outputs: ${facts.outputs}
  input_shape: ${facts.input_shape}
  pretrained: true # false takes only the architecture
  hf_processor: ${model.name} # Whose tokenizer, or image size and scaling, the data uses.
  config: {} # Changes to its config.json, such as {hidden_dropout_prob: 0.2}
  trust_remote_code: false
  lora: null # An adapter, such as {r: 8, alpha: 8, dropout: 0.0, targets: all-linear}
  dtype: null # bf16 halves the memory of the frozen weights under an adapter.
  base: null # Where an adapter's base is, if it has moved.
trainer:
  epochs: 3
