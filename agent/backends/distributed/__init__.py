"""Several learners on torch.distributed: each rank computes the gradient of a part of the batch."""
