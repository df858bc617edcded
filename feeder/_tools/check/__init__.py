"""What `feeder check` computes."""
