"""The edit engine: turns a finding and the program's source into an edit, and judges if it is
safe."""
