import torch
from torch.utils.data import Dataset, IterableDataset


class Examples(Dataset):
    def __init__(self, count):
        self.inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return {"x": self.inputs[index], "labels": self.inputs[index].sum(0, keepdim=True)}


class Stream(IterableDataset):
    def __init__(self, count):
        self.examples = Examples(count)

    def __iter__(self):
        return (self.examples[index] for index in range(len(self.examples)))
