"""Two small classes to store."""


class Doubler:
    def __init__(self, weights):
        self.weights = weights

    def run(self, x: int) -> int:
        return 2 * x


class Tripler(Doubler):
    def run(self, x: int) -> int:
        return 3 * x
