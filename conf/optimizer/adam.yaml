# Adam: weight decay is added to the gradient.
name: adam
