"""What hardware there is, and where each part of a model goes. Only `inventory` and `usage` import torch, and late."""
