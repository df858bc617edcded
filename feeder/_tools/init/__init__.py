"""What `feeder init` computes and writes."""
