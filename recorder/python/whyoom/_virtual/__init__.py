"""The Python half of the virtual GPU: values, ranks, and guards on what a rehearsal writes."""
