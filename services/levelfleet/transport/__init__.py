"""gRPC plumbing, the unroll codec and the weight channel."""
