"""The loss functions of the training methods `count`, `mpcount` and `l2hcount`."""
