"""Records a fixed policy's episodes."""
