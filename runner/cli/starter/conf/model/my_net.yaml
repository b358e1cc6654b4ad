# This project's network, in my_model.py
_target_: my_model.MyNet
features: ${facts.features} # Sizes that runner takes from the data.
outputs: ${facts.outputs}
width: 64
