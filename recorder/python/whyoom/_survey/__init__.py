"""What `whyoom solve` learns from a rehearsal beside its trace: the program's flags, and its work.

`analysis/solver/src/survey.rs` has the same types, and explains each field.
"""
