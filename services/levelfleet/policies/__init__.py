"""The one acting step, the policies that implement it, and their file."""
