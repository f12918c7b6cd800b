"""The base of the modules that stand in for Transformers' own."""

from torch import nn


class Replacement(nn.Module):
    """Takes over a module's children and attributes, so that its weights keep their names."""

    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        vars(self).update(vars(stock))
        self.stock_class = type(stock)
