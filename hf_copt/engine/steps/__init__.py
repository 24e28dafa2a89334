"""Ways to take one step of a batch. All give the decode loop the same logits."""
