"""A model as the kernels run it: a file for each family, and the layers that they share."""
