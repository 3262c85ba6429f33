"""Train and export the sample models: `python sample_models/train.py [FASHION_MNIST_FOLDER]`.

Needs PyTorch, and the four idx files that Debian's `dataset-fashion-mnist` installs.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

CALIBRATION_SAMPLES = 256
EVALUATION_SAMPLES = 1000
BATCH = 64


def conv(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs),
    )


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = conv(width, width, 3)
        self.second = conv(width, width, 3)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (x + self.second(self.first(x).relu())).relu()


class InvertedResidual(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.expand = conv(width, hidden, 1)
        self.depthwise = conv(hidden, hidden, 3, groups=hidden)
        self.project = conv(hidden, width, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.project(self.depthwise(self.expand(x).clamp(0, 6)).clamp(0, 6))


class Cnn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = conv(1, 32, 3, stride=2)
        self.residual = Residual(32)
        self.down = conv(32, 64, 3, stride=2)
        self.inverted = InvertedResidual(64, 128)
        self.top = conv(64, 128, 3, stride=2)
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.classifier = nn.Linear(128, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.down(self.residual(self.stem(x).relu())).relu()
        return self.classifier(self.pool(self.top(self.inverted(x)).relu()).flatten(1))


class EncoderBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.head_width = width // heads
        self.attention_norm = nn.LayerNorm(width)
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.attention_norm(x)
        q, k, v = (
            layer(normed).reshape(*x.shape[:2], self.heads, self.head_width).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        weights = (q @ k.transpose(2, 3) / self.head_width**0.5).softmax(-1)
        x = x + self.mix((weights @ v).transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.mlp_norm(x))))


class Transformer(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, width, 7, stride=7)
        self.positions = nn.Parameter(0.2 * torch.randn(1, 16, width))
        self.blocks = nn.Sequential(*(EncoderBlock(width, heads=4) for _ in range(3)))
        self.norm = nn.LayerNorm(width)
        self.classifier = nn.Linear(width, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = self.patches(x).flatten(2).transpose(1, 2) + self.positions
        return self.classifier(self.norm(self.blocks(tokens)).mean(1))


def read_split(folder: Path, name: str) -> tuple[np.ndarray, np.ndarray]:
    def idx(kind: str, header: int) -> np.ndarray:
        content = gzip.decompress((folder / f"{name}-{kind}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header)

    images = idx("images-idx3", 16).reshape(-1, 1, 28, 28) / np.float32(255)
    return images, idx("labels-idx1", 8).astype(np.int64)


def train(model: nn.Module, images: np.ndarray, labels: np.ndarray, steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=steps)
    for rows in np.random.default_rng(0).integers(len(images), size=(steps, BATCH)):
        logits = model(torch.from_numpy(images[rows]))
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits, torch.from_numpy(labels[rows])).backward()
        optimizer.step()
        schedule.step()
    model.eval()


def export(model: nn.Module, path: Path) -> None:
    torch.onnx.export(
        model,
        (torch.zeros(2, 1, 28, 28),),
        path,
        input_names=["image"],
        output_names=["logits"],
        dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        do_constant_folding=not isinstance(model, Cnn),  # folding would remove BatchNorm
        dynamo=False,
    )


def main(source: Path) -> None:
    torch.set_num_threads(1)
    images, labels = read_split(source, "train")
    test_images, test_labels = (part[:EVALUATION_SAMPLES] for part in read_split(source, "t10k"))
    for name, build, steps in (("cnn", Cnn, 1400), ("transformer", Transformer, 2200)):
        torch.manual_seed(0)
        model = build()
        train(model, images, labels, steps)
        folder = Path(__file__).parent / name
        folder.mkdir(exist_ok=True)
        export(model, folder / "model.onnx")
        np.savez_compressed(folder / "calib.npz", image=images[:CALIBRATION_SAMPLES])
        np.savez_compressed(folder / "eval.npz", image=test_images, labels=test_labels)
        with torch.no_grad():
            predicted = model(torch.from_numpy(test_images)).argmax(1).numpy()
        print(f"{name}: top-1 {(predicted == test_labels).mean():.1%}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "/usr/share/datasets/fashion-mnist"))
