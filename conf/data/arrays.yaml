# NumPy arrays x and y, used as they are: a .npz file, or a folder of memory-mapped .npy files.
_target_: runner.data.arrays.load_arrays
path: ???
dtype: auto  # of x as the model gets it; auto is float32, or int64 under task=language
task: ${facts.task}
split: ${split}
