# This project's data, in my_data.py
_target_: my_data.Spirals
points: 1200
noise: 0.05
