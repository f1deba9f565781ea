"""The Python half of the virtual GPU: values for small tensors, ranks, and patches of libraries."""
