# Plain SGD. Set optimizer.momentum for momentum.
name: sgd
