"""The quickstart's job as a script. `cortexgrid-nb demo` runs it in a temporary grid."""

from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier

import cortexgrid_nb as cg


class Digits:
    def predict(self, rows: list[list[float]]) -> list[int]:
        return [int(digit) for digit in forest.predict(rows)]


if __name__ == "__main__":
    images, labels = load_digits(return_X_y=True)
    forest = RandomForestClassifier(n_estimators=50, random_state=0).fit(images[5:], labels[5:])
    served = cg.connect(simulate=[12, 24]).deploy(Digits, "digits/forest", vram_gb=4)
    predictions = served.client.predict(images[:5])
    print(f"The served model reads five digits as {predictions}; they are {labels[:5].tolist()}.")
    if predictions != Digits().predict(images[:5]):
        raise SystemExit("That differs from the local model's predictions.")
