"""Any torch.nn.Module will do. Its arguments come from conf/model/my_net.yaml."""

from torch import Tensor, nn


class MyNet(nn.Module):
    def __init__(self, features: int, outputs: int, width: int = 64) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(features, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        )
        self.head = nn.Linear(width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        """Gives a logit for each class. The task applies the loss."""
        return self.head(self.body(x.flatten(1)))
