"""What hardware there is, and where each part of a model goes. Only `inventory` touches torch, and lazily."""
