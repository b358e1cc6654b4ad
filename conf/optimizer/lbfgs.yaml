# L-BFGS with a line search. It suits one large batch: set loader.batch_size to all the rows
_target_: torch.optim.LBFGS
lr: 1.0
max_iter: 20
history_size: 100
line_search_fn: strong_wolfe
